"""The order of an activation's axes, compared with the first side's: sequence, heads or channels first, or flat tokens.

An activation with the same name and shape on both sides is never rearranged. Its axes are found by value only under a
name that was discovered, or with another shape of the same size.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alignment.dump.model import Shape

_MOST_AXES = 5
_SAMPLE = 1 << 12


class Axes(NamedTuple):
    """A reordering that holds for any sizes."""

    order: tuple[int, ...]
    split_first: bool = False  # ours has fewer axes: it is cut into the reference's, and then those are reordered

    def fits(self, ours: Shape, theirs: Shape) -> bool:
        fine, coarse = (theirs, ours) if self.split_first else (ours, theirs)
        if len(fine) != len(self.order) or math.prod(fine) != math.prod(coarse):
            return False
        return _edges(coarse) <= _edges(tuple(fine[axis] for axis in self.order))

    def apply(self, theirs: Shape, array: np.ndarray) -> np.ndarray:
        if self.split_first:
            return array.reshape([theirs[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist())
        return array.transpose(self.order).reshape(theirs)


def _edges(shape: Shape) -> set[int]:
    return {1, *itertools.accumulate(shape, operator.mul)}


def candidates(ours: Shape, theirs: Shape, *, keep_last: bool = False) -> Iterator[Axes]:
    """Those that the shapes allow: first those that need no merging, and among them the fewest moves."""
    split_first, count = len(ours) < len(theirs), max(len(ours), len(theirs))
    orders = itertools.permutations(range(count)) if count <= _MOST_AXES else [tuple(range(count))]

    def effort(order: tuple[int, ...]) -> tuple[bool, bool, int]:
        exact = not split_first and tuple(ours[axis] for axis in order) == theirs
        return not exact, order[-1:] != (count - 1,), sum(a > b for a, b in itertools.combinations(order, 2))

    for order in sorted(orders, key=effort):
        axes = Axes(order, split_first)
        if axes.fits(ours, theirs) and not (keep_last and (order[-1:] != (count - 1,) or ours[-1:] != theirs[-1:])):
            yield axes


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The relative L2 distance in a sample: near 0 for one quantity, and near 1.4 for unrelated ones."""
    at = np.random.default_rng(0).integers(ours.size, size=_SAMPLE) if ours.size > _SAMPLE else slice(None)
    a, b = (np.nan_to_num(each.flat[at].astype(np.float64), posinf=0.0, neginf=0.0) for each in (ours, theirs))
    with np.errstate(all="ignore"):
        size = max(float(np.linalg.norm(a)), float(np.linalg.norm(b)))
        return float(np.linalg.norm(a - b)) / size if 0 < size < math.inf else math.inf


def closest(ours: np.ndarray, theirs: np.ndarray, options: list[Axes]) -> tuple[Axes, float]:
    """The first option that is about as close as any, and its distance."""
    found = [distance(axes.apply(theirs.shape, ours), theirs) for axes in options]
    return next((axes, far) for axes, far in zip(options, found, strict=True) if far <= 1.5 * min(found))
