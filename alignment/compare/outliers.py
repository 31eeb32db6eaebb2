"""Judging a tensor without its masks and outliers, which would otherwise set the scale of its error.

The rest is judged alone, by its own size, where the first side has:

- an infinite mask (`rule: mask`): -inf at the same places on both sides, beside finite values, and never in a gradient
  or a loss. The other kinds have `rule: rest`.
- a finite mask: values of one sign and of size 512 or more, with a gap of about 16 times below them.
- a fill: most values, within a factor of two of each other and about 32 times the rest or more. The rest also passes if
  it is rounding noise of the fill.
- outliers: under half of the values, about 64 times the median or more. Without a gap below them, only the rest's L2
  error counts. In a gradient, in Adam's moments or among values below 2 there must be a gap, and the rest gets 16 times
  the limit, up to 0.25.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alignment.compare.measure import SLAB_ELEMENTS, Distance
from alignment.compare.views import view_of
from alignment.dump.keys import MOMENT_KINDS
from alignment.dump.model import Slab, Tensor, slabs

# Sizes are counted in binades: a value's binade is the n for which 2**(n - 1) <= |value| < 2**n.
_MASK_BINADE = 10  # masks in use start at -1e3
_MASK_GAP = 4  # between a mask and the rest
_CERTAIN_GAP = 16  # so wide that the values above it are a mask whatever their signs
_OUTLIER_BINADES = 6  # above the median
_OUTLIER_GAP = 3
_FEWEST_ORDINARY = 3
_FILL_GAP = 5  # below values of one binade that need not be few, such as a mask of -100
_LOWEST, _HIGHEST = -1074, 1024

# The small entries of probabilities, and of the gradients made from them, carry the absolute error of the logits.
_PROBABILITY_BINADE = 1
_SLACK, _MOST_WITH_SLACK = 16.0, 0.25


class Cut(NamedTuple):
    """Sets aside the elements whose magnitude in the reference is `size` or more."""

    size: float
    what: str  # "mask", "fill" or "outliers"
    peak: float = math.inf  # about the largest magnitude that it sets aside
    clear: bool = True  # no value lies just below it. Otherwise the rest's largest element is no measure of its scale
    lenient: bool = False
    cancels: bool = False  # the rest may be zero but for the rounding of what it sets aside

    def limit(self, whole: float) -> float:
        return max(whole, min(_SLACK * whole, _MOST_WITH_SLACK)) if self.lenient else whole


def rest_of(tensor: Tensor, guide: Tensor, below: float) -> Tensor:
    """`tensor`, with zeros wherever the magnitude of `guide` is `below` or more."""

    def rest(slab: Slab) -> np.ndarray:
        values = tensor.read(slab)
        sizes = np.abs(values if guide is tensor else guide.read(slab))
        return np.where(sizes >= np.float64(below), values.dtype.type(0), values)

    return view_of(tensor, rest)


def same_infinite_mask(a: Tensor, b: Tensor) -> bool:
    """Whether all that is not finite is -inf at the same places on both sides, and something else is there too."""
    if a.key.phase == "backward" or a.key.kind in ("loss", "optimizer") or not (a.has_values and b.has_values):
        return False
    any_finite = False
    for slab in slabs(a.shape, SLAB_ELEMENTS):
        ours, theirs = a.read(slab), b.read(slab)
        masked = np.isneginf(ours)
        if not np.where(masked, np.isneginf(theirs), np.isfinite(ours) & np.isfinite(theirs)).all():
            return False
        any_finite |= not masked.all()
    return any_finite


def may_hide(distance: Distance, limit: float) -> bool:
    """Whether the largest values are far enough above the rest to hide an error in it. This reads nothing."""
    if distance.peak >= 2.0 ** (_MASK_BINADE - 1):
        return True
    if distance.typical >= distance.peak / 2:  # most values are alike, and may be a fill
        return True
    spread = distance.peak >= distance.typical * 2.0 ** (_OUTLIER_BINADES - 1)
    return spread and distance.abs_max > limit * distance.typical


def cuts_of(tensor: Tensor) -> list[Cut]:
    """Each level at which the tensor's largest finite values stand apart, from the top down."""
    positive, negative, zeros = _histogram(tensor)
    counts = {n + _LOWEST: int(positive[n] + negative[n]) for n in np.flatnonzero(positive + negative).tolist()[::-1]}
    cuts = []
    for upper, lower in itertools.pairwise([*counts, *[_LOWEST - _MASK_GAP] * zeros]):
        one_sign = not (positive[upper - _LOWEST :].any() and negative[upper - _LOWEST :].any())
        certain = lower in counts and upper - lower >= _CERTAIN_GAP
        if upper >= _MASK_BINADE and upper - lower >= _MASK_GAP and (one_sign or certain):
            cuts.append(Cut(2.0 ** (upper - 1), "mask"))
    unmasked = {n: count for n, count in counts.items() if not cuts or 2.0 ** (n - 1) < cuts[-1].size}
    if fill := _fill_cut(unmasked):
        cuts.append(fill)
        del unmasked[next(iter(unmasked))]
    gradient = tensor.key.phase == "backward" or tensor.key.kind in MOMENT_KINDS
    for cut in _outlier_cuts(unmasked, gradient=gradient):
        first = math.frexp(cut.size)[1] - _LOWEST
        fewest = min(int(side[first:].sum()) for side in (positive, negative))
        cuts.append(cut._replace(cancels=gradient and (fewest > 0 or tensor.key.kind == "second_moment")))
    return cuts


def _fill_cut(counts: dict[int, int]) -> Cut | None:
    """Most values lie within one power of two, far above two or more others.

    If only a few are that large, they are outliers instead.
    """
    if len(counts) < 2:
        return None
    (top, filled), (lower, _), *_ = counts.items()
    rest = sum(counts.values()) - filled
    if top - lower < _FILL_GAP or rest < 2 or (rest >= _FEWEST_ORDINARY and filled < rest):
        return None
    # A table of ones and zeros may hold its zeros as rounding noise.
    return Cut(2.0 ** (top - 1), "fill", 2.0 ** (top - 1), lenient=top <= _PROBABILITY_BINADE, cancels=True)


def _outlier_cuts(counts: dict[int, int], *, gradient: bool) -> Iterator[Cut]:
    """`counts` is by binade, the highest first."""
    total = sum(counts.values())
    if total <= _FEWEST_ORDINARY:
        return
    top = next(iter(counts))
    above = dict(zip(counts, itertools.accumulate(counts.values()), strict=True))
    first_outlier = next(n for n in counts if above[n] > total / 2) + _OUTLIER_BINADES
    lenient, peak = gradient or top <= _PROBABILITY_BINADE, 2.0 ** (top - 1)
    for upper, lower in itertools.pairwise(counts):
        if upper < first_outlier or total - above[upper] < _FEWEST_ORDINARY:
            return
        if upper - lower >= _OUTLIER_GAP:
            yield Cut(2.0 ** (upper - 1), "outliers", peak, lenient=lenient)
        elif lower < first_outlier and not lenient:
            yield Cut(2.0 ** (upper - 1), "outliers", peak, clear=False)


def _histogram(tensor: Tensor) -> tuple[np.ndarray, np.ndarray, bool]:
    """The finite positive and negative values in each binade, and whether there is a zero."""
    counts, zeros = np.zeros((2, _HIGHEST - _LOWEST + 1), np.int64), False
    for slab in slabs(tensor.shape, SLAB_ELEMENTS):
        values = tensor.read(slab).reshape(-1)
        zeros |= not values.all()
        values = values[np.isfinite(values) & (values != 0)]
        places = np.frexp(values)[1] - _LOWEST + counts.shape[1] * (values < 0)
        counts += np.bincount(places, minlength=counts.size).reshape(counts.shape)
    return counts[0], counts[1], zeros
