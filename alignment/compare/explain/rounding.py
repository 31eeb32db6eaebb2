"""Values that have passed through a narrower type than the one they are stored in."""

from __future__ import annotations

import numpy as np

from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View, norm
from alignment.compare.explain.registry import Group, hypothesis
from alignment.dump.dtypes import DTYPES, decode, encode, roundoff

NARROW = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32")  # the narrowest first
FEW_ROUNDINGS = 4


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray(decode(encode(values, dtype), dtype), np.float64).reshape(np.shape(values))


def narrower_types(pair: Pair) -> list[str]:
    return [dtype for dtype in NARROW if roundoff(dtype) > pair.roundoff]


def _holds(values: np.ndarray, dtype: str) -> bool:
    return bool(np.array_equal(rounded(values, dtype), values))


def _mantissas(values: np.ndarray) -> int:
    """How many significands occur. A constant factor changes them all, but not their count."""
    return len(np.unique(np.round(np.frexp(np.abs(values[values != 0]))[0], 5)))


def _round_numbers(values: np.ndarray) -> bool:
    """A few numbers such as 1 and 0.75, which every type holds without having rounded them."""
    return _mantissas(values) < 3 and not (np.frexp(values)[0] * 32 % 1).any()


@hypothesis(Group.LOST_PRECISION, rank=10)
@hypothesis(Group.VALUES, rank=20)
def narrower_dtype(pair: Pair) -> Cause | None:
    for dtype in narrower_types(pair):
        for suspect, witness in pair.suspects:
            mine, theirs = suspect.values, witness.values
            if not _holds(mine, dtype) or _holds(theirs, dtype) or _round_numbers(mine):
                continue
            # Noise can tip a rounding either way, so ask only that each value lie as near as the nearest one does.
            excess = np.abs(mine - theirs) - np.abs(rounded(theirs, dtype) - theirs)
            if norm(excess) * pair.gain <= pair.gap:
                text = f"{suspect.name}'s values are {witness.name}'s rounded to {dtype}, a narrower dtype"
                return _narrower(text, dtype, suspect, witness)
            if pair.error <= FEW_ROUNDINGS * roundoff(dtype) and _mantissas(mine) >= 8:
                text = f"computed in a narrower dtype: every value on {suspect.name} is a {dtype} number"
                return _narrower(f"{text}, within a few roundings of {witness.name}'s", dtype, suspect, witness)
    return None


def _narrower(text: str, dtype: str, suspect: View, witness: View) -> Cause:
    mirrored = {witness.name: f"{witness.name} does not round these values to {dtype}, and {suspect.name} does"}
    return Cause("narrow-dtype", text, suspect.name, mirrored)


@hypothesis(Group.LOST_PRECISION, rank=20)
@hypothesis(Group.VALUES, rank=260)
def rounded_then_scaled(pair: Pair) -> Cause | None:
    for dtype in narrower_types(pair):
        possible = 2 ** (DTYPES[dtype].mantissa_bits or 0)
        if not roundoff(dtype) / 8 <= pair.error <= roundoff(dtype):
            continue
        for suspect, witness in pair.suspects:
            # Twice as many: counting rounds them, which splits some in two.
            if _mantissas(suspect.values) <= 2 * possible <= _mantissas(witness.values) / 4:
                text = f"{suspect.name}'s values were rounded to {dtype}, a narrower dtype, and then scaled"
                return _narrower(text, dtype, suspect, witness)
    return None


@hypothesis(Group.VALUES, rank=30)
def last_bits(pair: Pair) -> Cause | None:
    """Only the bitwise gate calls such a difference a finding."""
    if pair.evidence.rows[0].rule == "change":  # the rounding of the weight has been allowed for
        return None
    if pair.roundoff == roundoff("float64") and "float" not in pair.reference.tensor.dtype:
        return None
    worst = np.abs(pair.a - pair.b).max() / (np.abs(pair.a).max() or np.inf)
    if not pair.a.any() or max(pair.error, worst / 4) > 2 * pair.roundoff:
        return None
    return Cause("last-bits", f"the values differ by no more than rounding in {pair.other.tensor.dtype} does")
