"""Captured tensors that only one side has. They are listed, and fail only if their absence could be a fault.

That covers an activation, batch field, loss term or optimizer scalar which the other side has in no step, if both dumps
have the parameters' gradients or share an activation. Isolation leaves these taps alone too. Never left out are
parameters, the step's loss, the activations of a module whose parameters the other side lacks, and the gradient of an
activation that both sides have. The last is excused where both have frozen parameters, or a side could not record it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from alignment.dump.dtypes import is_float
from alignment.dump.keys import PARAMETER_KINDS, STEP_COUNT
from alignment.dump.model import Dump, LeftOut, Tensor, slabs
from alignment.pairing.experts import unlike_taps
from alignment.pairing.renaming import ACTIVATIONS, FORWARD_OF
from alignment.pairing.words import ancestors

Tap = tuple[str, str]  # a kind and a name
_NAMED = 3


def set_aside(a: Dump, b: Dump) -> tuple[Dump, Dump]:
    ours, theirs = ({key[2:] for key in dump.tensors} for dump in (a, b))
    trained = all(any(kind == "grad" for kind, _ in taps) for taps in (ours, theirs))
    if ours == theirs or not (trained or any(kind in ACTIVATIONS for kind, _ in ours & theirs)):
        return a, b  # without those, too little would be left for a pass to mean anything
    return _without(a, b, _harmless(a, b, ours, theirs)), _without(b, a, _harmless(b, a, theirs, ours))


def set_experts_aside(a: Dump, b: Dump) -> tuple[Dump, Dump]:
    """Only if the parameters' gradients were captured, since those still test the experts."""
    if not all(any(key.kind == "grad" for key in dump.tensors) for dump in (a, b)):
        return a, b
    taps, which = unlike_taps(a, b), "of {}'s experts, which get their tokens in another order or number"
    return _without(a, b, taps, which), _without(b, a, taps, which)


def _modules(dump: Dump, taps: set[Tap]) -> set[str]:
    names = {name for kind, name in taps if kind in PARAMETER_KINDS} | dump.parameters.keys()
    return {module for name in names for module in ancestors(name) if module}


def _harmless(holder: Dump, lacking: Dump, ours: set[Tap], theirs: set[Tap]) -> set[Tap]:
    lacked, both = _modules(holder, ours) - _modules(lacking, theirs), (holder, lacking)
    # Frameworks differ in whether they compute a gradient that no trained parameter needs.
    frozen = all(any(facts.get("role") == "frozen" for facts in dump.parameters.values()) for dump in both)
    released = any(dump.info["backend"] == "capture" and not dump.parameters for dump in both)
    unshared = lacking.info.get("input_grads") == "unshared"

    def is_harmless(kind: str, name: str) -> bool:
        module = name.partition("#")[0]
        is_required = kind in PARAMETER_KINDS or (kind, name) in (("loss", "loss"), STEP_COUNT)
        if is_required or lacked & {module, *ancestors(module)}:
            return False
        forward = FORWARD_OF.get(kind, ""), name
        cut = forward in ours and forward in theirs
        return not cut or frozen or released or (unshared and kind == "input_grad")

    return {tap for tap in ours - theirs if is_harmless(*tap)}


def _without(dump: Dump, other: Dump, taps: set[Tap], which: str = "that only {} has") -> Dump:
    aside = {key: tensor for key, tensor in dump.tensors.items() if key[2:] in taps} if taps else {}
    if not aside:
        return dump
    side = side_name(dump, other)
    names = list(dict.fromkeys(key.name for key in aside))
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    counted = f"{len(aside):,} tensor{'s' * (len(aside) > 1)}"
    listed = LeftOut(f"{counted} {which.format(side)}: {', '.join(names[:_NAMED])}{more}", False)
    return replace(
        dump,
        tensors={key: tensor for key, tensor in dump.tensors.items() if key not in aside},
        unpaired=dump.unpaired | aside,
        left_out=[*dump.left_out, listed, *spoilt(aside.values(), side)],
    )


def side_name(dump: Dump, other: Dump) -> str:
    side = dump.info.get("side")
    return str(side if side and side != other.info.get("side") else dump.path)


def spoilt(tensors: Iterable[Tensor], side: str) -> list[LeftOut]:
    """A NaN is a fault even in a tensor that the other side does not have."""
    first = next(filter(_has_nan, tensors), None)
    return [LeftOut(f"{side} has a NaN or Inf in {first.key}, which was not compared", True)] if first else []


def _has_nan(tensor: Tensor) -> bool:
    """Minus infinity in an array is a mask."""
    if tensor.finite or not is_float(tensor.dtype) or not tensor.has_values:
        return tensor.finite is False
    if not tensor.shape:
        return not np.isfinite(tensor.read())
    return not all((tensor.read(slab) < np.inf).all() for slab in slabs(tensor.shape, 1 << 20))
