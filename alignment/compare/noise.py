"""Native precision, judged by measured noise: a side's distance from its own lifted run on the same inputs.

A side's limit comes from the other side's noise, because a fault would increase its own.

That takes seven runs: both sides native, which may be `bitwise`; both lifted, for the logic of all steps and for the
baseline; the second side native and isolated; and both lifted and isolated against the first side's native run. The
last two give each module's exact result, its truth, and must agree within 1e-10. A side fails with the problem:

- `drift`, if the part of its error that scales the truth, or that shifts every element alike, differs from the other
  side's by more than one rounding of a constant plus six standard errors;
- `precision`, if its noise is over 16 times both the other side's largest there and one rounding of the dtype. In a
  16-bit run, 4 times is enough for L2 noise that is spread over a tenth of the tensor or more;
- `dtype`, if it accumulates gradients or keeps master weights in another dtype than the other side.

Masks, outliers and updates have the same rules as under fixed limits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from alignment.compare.cancellation import excuse_zero_gradients
from alignment.compare.deviation import ENOUGH_ELEMENTS, STANDARD_ERRORS, Deviation, deviation
from alignment.compare.explain import flip_margins
from alignment.compare.judge import judge
from alignment.compare.limits import LIFTED_LIMIT, default_limit, shared_precision
from alignment.compare.measure import measure
from alignment.compare.outliers import cuts_of, rest_of
from alignment.compare.updates import Updates
from alignment.dump.dtypes import DTYPES, is_float, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.result import Row

# A side loses precision where its noise is this many times the other's, and this many roundings of the dtype.
# That is four bits. docs/causes.md gives the largest ratio that correct sides reach.
LOSS_RATIO = 16.0
# The same for the L2 noise of a 16-bit run, which comes from a few roundings of whole tensors and varies far less
# than float32's order of summation does. It applies where the error is spread over a good share of the tensor: where
# rounding takes a ReLU's input across zero, a few gradients are wholly wrong, on either side by chance.
NARROW_L2_RATIO, _SPREAD = 4.0, 0.1
_LEAST_DRIFT = 1e-6  # float32 kernels approximate exp and rsqrt to a few roundings, and not always without drift


@dataclass(frozen=True)
class Measured:
    """A native dump and its truth: the same side in float64, given the same inputs at every module."""

    name: str
    native: Dump
    truth: Dump


@dataclass(frozen=True)
class Arbitration:
    logic: list[Row]  # between the two truths, where rounding hides nothing
    native: list[Row]  # between the native dumps, by their noise
    lossy: dict[Key, str]  # the side that loses precision or drifts at a row
    largest_ratio: float


class _Sample(NamedTuple):
    """Both sides' deviations in a tensor, or in what is left of it without its masks and outliers."""

    key: Key
    below: float
    sides: tuple[Deviation, Deviation]

    @property
    def family(self) -> tuple[str, str, bool]:
        return self.key.kind, self.key.name, math.isinf(self.below)


def arbitrate(a: Measured, b: Measured) -> Arbitration:
    logic = _forgive_near_ties(judge(a.truth, b.truth), a.truth, b.truth)
    # A drift between the native results may come from the logic. Each side's own is measured below.
    between = judge(a.native, b.native, excuse_zero=False)  # only the truths can show that a gradient is zero
    plain = (row._replace(problem="", detail="") if row.problem == "drift" else row for row in between)
    rows = {row.key: row for row in plain}
    zero = {row.key for row in logic if row.rule == "zero"}
    excused = excuse_zero_gradients(a.native, b.native, rows, zero) if zero else ()
    rows |= {row.key: row for row in excused if row.key in zero}
    noisy = {row.key for row in logic} - zero
    measurable = [row for key, row in rows.items() if key in noisy and not row.problem and row.limit]
    judged = _Judged(a, b, [row for row in measurable if row.rule != "change"])
    apart = {row.key: row.error for row in logic if math.isfinite(row.error)}
    updates = [_judge_update(row, a, b, apart.get(row.key, 0.0)) for row in measurable if row.rule == "change"]
    rows |= judged.rows | {row.key: row for row in updates}
    native = _forgive_near_ties(list(rows.values()), a.native, b.native)
    return Arbitration(logic, native, judged.lossy, judged.largest_ratio)


class _Judged:
    def __init__(self, a: Measured, b: Measured, rows: Sequence[Row]) -> None:
        self._sides = a, b
        precision = shared_precision(a.native, b.native)
        self._run_roundoff = roundoff(precision) if precision in DTYPES else 0.0
        self.lossy: dict[Key, str] = {}
        self.largest_ratio = 0.0
        unequal = {row.key[2:] for row in rows if row.status != "bitwise"}
        samples = {row.key: list(self._samples(row)) for row in rows if row.key[2:] in unequal}
        # The largest noise of each tensor over steps and microbatches: one small sample may be exact by luck.
        self._families: dict[tuple[str, str, bool], list[_Sample]] = {}
        for sample in (each for found in samples.values() for each in found):
            self._families.setdefault(sample.family, []).append(sample)
        self.rows = {
            row.key: self._judge(row, samples[row.key]) for row in rows if row.status != "bitwise" and samples[row.key]
        }

    def _samples(self, row: Row) -> Iterator[_Sample]:
        pairs = [(side.native.tensors[row.key], side.truth.tensors.get(row.key)) for side in self._sides]
        exact = [
            (native, truth) for native, truth in pairs if truth and truth.shape == native.shape == pairs[0][0].shape
        ]
        if len(exact) < 2 or not all(is_float(each.dtype) and each.has_values for pair in exact for each in pair):
            return
        guide = exact[0][0]
        cuts = [cut.size for cut in cuts_of(guide) if not cut.lenient]
        for below in (math.inf, *cuts[-1:]):
            whole = math.isinf(below) and guide.finite
            first, second = (deviation(*(each if whole else rest_of(each, guide, below) for each in p)) for p in exact)
            if first and second:
                yield _Sample(row.key, below, (first, second))

    def _judge(self, row: Row, samples: Sequence[_Sample]) -> Row:
        rounding = max(roundoff(side.native.tensors[row.key].dtype) for side in self._sides)
        limit = 0.0
        for sample in samples:
            usual = [self._usual(sample, side, max(rounding, LIFTED_LIMIT / LOSS_RATIO)) for side in (0, 1)]
            self.largest_ratio = max(self.largest_ratio, *(sample.sides[n].noise / usual[1 - n][1] for n in (0, 1)))
            if fault := self._drift(row, sample, usual, rounding) or self._lost_precision(row, sample, usual):
                return fault._replace(below=0.0 if math.isinf(sample.below) else sample.below)
            limit = limit or LOSS_RATIO * min(noise for _, noise in usual)
        return row._replace(status="rounding", limit=limit)

    def _usual(self, sample: _Sample, side: int, floor: float) -> tuple[float, float]:
        """A side's L2 noise in this tensor, and its noise by either measure."""
        seen = [each.sides[side] for each in self._families[sample.family]]
        return max(floor, *(each.rel_l2 for each in seen)), max(floor, *(each.noise for each in seen))

    def _lost_precision(self, row: Row, sample: _Sample, usual: Sequence[tuple[float, float]]) -> Row | None:
        for own, side, other, (l2, noise) in zip(
            sample.sides, self._sides, self._sides[::-1], usual[::-1], strict=True
        ):
            tests = [(own.noise, noise, LOSS_RATIO)]
            is_spread = own.erring >= max(ENOUGH_ELEMENTS, _SPREAD * own.elements)
            if is_spread and l2 >= roundoff("float16") / 4 and self._run_roundoff > _LEAST_DRIFT:
                tests.append((own.rel_l2, max(l2, self._run_roundoff), NARROW_L2_RATIO))
            for found, yardstick, ratio in tests:
                if found > ratio * yardstick:
                    self.lossy[row.key] = side.name
                    detail = (
                        f"{side.name} loses precision: {found:.1e} from its lifted truth, "
                        f"where {other.name} is within {yardstick:.1e} of its own"
                    )
                    if row.key.phase == "backward" and not is_spread and own.erring < own.elements / 4:
                        detail += (
                            f". Most of it is in about {own.erring:,.0f} elements. "
                            "Try another seed, since rounding can do that by changing the sign of one ReLU input"
                        )
                    return row._replace(status="diverged", problem="precision", limit=ratio * yardstick, detail=detail)
        return None

    def _drift(self, row: Row, sample: _Sample, usual: Sequence[tuple[float, float]], rounding: float) -> Row | None:
        """Rounding errors go in both directions equally, while a fault has one direction."""
        quieter = min(l2 for l2, _ in usual)
        # A float32 tensor that was computed from 16-bit ones has their rounding, and shows it in its noise.
        floor = max(_LEAST_DRIFT, rounding, min(2 * quieter, self._run_roundoff))
        elements = min(each.elements for each in sample.sides)
        for ours, theirs in zip(*(each.drifts for each in sample.sides), strict=True):
            limit = floor + STANDARD_ERRORS * math.hypot(ours.uncertainty, theirs.uncertainty)
            if elements < ENOUGH_ELEMENTS:
                limit = max(limit, floor + LOSS_RATIO / 2 * quieter / math.sqrt(elements))
            if abs(ours.size - theirs.size) > limit:
                worse = int(abs(theirs.size) > abs(ours.size))
                side, drift = self._sides[worse], (ours, theirs)[worse]
                self.lossy[row.key] = side.name
                detail = f"{side.name}'s values are {drift}, against its own lifted result from the same inputs"
                return row._replace(status="diverged", problem="drift", limit=limit, detail=detail)
        return None


def _judge_update(row: Row, a: Measured, b: Measured, apart: float) -> Row:
    """Allow for the noise of optimizers that both keep their moments in a narrow dtype.

    `apart` is the error between the two float64 runs.
    """
    if row.status != "diverged":
        return row
    own = [Updates(side.truth, side.native, default_limit).judge(row) for side in (a, b)]
    noise = min(0.0 if each is row else each.error for each in own)
    limit = max(row.limit, NARROW_L2_RATIO * noise) + 2 * apart
    return row._replace(status="rounding" if row.error <= limit else "diverged", limit=limit)


def nearer_truth(a: Measured, b: Measured, key: Key) -> str | None:
    pairs = [(side.truth.tensors.get(key), side.native.tensors.get(key)) for side in (a, b)]
    errors = [measure(x, y).rel_l2 for x, y in pairs if x and y and x.shape == y.shape and is_float(y.dtype)]
    if len(errors) < 2 or not math.isfinite(sum(errors)) or math.isclose(errors[0], errors[1], rel_tol=0.01):
        return None
    return a.name if errors[0] < errors[1] else b.name


def _forgive_near_ties(rows: Sequence[Row], reference: Dump, other: Dump) -> list[Row]:
    """A flip is rounding when the entries that swapped were closer than the sides' scores are to each other."""
    passed = {row.key for row in rows if row.status in ("bitwise", "rounding")}
    forgiven = []
    for row in rows:
        scores = row.key._replace(kind="scores")
        if row.problem == "choice" and scores in passed:
            margins = flip_margins(reference, other, row.key)
            guide = reference.tensors[scores]
            reach = 2 * measure(*(rest_of(d.tensors[scores], guide, math.inf) for d in (reference, other))).abs_max
            if margins is not None and margins.size and margins.max() <= reach:
                detail = f"near ties: {margins.size:,} rows flip, at score margins up to {margins.max():.1e}"
                row = row._replace(status="rounding", rel_l2=0.0, rel_max=0.0, problem="", detail=detail)
        forgiven.append(row)
    return forgiven
