"""How a native tensor differs from its own float64 result, its `truth`: how far, and whether in one direction."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from alignment.compare.measure import SLAB_ELEMENTS
from alignment.dump.model import Tensor, slabs

STANDARD_ERRORS = 6.0  # by which a drift must stand out of the noise
ENOUGH_ELEMENTS = 32  # to estimate a standard error from


class Drift(NamedTuple):
    """The systematic part of the error, relative to the size of the float64 result."""

    size: float
    uncertainty: float  # its standard error, if the rest of the error is noise
    words: tuple[str, str]  # for a positive and a negative size

    def __str__(self) -> str:
        return f"on average {abs(self.size):.2g} of their size too {self.words[self.size < 0]}"


class Deviation(NamedTuple):
    rel_l2: float
    rel_max: float
    drifts: tuple[Drift, Drift]  # a factor on the truth, and the same amount added to every element
    elements: float  # how many carry the tensor's weight: 1 for a single spike, a third of all for a Gaussian
    erring: float  # the same count for the error

    @property
    def noise(self) -> float:
        return max(self.rel_l2, self.rel_max)


def deviation(native: Tensor, truth: Tensor) -> Deviation | None:
    """None if the float64 result is all zero, or if either tensor is not finite."""
    boxes = list(slabs(truth.shape, SLAB_ELEMENTS)) if truth.size else []
    peak = max((float(np.abs(truth.read(box)).max()) for box in boxes), default=0.0)
    if not 0 < peak < math.inf:
        return None
    squares = fourths = error_squares = error_fourths = worst = 0.0
    along, level = _Projection(), _Projection()
    with np.errstate(all="ignore"):
        for box in boxes:
            width = box[-1].stop - box[-1].start if box else 1
            exact = truth.read(box).astype(np.float64).reshape(-1, width) / peak
            error = native.read(box).astype(np.float64).reshape(-1, width) / peak - exact
            power = exact * exact
            squares, fourths = squares + power.sum(), fourths + _dot(power, power)
            error_squares, worst = error_squares + _dot(error, error), max(worst, np.abs(error).max())
            error_fourths += _dot(error * error, error * error)
            along.add(error, exact)
            level.add(error, (exact != 0).astype(np.float64))
    if not math.isfinite(error_squares):
        return None
    typical = math.sqrt(squares / level.power)
    sizes = math.sqrt(error_squares / squares), float(worst)
    drifts = along.drift(1.0, ("large", "small")), level.drift(typical, ("high", "low"))
    erring = error_squares * error_squares / error_fourths if 0 < error_fourths < math.inf else 0.0
    return Deviation(*sizes, drifts, float(squares * squares / fourths), erring)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Without BLAS, whose threads cost more than they save on arrays of this size."""
    return float(np.einsum("i,i", a.reshape(-1), b.reshape(-1)))


class _Projection:
    """The least-squares share of a direction in the error."""

    def __init__(self) -> None:
        self.product = self.power = 0.0
        self._variances = np.zeros(3)

    def add(self, error: np.ndarray, direction: np.ndarray) -> None:
        product, power = _dot(error, direction), _dot(direction, direction)
        if not power:
            return
        self.product, self.power = self.product + product, self.power + power
        # A row shares one rounding of its norm or softmax, and a column one of its gain, so each counts as one sample.
        left = (error - product / power * direction) * direction
        self._variances += [_dot(part, part) for part in (left, left.sum(axis=0), left.sum(axis=1))]

    def drift(self, unit: float, words: tuple[str, str]) -> Drift:
        return Drift(self.product / self.power / unit, math.sqrt(self._variances.max()) / self.power / unit, words)
