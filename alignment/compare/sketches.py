"""Judging tensors of which a side kept only a sketch.

An estimated error of at most the limit divided by 1.5 is `rounding`. It is `diverged` above 1.5 times the limit, or if
the two norms, which are exact, differ by more than the limit. In between it is `undecided`. The estimate is within
about 3% for a difference that is spread out, exact for a single element, and least certain for one of rank one.

Masks and outliers get a sketch of their own where they raise the norm about fourfold or more, and both parts must pass.
The rest of a gradient or of probabilities gets the same wider limit as in a full comparison. If the sides have set
different elements apart, or the tensor is a sum over ranks, the whole must agree on the scale of the rest, or it is
`undecided`. So are the activations beside a bias whose gradient is noise: its offset cannot be taken off a sketch.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from alignment.compare.limits import cancellation
from alignment.compare.outliers import Cut
from alignment.dump.digest import algorithm_of
from alignment.dump.model import Tensor
from alignment.dump.sketch.merge import Merged, Part, length, merged_sketch
from alignment.result import Row, Status

# An estimate passes only if it is this many times below the limit, and fails only if it is as far above.
SLACK = 1.5
NOTE = (
    "sketches bound only each tensor's L2 error, and not its worst element. The error is an estimate, which passes at "
    f"1/{SLACK:g} of the limit; the chance that twice the limit passes is below 1 in 5,000"
)
# Capturing sets outliers apart only where they raise the norm by about this factor, so no more is allowed here.
MOST_DOMINANCE = 4.0
_NORM_ERRORS = 10  # a norm is less accurate than a projection: its terms are all positive
_FEW, _MASK_SIZE = 0.01, 64.0
_SEVERITY = ("rounding", "undecided", "diverged")


class Estimate(NamedTuple):
    """The L2 norm of a difference."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, error: float) -> Estimate:
        return cls(value, (value - error) / SLACK, (value + error) * SLACK)

    @classmethod
    def between(cls, a: Part, b: Part) -> Estimate:
        found = cls.of(length(b.projections - a.projections), a.error + b.error)
        # The norms are no estimates, and differ by no more than the tensors do. That decides a wrong scale.
        certain = abs(a.norm - b.norm) - _NORM_ERRORS * (a.error + b.error) if a.exact and b.exact else 0.0
        return cls(max(found.value, certain), max(found.low, certain), max(found.high, certain))

    def status(self, passes: float, fails: float) -> Status:
        return "diverged" if self.low > fails else "rounding" if self.high <= passes else "undecided"


def share(value: float, scale: float) -> float:
    return value / scale if scale else math.inf if value else 0.0


def worst(*rows: Row) -> Row:
    """The first of those with the worst status."""
    return max(rows, key=lambda row: _SEVERITY.index(row.status))


def too_near(row: Row) -> Row:
    detail = f"its sketches put the error at {row.rel_l2:.1e} and its limit is {row.limit:.1e}: too near to decide"
    return row._replace(detail=detail) if row.status == "undecided" else row


def judge_sketches(a: Tensor, b: Tensor, limit: float) -> Row | None:
    """None unless both sides have a sketch or the values."""
    if not (a.is_sketched or b.is_sketched) or not (ours := merged_sketch(a)) or not (theirs := merged_sketch(b)):
        return None
    gap, norm = Estimate.between(ours.whole, theirs.whole), ours.whole.norm
    row = too_near(Row(a.key, gap.status(limit * norm, limit * norm), share(gap.value, norm), limit=limit))
    if row.status == "rounding" and (ours.outliers or theirs.outliers):
        row = _judge_parts(a, ours, theirs, row, gap)
    if row.status == "rounding" and _digested(a) != _digested(b):
        return row._replace(detail="sketches cannot prove equal bits, and the digests cover other pieces or algorithms")
    return row


def _digested(tensor: Tensor) -> dict[object, str]:
    return {piece: algorithm_of(digest or "") for piece, digest in (tensor.digests or {}).items()}


def _judge_parts(a: Tensor, ours: Merged, theirs: Merged, whole: Row, whole_gap: Estimate) -> Row:
    """The whole agrees, but masks or outliers set its scale."""
    gradient = a.key.phase == "backward"
    probabilities = ours.large.norm < 2 * math.sqrt(ours.outliers)
    limit = Cut(0.0, "outliers", lenient=gradient or probabilities).limit(whole.limit)
    gap, large = Estimate.between(ours.rest, theirs.rest), Estimate.between(ours.large, theirs.large)
    status, error = gap.status(limit * ours.rest.norm, limit * ours.rest.norm), share(gap.value, ours.rest.norm)
    if status == "rounding" and large.high <= whole.limit * min(ours.least, ours.large.norm):
        return whole
    noise = cancellation(a.dtype) * ours.large.norm if gradient else 0.0
    if status != "rounding" and gap.low <= noise and factor_between(ours.rest, theirs.rest, limit) is None:
        # What was set apart may be the gradient itself, and the rest zero but for rounding.
        ordinary = ours.outliers > _FEW * a.size and ours.large.norm < _MASK_SIZE * math.sqrt(ours.outliers)
        if ordinary and max(ours.rest.norm, theirs.rest.norm) <= noise:
            return whole
        status = "undecided"
    if status == "diverged" and ours.clear and theirs.clear and ours.outliers == theirs.outliers:
        detail = f"judged without its {ours.outliers:,} masks or outliers"
        return Row(a.key, "diverged", error, limit=limit, detail=detail, rule="rest")
    # The sides may have set different elements apart. Then the whole must agree on the scale of the smaller rest.
    if whole_gap.high <= whole.limit * MOST_DOMINANCE * min(ours.rest.norm, theirs.rest.norm):
        return whole
    return whole._replace(status="undecided", detail="masks or outliers hide the rest of it from its sketches")


def factor_between(a: Part, b: Part, limit: float) -> float | None:
    """The factor that makes `a` into `b`, if one does so within the limit and explains nearly all of the difference."""
    if not (size := length(a.projections)):
        return None
    with np.errstate(all="ignore"):
        factor = float(a.projections / size @ b.projections / size)
        left = length(b.projections - factor * a.projections)
    fits = left * SLACK <= limit * length(b.projections) and 10 * left < length(b.projections - a.projections)
    return factor if fits else None


def factor_of(a: Tensor, b: Tensor, limit: float) -> float | None:
    ours, theirs = merged_sketch(a), merged_sketch(b)
    return factor_between(ours.whole, theirs.whole, limit) if ours and theirs else None


def typical_size(tensor: Tensor, minus: Tensor | None = None) -> float:
    """The root mean square of a tensor, or of a difference; infinite where it is not known."""
    ours, theirs = merged_sketch(tensor), minus and merged_sketch(minus)
    if not ours or (minus and not theirs):
        return math.inf
    norm = Estimate.between(ours.whole, theirs.whole).high if theirs else ours.whole.norm
    return norm / math.sqrt(tensor.size)
