"""One side is the other multiplied by something, or with something added."""

from __future__ import annotations

import math

import numpy as np

from alignment.compare.explain.counts import name_factor, setting_ratio
from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.explain.pair import Pair, norm, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.sketches import factor_of
from alignment.dump.model import Tensor


def overdetermined(pair: Pair, unknowns: int) -> bool:
    """Whether a fit of that many numbers could fail. One that could not proves nothing."""
    return int(np.count_nonzero((pair.a != 0) & (pair.b != 0))) >= 1.5 * unknowns + 2


@hypothesis(Group.VALUES, rank=10)
def zero(pair: Pair) -> Cause | None:
    for suspect, witness in pair.suspects:
        if not suspect.values.any():
            what = "the gradient" if pair.key.phase == "backward" else "every value"
            return Cause("zero", f"{what} is zero on {suspect.name}, and not on {witness.name}")
    return None


@hypothesis(Group.VALUES, rank=120)
def sign(pair: Pair) -> Cause | None:
    return Cause("sign", "the sign is reversed") if pair.fits(-pair.a, pair.b) else None


@hypothesis(Group.VALUES, rank=130)
def constant_factor(pair: Pair) -> Cause | None:
    factor = float(slope(pair.b, pair.a))
    if not factor or not pair.fits(factor * pair.a, pair.b):
        return None
    effective = (norm(pair.a) / np.abs(pair.a).max()) ** 2  # how many elements the fit averages over, at the least
    precision = max(4 * norm(factor * pair.a - pair.b) / norm(pair.b) / math.sqrt(effective), 8 * pair.roundoff, 1e-13)
    if setting := setting_ratio(pair, factor, precision):
        return Cause("setting", f"{setting}; the result is in that ratio")
    name = name_factor(pair, factor, precision)
    shown = pair.shorten(factor, lambda value: value * pair.a, pair.b)
    # Any two numbers have a ratio. It means something only if it is a known or a very round one.
    if not overdetermined(pair, 1) and not name and not (precision < 1e-5 and float(f"{shown:.2g}") == shown != 1):
        return None
    text = f"constant factor: {pair.other.name} is {number(shown)} times {pair.reference.name}"
    return Cause("factor", f"{text}, which equals {name}" if name else text)


def of_sketches(evidence: Evidence, a: Tensor, b: Tensor) -> Cause:
    """A factor is the only cause that sketches can prove."""
    row = evidence.rows[0]
    if row.rule or not (factor := factor_of(a, b, row.limit)):
        return Cause(
            "unknown", "unknown; sketches show where the sides differ, but not how: capture this module's values"
        )
    if abs(factor + 1) <= row.limit:
        return Cause("sign", "the sign is reversed")
    digits = 2 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)))
    return Cause("factor", f"constant factor: {evidence.sides[1]} is {factor:.{digits}g} times {evidence.sides[0]}")


@hypothesis(Group.VALUES, rank=180)
def constant_offset(pair: Pair) -> Cause | None:
    offset = float((pair.b - pair.a).mean())
    if not overdetermined(pair, 1) or not pair.fits(pair.a + offset, pair.b):
        return None
    offset = pair.shorten(offset, lambda value: pair.a + value, pair.b)
    return Cause("offset", f"constant offset: {_plus(pair, offset)} {number(abs(offset))}")


def _plus(pair: Pair, amount: float) -> str:
    return f"{pair.other.name} is {pair.reference.name} {'plus' if amount > 0 else 'minus'}"


def _rows(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    width = pair.a.shape[-1] if pair.a.ndim else 1
    return pair.a.reshape(-1, width), pair.b.reshape(-1, width)


def _span(values: np.ndarray) -> str:
    low, high = float(values.min()), float(values.max())
    digits = next((n for n in range(3, 16) if f"{low:.{n - 1}g}" != f"{high:.{n - 1}g}"), 3)
    return f"{low:.{digits}g} to {high:.{digits}g}"


def _needs_all(pair: Pair, factors: np.ndarray) -> bool:
    """Whether several factors do what one cannot, and are few enough for that to mean something."""
    return overdetermined(pair, factors.size) and not pair.close(slope(pair.b, pair.a) * pair.a, pair.b)


@hypothesis(Group.PARTS, rank=80)
def row_factors(pair: Pair) -> Cause | None:
    a, b = _rows(pair)
    factors, live = slope(b, a, axis=1), a.any(axis=1)
    if not _needs_all(pair, factors[live]) or not pair.fits(factors * a, b):
        return None
    row = "token" if pair.sequence_axes and pair.a.ndim == 3 else "row"
    for measure, sizes in (("sum", lambda x: x.sum(axis=1)), ("length", lambda x: np.sqrt(np.square(x).sum(axis=1)))):
        first, second = sizes(a[live]), sizes(b[live])
        for (suspect, witness), uneven, even in zip(pair.suspects, (second, first), (first, second), strict=True):
            if len(even) > 2 and pair.close(even.mean(), even) and np.ptp(uneven) > pair.gain * np.ptp(even):
                text = f"{even.mean():.3g} on {witness.name}, and {_span(uneven)} on {suspect.name}"
                return Cause("normalisation", f"not normalised on {suspect.name}: each {row}'s {measure} is {text}")
    return Cause("row-factors", f"each {row} is scaled by a factor of its own, {_span(factors[live])}")


@hypothesis(Group.PARTS, rank=90)
def channel_factors(pair: Pair) -> Cause | None:
    a, b = _rows(pair)
    factors, live = slope(b, a, axis=0), a.any(axis=0)
    if not _needs_all(pair, factors[0, live]) or not pair.fits(factors * a, b):
        return None
    unit = pair.unit(pair.a.ndim - 1)
    return Cause("channel-factors", f"each {unit} is scaled by a factor of its own, {_span(factors[0, live])}")


@hypothesis(Group.PARTS, rank=100)
def channel_offsets(pair: Pair) -> Cause | None:
    a, b = _rows(pair)
    offsets = (b - a).mean(axis=0)
    if not overdetermined(pair, len(offsets)) or not pair.fits(a + offsets, b):
        return None
    return Cause("offset", f"each {pair.unit(pair.a.ndim - 1)} is offset by an amount of its own, {_span(offsets)}")


@hypothesis(Group.VALUES, rank=280)
def clamp(pair: Pair) -> Cause | None:
    for suspect, witness in pair.suspects:
        low, high = suspect.values.min(), suspect.values.max()
        clamped = np.clip(witness.values, low, high)
        cut = np.count_nonzero(clamped != witness.values)
        if 2 <= cut <= clamped.size - 2 and low < high and pair.fits(clamped, suspect.values):
            ends = (("below", low, witness.values.min() < low), ("above", high, witness.values.max() > high))
            bounds = " and ".join(f"{word} at {bound:.6g}" for word, bound, acts in ends if acts)
            return Cause("clamp", f"{suspect.name}'s values are {witness.name}'s clamped {bounds}")
    return None
