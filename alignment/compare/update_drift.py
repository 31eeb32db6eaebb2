"""A difference that most elements of an update share, which single elements are too noisy to show.

Another weight decay moves each element in proportion to its weight, and another rate in proportion to its step.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from alignment.compare.deviation import ENOUGH_ELEMENTS

SAMPLE = 1 << 13
_STEADY = 0.05  # elements whose gradients differ by more than this share may step anywhere
_LEAST_OVERLAP = 0.05  # covers the rounding of the decay itself
_STANDARD_ERRORS = 10.0  # of a median, in units of the median deviation over the root of the count


class SharedDrift(NamedTuple):
    """Both as shares of the step."""

    error: float
    limit: float


def shared_drift(
    weight: np.ndarray, step: np.ndarray, gap: np.ndarray, apart: np.ndarray, stored: float, limit: float
) -> SharedDrift | None:
    """`gap` is between the sides' steps, and `apart` between their gradients. `stored` is the weight's rounding."""
    usable = (apart <= _STEADY) & (weight != 0) & (step != 0)
    if np.count_nonzero(usable) < ENOUGH_ELEMENTS:
        return None
    weight, step, gap = weight[usable], step[usable], gap[usable]
    ratio = float(np.median(np.abs(weight / step)))
    # Where steps and weights mostly have one sign, a rate that is off within the limit looks like a decay.
    overlap = max(_LEAST_OVERLAP, abs(float(np.mean(np.sign(weight) * np.sign(step)))))
    for direction, floor, to_step in (
        (weight, stored + limit * overlap / ratio, ratio),
        (step, limit + stored * ratio, 1),
    ):
        shares = gap / direction
        middle = float(np.median(shares))
        bound = floor + _STANDARD_ERRORS * float(np.median(np.abs(shares - middle))) / math.sqrt(shares.size)
        if abs(middle) > bound:
            return SharedDrift(abs(middle) * to_step, bound * to_step)
    return None
