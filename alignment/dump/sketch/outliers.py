"""Finding masks and outliers, which would hide the rest of a tensor from any measure of L2."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

_LOWEST = -1074
_EXPONENTS = 2098  # a nonzero float64 lies in [2^e, 2^(e + 1)) for one of so many e
_GAP = 4  # between the exponents of two groups: a factor of 8 at least
_FEW = 0.01  # of the nonzero elements; so few are outliers wherever a gap sets them apart
_FAR_ABOVE_MEDIAN = 6  # exponents; from here on, up to half of the elements can be outliers
# A mask may be any share of the elements. It is 64 or more and of one size, or else 512 or more.
_MASK_EXPONENT, _UNEVEN_MASK_EXPONENT = 6, 9
_CERTAIN_GAP = 16  # wider than any that chance leaves above a tensor's smallest elements
_FEWEST_SAMPLED = 64  # with fewer nonzero elements in the sample, all are counted


class Cut(NamedTuple):
    threshold: float  # the magnitudes above it are set apart
    elements: int
    least: float  # roughly, the share of their norm that the smallest group of them has
    clear: bool  # no magnitude is near the threshold, so rounding moves no element across it


def find_cut(
    sample: np.ndarray, size: int, norm: float, above: Callable[[float], Iterable[np.ndarray]], *, gradient: bool
) -> Cut | None:
    """`sample` is evenly spaced elements of `size`. `above` gives all of those whose magnitude exceeds its argument.

    Most tensors need no more than the sample: its ordinary elements account for the norm.
    """
    magnitudes, share = np.sort(np.abs(sample[sample != 0])), sample.size / size
    masked = magnitudes.size and magnitudes[int(magnitudes.size * (1 - 2 * _FEW))] >= 2**_MASK_EXPONENT
    usual = _ordinary(magnitudes, gradient)
    if not norm or (not masked and 2.5**2 * float(np.square(usual / norm).sum()) >= share):
        return None
    floor = 0.0 if masked or usual.size < _FEWEST_SAMPLED else float(usual[-1])
    counts = np.rint(_exponents(usual) / share) * bool(floor)
    for values in above(floor):
        counts += _exponents(values)
    return _cut_of(counts, gradient)


def is_all_mask(size: float, smallest: float) -> bool:
    """Whether a piece of that typical size is nothing but mask, beside a piece of the typical size `smallest`."""
    return size >= max(2**_MASK_EXPONENT, 2**_GAP * smallest)


def _ordinary(magnitudes: np.ndarray, gradient: bool) -> np.ndarray:
    """Sorted `magnitudes` without the largest few, and without those that are far above the median."""
    if magnitudes.size:
        with np.errstate(over="ignore"):
            far = magnitudes > magnitudes[magnitudes.size // 2] * 2 ** (_FAR_ABOVE_MEDIAN - 1)
            if gradient:
                far[1:] &= magnitudes[1:] > magnitudes[:-1] * 2 ** (_GAP - 1)
        magnitudes = magnitudes[: far.argmax()] if far.any() else magnitudes
    return magnitudes[: int(magnitudes.size * (1 - 2 * _FEW))]


def _exponents(values: np.ndarray) -> np.ndarray:
    return np.bincount(np.frexp(values)[1] - 1 - _LOWEST, minlength=_EXPONENTS)


def _cut_of(counts: np.ndarray, gradient: bool) -> Cut | None:
    """`counts` has the number of elements of each exponent. Groups are set apart from the largest down.

    Gradients and probabilities spread over many magnitudes by nature, so they are cut only at a gap.
    """
    used = np.flatnonzero(counts)
    groups = np.split(used, np.flatnonzero(np.diff(used) >= _GAP) + 1)
    few = max(1.0, _FEW * counts.sum())

    def far_above_median(exponents: np.ndarray) -> int:
        running = counts[exponents].cumsum()
        return int(exponents[np.searchsorted(running, running[-1] / 2)]) + _FAR_ABOVE_MEDIAN

    def is_mask(group: np.ndarray, below: np.ndarray) -> bool:
        if group[-1] - group[0] <= 1:
            return bool(group[0] + _LOWEST >= _MASK_EXPONENT)
        apart = group[0] - below[-1] >= _CERTAIN_GAP or counts[below].sum() > few
        return bool(apart and group[0] + _LOWEST >= _UNEVEN_MASK_EXPONENT)

    def energy(exponents: np.ndarray, top: int) -> float:
        return float(counts[exponents] @ 4.0 ** (exponents - top))

    def cut_below(group: np.ndarray, exponent: int, clear: bool) -> Cut:
        above = used[used >= group[0]]
        least = math.sqrt(energy(group, used[-1]) / energy(above, used[-1]))
        return Cut(math.ldexp(1.0, int(exponent) + _LOWEST), int(counts[above].sum()), least, clear)

    cut, rest = None, used
    for group in reversed(groups[1:]):
        below = used[used < group[0]]
        if not (
            counts[group].sum() <= few or is_mask(group, below) or group[0] >= far_above_median(np.r_[below, group])
        ):
            break
        if energy(group, group[-1]) >= 3 * energy(below, group[-1]):
            cut, rest = cut_below(group, group[0] - 2, True), below
    if not gradient and rest.size and rest[-1] + _LOWEST >= 1:
        first = far_above_median(rest)
        tail = rest[rest >= first]
        if energy(tail, rest[-1]) >= 15 * energy(rest[rest < first], rest[-1]):
            return cut_below(tail, first, False)
    return cut
