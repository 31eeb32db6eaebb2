"""A result names a precision, a device and a layout. Here each is checked against what the side's dump shows.

A lifted or float32 run must show its dtype in most weights and in more than three quarters of the activations. A
bfloat16 run must show it in at least a quarter of the activations; with float32 weights, a note says that the precision
was mixed. If `capture` leaves too little to show this, a backend gets a note and a command gets exit status 2.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from alignment.case.plan import SidePlan
from alignment.dump.dtypes import is_float
from alignment.dump.model import Dump
from alignment.errors import AlignError

_DTYPES = {"lifted": "float64", "float32": "float32", "bfloat16": "bfloat16"}
# Autocast changes the dtype of at least this share of the activations. Fewer are single modules, which the
# comparison judges.
_MIXED_SHARE = 0.25
_REMEDIES = {
    "lifted": "It must build a float32 model and use no autocast, so that the lift can make it float64",
    "float32": "It must use {dtype} or ALIGN_DTYPE and no autocast, or the case must name its real precision",
    "bfloat16": "It must use {dtype} or ALIGN_DTYPE, or the case must name its real precision",
}


def require_claims(side: SidePlan, precision: str, dump: Dump) -> None:
    """Raise if the side ran in another precision or on another device than it was asked to."""
    asked, device = side.side.device, dump.info.get("device")
    if asked != "auto" and device and device != asked:
        raise AlignError(f"side {side.name} ran on {device}, but the case says device: {asked}")
    # A backend is told its precision by us, and a few modules may keep their own, so a part of it disproves nothing.
    if _has_precision(dump, precision) or (side.backend and _is_narrowed(side)):
        return
    remedy = _REMEDIES[precision] if side.side.command else "Check whether its patch or a library casts the model"
    if _is_narrowed(side):
        remedy += ". If it does already, widen capture.include or capture.exclude so that the dump can show it"
    raise AlignError(
        f"side {side.name} was to run in {_DTYPES[precision]} (precision: {precision}), but {_seen(dump)}. {remedy}"
    )


def precision_notes(side: SidePlan, precision: str, dump: Dump) -> Iterator[str]:
    if not _has_precision(dump, precision):
        yield f"too little of {side.name} was captured to confirm that it ran in {_DTYPES[precision]}: {_seen(dump)}"
    elif precision == "bfloat16" and _most(_weights(dump)) not in (None, "bfloat16"):
        yield f"{side.name} ran in mixed precision: {_seen(dump)}"


def where_it_ran(side: SidePlan, device: str, dump: Dump | None) -> dict[str, Any]:
    """`device` and `parallel` for the result. A command chooses its own, so they come from its dump, or are empty."""
    if side.backend:
        return {"device": device, "parallel": dataclasses.asdict(side.parallel)}
    info = dump.info if dump else {}
    return {"device": info.get("device", ""), "parallel": info.get("parallel", {})}


def _is_narrowed(side: SidePlan) -> bool:
    return side.selection.include != ("*",) or bool(side.selection.exclude)


def _dtypes(dump: Dump, *kinds: str) -> Counter[str]:
    return Counter(each.dtype for key, each in dump.tensors.items() if key.kind in kinds and is_float(each.dtype))


def _weights(dump: Dump) -> Counter[str]:
    return _dtypes(dump, "weight")


def _activations(dump: Dump) -> Counter[str]:
    return _dtypes(dump, "input", "output")


def _most(dtypes: Counter[str]) -> str | None:
    return dtypes.most_common(1)[0][0] if dtypes else None


def _has_precision(dump: Dump, precision: str) -> bool:
    """Under autocast the weights stay float32, so it is the activations that show bfloat16."""
    dtype, weights, activations = _DTYPES[precision], _most(_weights(dump)), _activations(dump)
    if not activations:
        return weights == dtype
    share = activations[dtype] / activations.total()
    if precision == "bfloat16":
        return share >= _MIXED_SHARE and activations[dtype] > activations["float16"]
    return weights in (None, dtype) and share > 1 - _MIXED_SHARE


def _seen(dump: Dump) -> str:
    parts = [
        f"its {what} are " + " and ".join(f"{dtype} ({count:,})" for dtype, count in dtypes.most_common())
        for what, dtypes in (("weights", _weights(dump)), ("activations", _activations(dump)))
        if dtypes
    ]
    return ", and ".join(parts) or "no weight or activation was captured"
