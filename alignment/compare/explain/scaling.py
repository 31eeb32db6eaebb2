"""One side is the other multiplied by something, or with something added."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from alignment.compare.explain.counts import name_factor, setting_ratio
from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.explain.pair import Pair, is_varied, norm, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.sketches import factor_of
from alignment.dump.model import Tensor


def overdetermined(pair: Pair, unknowns: int) -> bool:
    """Whether there is enough data to test a fit of that many numbers. A fit that cannot fail proves nothing."""
    return int(np.count_nonzero((pair.a != 0) & (pair.b != 0))) >= 1.5 * unknowns + 2


@hypothesis(Group.VALUES, rank=10)
def zero(pair: Pair) -> Cause | None:
    for suspect, witness in pair.suspects:
        if not suspect.values.any():
            what = "the gradient" if pair.key.phase == "backward" else "every value"
            mirrored = {witness.name: f"{witness.name} has non-zero values, where {what} is zero on {suspect.name}"}
            return Cause("zero", f"{what} is zero on {suspect.name}, and not on {witness.name}", by_side=mirrored)
    return None


@hypothesis(Group.VALUES, rank=120)
def sign(pair: Pair) -> Cause | None:
    return _reversed_sign(pair.evidence) if pair.fits(-pair.a, pair.b) else None


def _reversed_sign(evidence: Evidence) -> Cause:
    return Cause("sign", "the sign is reversed", by_side={s: f"the sign is reversed on {s}" for s in evidence.sides})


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
    cause = pair.relation("factor", lambda this, _: f"constant factor: {pair.multiple(this, shown)}")
    if not name:
        return cause
    mirrored = f"constant factor: {pair.reference.name} is {pair.other.name} divided by {number(shown)}"
    return replace(cause, by_side={pair.reference.name: mirrored}).plus(f", which equals {name}")


def of_sketches(evidence: Evidence, a: Tensor, b: Tensor) -> Cause:
    """A factor is the only cause that sketches can prove."""
    row = evidence.rows[0]
    if row.rule or not (factor := factor_of(a, b, row.limit)):
        return Cause(
            "unknown", "unknown; sketches show where the sides differ, but not how: capture this module's values"
        )
    if abs(factor + 1) <= row.limit:
        return _reversed_sign(evidence)
    digits = 2 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)))
    first, second = evidence.sides
    mirrored = {first: f"constant factor: {first} is {1 / factor:.{digits}g} times {second}"}
    return Cause("factor", f"constant factor: {second} is {factor:.{digits}g} times {first}", by_side=mirrored)


@hypothesis(Group.VALUES, rank=180)
def constant_offset(pair: Pair) -> Cause | None:
    offset = float((pair.b - pair.a).mean())
    if not overdetermined(pair, 1) or not pair.fits(pair.a + offset, pair.b):
        return None
    offset = pair.shorten(offset, lambda value: pair.a + value, pair.b)
    return pair.relation("offset", lambda this, _: f"constant offset: {pair.sum(this, offset)} {number(abs(offset))}")


def _rows(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    width = pair.a.shape[-1] if pair.a.ndim else 1
    return pair.a.reshape(-1, width), pair.b.reshape(-1, width)


def _span(values: np.ndarray) -> str:
    low, high = float(values.min()), float(values.max())
    digits = next((n for n in range(3, 16) if f"{low:.{n - 1}g}" != f"{high:.{n - 1}g}"), 3)
    return f"{low:.{digits}g} to {high:.{digits}g}"


def _needs_all(pair: Pair, factors: np.ndarray) -> bool:
    """Whether a single factor does not fit, and there is enough data to test these several factors."""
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
                text = f"each {row}'s {measure} is {text}"
                mirrored = {witness.name: f"normalised on {witness.name} only: {text}"}
                return Cause("normalisation", f"not normalised on {suspect.name}: {text}", by_side=mirrored)
    return _each_scaled(pair, "row-factors", row, factors[live])


def _each_scaled(pair: Pair, kind: str, unit: str, factors: np.ndarray) -> Cause:
    by_side = {
        side: f"on {side}, each {unit} is scaled by a factor of its own, {_span(own)}"
        for side, own in zip(pair.evidence.sides, (1 / factors, factors), strict=True)
        if np.isfinite(own).all()
    }
    ratio = f"{pair.other.name} is {_span(factors)} times {pair.reference.name}"
    return Cause(kind, f"each {unit} is scaled by a factor of its own: {ratio}", by_side=by_side)


@hypothesis(Group.PARTS, rank=90)
def channel_factors(pair: Pair) -> Cause | None:
    a, b = _rows(pair)
    factors, live = slope(b, a, axis=0), a.any(axis=0)
    if not _needs_all(pair, factors[0, live]) or not pair.fits(factors * a, b):
        return None
    return _each_scaled(pair, "channel-factors", pair.unit(pair.a.ndim - 1), factors[0, live])


@hypothesis(Group.PARTS, rank=100)
def channel_offsets(pair: Pair) -> Cause | None:
    a, b = _rows(pair)
    offsets = (b - a).mean(axis=0)
    if not overdetermined(pair, len(offsets)) or not pair.fits(a + offsets, b):
        return None
    text = f"each {pair.unit(pair.a.ndim - 1)} is offset by an amount of its own"
    amounts = zip(pair.evidence.sides, (-offsets, offsets), strict=True)
    by_side = {side: f"on {side}, {text}, {_span(own)}" for side, own in amounts}
    return Cause("offset", f"{text}, {_span(offsets)}", by_side=by_side)


@hypothesis(Group.VALUES, rank=280)
def clamp(pair: Pair) -> Cause | None:
    for suspect, witness in pair.suspects:
        low, high = suspect.values.min(), suspect.values.max()
        clamped = np.clip(witness.values, low, high)
        cut = np.count_nonzero(clamped != witness.values)
        if 2 <= cut <= clamped.size - 2 and pair.fits(clamped, suspect.values) and is_varied(suspect.values):
            ends = (("below", low, witness.values.min() < low), ("above", high, witness.values.max() > high))
            bounds = " and ".join(f"{word} at {bound:.6g}" for word, bound, acts in ends if acts)
            mirrored = {witness.name: f"not clamped on {witness.name}; {suspect.name}'s values are clamped {bounds}"}
            return Cause("clamp", f"{suspect.name}'s values are {witness.name}'s clamped {bounds}", by_side=mirrored)
    return None
