"""Differences that a distance does not describe: a tensor is absent, is not finite, or has another shape or dtype."""

from __future__ import annotations

import numpy as np

from alignment.compare.explain.boxes import WINDOW, read_box
from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.parameters import FROZEN, UNPAIRED, lacked_modules
from alignment.dump.dtypes import roundoff
from alignment.dump.model import Tensor, slabs

CORNER = 128


def _each(evidence: Evidence, first: object, second: object) -> str:
    return f"{first} on {evidence.sides[0]}, {second} on {evidence.sides[1]}"


def absent(evidence: Evidence) -> Cause:
    key = evidence.rows[0].key
    side, holder = evidence.sides[::-1] if key in evidence.reference.tensors else evidence.sides
    if evidence.rows[0].problem == UNPAIRED:
        return _unpaired(evidence, side)
    if evidence.rows[0].problem == FROZEN:
        count = len({row.key.name for row in evidence.rows if row.problem == FROZEN})
        cause = Cause("frozen", f"frozen on {side}", side, {holder: f"trained on {holder}, but frozen on {side}"})
        return cause.plus(f" ({count:,} parameters)" * (count > 1))
    what = "gradient" if key.phase == "backward" else key.kind
    mirrored = {holder: f"an extra {what} on {holder}, where {side} has none"}
    return Cause("absent", f"no {what} on {side}, where {holder} has one", side, mirrored)


def _lacks(evidence: Evidence, side: str, what: str) -> Cause:
    holder = evidence.sides[side == evidence.sides[0]]
    return Cause("absent", f"{side} has no {what}", side, {holder: f"only {holder} has {what}"})


def _unpaired(evidence: Evidence, side: str) -> Cause:
    dumps = evidence.reference, evidence.other
    holder, lacking = dumps[::-1] if side == evidence.sides[0] else dumps
    lacked = lacked_modules(holder, lacking)
    names = list(dict.fromkeys(row.key.name for row in evidence.rows if row.key.name in lacked))
    if len(names) == 1:
        return _lacks(evidence, side, names[0])
    first, *others = dict.fromkeys(lacked[name] for name in names)
    more = f" or {others[0]}" if len(others) == 1 else f" or {len(others):,} more like it" if others else ""
    buffers = sum(holder.parameters[name].get("role") == "buffer" for name in names)
    counts = ((len(names) - buffers, "parameter"), (buffers, "buffer"))
    held = " and ".join(f"{count:,} {word}{'s' * (count > 1)}" for count, word in counts if count)
    return _lacks(evidence, side, f"{first}{more} ({held})")


def length(evidence: Evidence, a: Tensor, b: Tensor) -> Cause:
    differing = [(m, n) for m, n in zip(a.shape, b.shape, strict=False) if m != n]
    if not differing:
        return Cause("length", evidence.rows[0].detail or "the sequences differ in length")
    return Cause("length", f"padded length: {_each(evidence, *differing[0])}")


def shape(evidence: Evidence, a: Tensor, b: Tensor) -> Cause:
    shapes = _each(evidence, list(a.shape), list(b.shape))
    if a.key.kind == "choice" and a.shape and b.shape and a.shape[:-1] == b.shape[:-1]:
        return Cause("top-k", f"entries chosen: {_each(evidence, a.shape[-1], b.shape[-1])}")
    if len(a.shape) > 1 and len(a.shape) == len(b.shape):
        for first in range(len(a.shape) - 1):
            if _swapped(a, b, first, max(evidence.rows[0].limit, 8 * roundoff(a.dtype), 8 * roundoff(b.dtype))):
                return Cause("transpose", f"axes {first} and {first + 1} are swapped: {shapes}")
    return Cause("shape", f"shape: {shapes}")


def _swapped(a: Tensor, b: Tensor, axis: int, noise: float) -> bool:
    if (*a.shape[:axis], a.shape[axis + 1], a.shape[axis], *a.shape[axis + 2 :]) != b.shape:
        return False
    x, y = (read_box(tensor, tuple(slice(0, min(size, CORNER)) for size in tensor.shape)) for tensor in (a, b))
    if x is None or y is None:
        return False
    return bool(np.abs(x.swapaxes(axis, axis + 1) - y).max() <= noise * np.abs(x).max() and x.any())


def dtype(evidence: Evidence, a: Tensor, b: Tensor) -> Cause:
    first, second = roundoff(a.dtype), roundoff(b.dtype)
    narrower = evidence.sides[second > first] if first and second and first != second else None
    return Cause("dtype", f"dtype: {_each(evidence, a.dtype, b.dtype)}", narrower)


def nonfinite(evidence: Evidence, a: Tensor, b: Tensor) -> Cause:
    found = {side: text for side, tensor in zip(evidence.sides, (a, b), strict=True) if (text := _bad_values(tensor))}
    if not found:
        return Cause("nonfinite", evidence.rows[0].detail or "a NaN or Inf")
    text = "; ".join(f"{side} has {what}" for side, what in found.items())
    return Cause("nonfinite", text, next(iter(found)) if len(found) == 1 else None)


def _bad_values(tensor: Tensor) -> str:
    if not tensor.has_values:
        return "a NaN or Inf" if tensor.finite is False else ""
    first, count = "", 0
    for box in slabs(tensor.shape, WINDOW):
        values = read_box(tensor, box)
        if values is None or not (bad := ~np.isfinite(values)).any():
            continue
        count += int(bad.sum())
        if not first:
            index = np.unravel_index(bad.argmax(), bad.shape)
            place = [int(i) + axis.start for i, axis in zip(index, box, strict=True)]
            first = ("NaN" if np.isnan(values[index]) else "Inf") + (f" first at {place}" if place else "")
    return first and f"{first} ({count:,} of {tensor.size:,} elements are not finite)"
