"""Trying the hypotheses on the first tensor of a finding."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable

import numpy as np

from alignment.compare.explain import choices, confined, form, pattern, ranks, resume, scaling
from alignment.compare.explain.boxes import WINDOW, common_shape
from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.explain.pair import Pair
from alignment.compare.explain.registry import Group, hypotheses
from alignment.compare.resumed import RESUME
from alignment.dump.model import Shape, Slab, Tensor, slabs

BY_PROBLEM: dict[str, Callable[[Evidence, Tensor, Tensor], Cause]] = {
    "length": form.length,
    "shape": form.shape,
    "dtype": form.dtype,
    "nonfinite": form.nonfinite,
    "copies": ranks.unequal_copies,
}


def explain(evidence: Evidence) -> Cause:
    row = evidence.rows[0]
    if row.problem == RESUME:
        return resume.explain_resume(evidence)
    a, b = (dump.tensors.get(row.key) for dump in (evidence.reference, evidence.other))
    if a is None or b is None:
        return form.absent(evidence)
    with np.errstate(all="ignore"):
        if row.problem in BY_PROBLEM:
            return BY_PROBLEM[row.problem](evidence, a, b)
        shape = common_shape(a, b)
        if shape is None:
            return form.shape(evidence, a, b)
        if evidence.upstream:
            return Cause(
                "unknown", f"unknown; its inputs already differ, so it may only follow from {evidence.upstream}"
            )
        if a.is_sketched or b.is_sketched:
            return scaling.of_sketches(evidence, a, b)
        if not a.has_values or not b.has_values:
            return Cause("unknown", "unknown; only digests were captured, so there are no values to test")
        return _explain_values(evidence, shape, a, b)


def _explain_values(evidence: Evidence, shape: Shape, a: Tensor, b: Tensor) -> Cause:
    row = evidence.rows[0]
    worst, *others = _windows(shape, row.worst_index)
    pair = Pair.read(evidence, worst)
    if pair is None and a.size and b.size:
        return form.nonfinite(evidence, a, b)
    if pair is None or not pair.gap or (row.key.kind == "choice" and not shape):
        return Cause(row.problem or "unknown", row.detail or "unknown")
    if row.problem == "drift":
        return Cause("drift", row.detail)
    if row.problem == "precision":
        return _first(Group.LOST_PRECISION, pair) or Cause("precision", row.detail or "one side loses precision")
    if row.key.kind == "choice":
        cause = _first(Group.CHOICES, pair) or choices.describe_flips(pair)
    else:
        checks = [check for box in others if (check := Pair.read(evidence, box)) and (check.a.any() or check.b.any())]
        if row.rule == "change":  # a pattern in the weights says little about a step that is far smaller
            unknown = Cause("unknown", f"unknown; the steps differ by {row.error:.1e} of their size")
            cause = _first(Group.VALUES, pair, *checks) or unknown
        else:
            cause = _first(Group.VALUES, pair, *checks) or _first(Group.PARTS, pair) or pattern.describe(pair)
    some = confined.numbered_siblings(pair, named=2 if cause.kind == "source" else 0)
    notes = [f"only in {some}"] if some else []
    notes += [f"judged on {pair.a.size:,} of its {a.size:,} elements, around the worst"] if others else []
    return cause.plus("".join(f"; {note}" for note in notes))


def _windows(shape: Shape, worst: tuple[int, ...] | None) -> list[Slab]:
    """The window that holds the worst element, then the first and the last as cross-checks."""
    boxes = list(slabs(shape, WINDOW))
    inside = (
        box for box in boxes if all(axis.start <= i < axis.stop for axis, i in zip(box, worst or (), strict=False))
    )
    main = next(inside, boxes[0])
    return [main, *(box for box, _ in itertools.groupby((boxes[0], boxes[-1])) if box != main)]


def _first(group: Group, pair: Pair, *checks: Pair) -> Cause | None:
    for hypothesis in hypotheses(group):
        try:
            cause = hypothesis(pair)
            if cause and all(check.gap and (also := hypothesis(check)) and also.kind == cause.kind for check in checks):
                return cause
        except (ArithmeticError, IndexError, ValueError) as error:
            # A finding without a cause is still a finding, and must not be lost to a tensor that no one foresaw.
            warnings.warn(f"{hypothesis.__name__} could not test {pair.key}: {error}", RuntimeWarning, stacklevel=1)
    return None
