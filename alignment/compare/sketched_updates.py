"""Judging an update by its change, from sketches. They are linear, so a change's sketch is a difference of two.

What rounding the weight explains is taken off. Where the gradients differ by `e`, which is at most the limit, the
changes may differ by `4 sqrt(e)`, since a sketch cannot tell which elements Adam has turned around. A difference along
the weight or along the step, as a wrong decay or rate gives, gets only the ordinary limit or `4 e`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from alignment.compare.sketches import MOST_DOMINANCE, Estimate, share, too_near, worst
from alignment.compare.values import TensorPair
from alignment.dump.model import Tensor
from alignment.dump.sketch.merge import Merged, length, merged_sketch
from alignment.result import Row

# Adam turns an element's step around where the gradient is smaller than its error. Where gradients differ by e, that
# is a share of about e of the elements, and so about 2 sqrt(e) of the change's norm. Twice that is allowed.
_GAIN = 4.0
_FEW_TURNED = 3.0  # learning rates: two elements that were turned around
# Rounding points in no particular direction: its cosine with any is about 1 / sqrt(512), and this is seven times that.
_SYSTEMATIC = 0.3


def gradient_error(history: Sequence[TensorPair], limit: float, *, complete: bool) -> float:
    """The largest relative difference between the sides' gradients.

    If gradients were not captured, the change may differ by the square root of the limit, as in a full comparison.
    """
    errors = [0.0 if complete else limit / _GAIN**2]
    for a, b in history:
        if a.digests is None or a.digests != b.digests:
            ours, theirs = merged_sketch(a), merged_sketch(b)
            gap = Estimate.between(ours.whole, theirs.whole).value if ours and theirs else math.inf
            errors.append(share(gap, ours.whole.norm if ours else 0.0))
    return max(errors)


def judge_change(
    row: Row, starts: TensorPair, ends: TensorPair, limit: float, stored: float, noise: float, rate: float
) -> Row:
    """`stored` is the rounding of a weight as a share of it, and `noise` the relative error of the gradients."""
    sketches = [sketch for each in (*starts, *ends) if (sketch := merged_sketch(each))]
    if len(sketches) < 4:
        return row
    before, their_before, after, their_after = (sketch.whole for sketch in sketches)
    ours, theirs = after.projections - before.projections, their_after.projections - their_before.projections
    change, gap = max(length(ours), length(theirs)), theirs - ours
    arithmetic = before.error + their_before.error + after.error + their_after.error
    rounding, visible = stored * max(before.norm, after.norm), min(map(_visible, sketches))

    def judged(size: float, passes: float, fails: float, turned: float = 0.0) -> Row:
        high = Estimate.of(max(size - rounding * visible, 0.0), arithmetic).high
        found = Estimate.of(max(size - rounding, 0.0), arithmetic + turned)._replace(high=high)
        # Arithmetic is allowed like the weight's own rounding, or a weight that stands still could never pass.
        status = found.status(passes * change * visible + 2 * arithmetic, fails * change)
        return too_near(Row(row.key, status, share(found.value, change), limit=passes, rule="change"))

    turning = _GAIN * math.sqrt(noise)
    turned = _FEW_TURNED * rate if noise and ends[0].dtype != "float64" else 0.0
    passes = max(limit, min(turning, _GAIN * math.sqrt(limit)))
    rows = [judged(length(gap), passes, max(limit, turning), turned)]
    for direction in (before.projections, ours):  # a wrong decay, and a wrong rate
        along = abs(float(gap @ (direction / size))) if (size := length(direction)) else 0.0
        if along > _SYSTEMATIC * length(gap):
            bound = max(limit, _GAIN * noise)
            rows.append(judged(along, min(bound, passes), bound))
    return worst(*rows)


def _visible(sketch: Merged) -> float:
    """The fraction of a weight's norm that counts for its ordinary elements, if outliers make up most of the norm."""
    return min(1.0, share(MOST_DOMINANCE * sketch.rest.norm, sketch.whole.norm)) if sketch.outliers else 1.0


def weight_and_change(start: Tensor, end: Tensor) -> tuple[float, float]:
    """The norms of a weight and of its change in a step; zeros where they are not known."""
    before, after = merged_sketch(start), merged_sketch(end)
    if not (before and after):
        return 0.0, 0.0
    return before.whole.norm, length(after.whole.projections - before.whole.projections)
