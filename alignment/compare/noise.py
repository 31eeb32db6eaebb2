"""Native precision, judged by measured noise: a side's distance from its own lifted run on the same inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from alignment.compare.explain import flip_margins
from alignment.compare.judge import LIFTED_LIMIT, judge
from alignment.compare.measure import measure, measure_all
from alignment.dump.dtypes import is_float, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.result import Row

# Two honest roundings of one truth are at most the sum of their noises apart. This allows for the differing scales.
SLACK = 1.5
# A side loses precision where its noise is this many times the other's, and this many roundings of the dtype.
# That is four bits. docs/causes.md gives the largest ratio that correct sides reach.
LOSS_RATIO = 16.0


@dataclass(frozen=True)
class Measured:
    """A native dump and its truth: the same side, lifted, and given the same inputs at every tap."""

    name: str
    native: Dump
    truth: Dump
    noise: dict[Key, float]

    @classmethod
    def of(cls, name: str, native: Dump, truth: Dump) -> Measured:
        pairs = [
            (exact, tensor)
            for key, tensor in native.tensors.items()
            if is_float(tensor.dtype) and (exact := truth.tensors.get(key)) and exact.shape == tensor.shape
        ]
        noise = {a.key: max(d.rel_l2, d.rel_max) for (a, _), d in zip(pairs, measure_all(pairs), strict=True)}
        return cls(name, native, truth, {key: value for key, value in noise.items() if math.isfinite(value)})

    def pooled(self) -> dict[tuple[str, str], float]:
        """The largest noise of each tensor over steps and microbatches: one small sample may be exact by luck."""
        largest: dict[tuple[str, str], float] = {}
        for key, value in self.noise.items():
            largest[key[2:]] = max(largest.get(key[2:], 0.0), value)
        return largest


@dataclass(frozen=True)
class Arbitration:
    logic: list[Row]  # between the two truths, where rounding hides nothing
    native: list[Row]  # between the native dumps, within their noise
    lossy: dict[Key, str]  # the side that loses precision at a row
    largest_ratio: float


def arbitrate(a: Measured, b: Measured) -> Arbitration:
    logic = _forgive_near_ties(judge(a.truth, b.truth), a.truth, b.truth)
    apart = {row.key: row.error if math.isfinite(row.error) else 0.0 for row in logic}

    def bound(key: Key) -> float:
        return SLACK * (a.noise.get(key, 0.0) + b.noise.get(key, 0.0) + apart.get(key, 0.0)) + LIFTED_LIMIT

    native = _forgive_near_ties(judge(a.native, b.native, lambda tensor, _: bound(tensor.key)), a.native, b.native)
    lossy, largest_ratio = {}, 0.0
    for side, other in ((a, b), (b, a)):
        usual = other.pooled()
        for row in native:
            key = row.key
            if row.problem or key not in side.noise or key[2:] not in usual:
                continue
            floor = max(roundoff(dump.tensors[key].dtype) for dump in (a.native, b.native) if key in dump.tensors)
            yardstick = max(usual[key[2:]], floor, LIFTED_LIMIT / LOSS_RATIO)
            largest_ratio = max(largest_ratio, side.noise[key] / yardstick)
            if side.noise[key] > LOSS_RATIO * yardstick:
                row.status, row.problem, row.limit = "diverged", "precision", LOSS_RATIO * yardstick
                row.detail = (
                    f"{side.name} loses precision: {side.noise[key]:.1e} from its lifted truth, "
                    f"where {other.name} is within {usual[key[2:]]:.1e} of its own"
                )
                lossy[key] = side.name
    return Arbitration(logic, native, lossy, largest_ratio)


def nearer_truth(a: Measured, b: Measured, key: Key) -> str | None:
    if key not in a.noise or key not in b.noise:
        return None
    ours, theirs = (measure(side.truth.tensors[key], side.native.tensors[key]).rel_l2 for side in (a, b))
    return None if math.isclose(ours, theirs, rel_tol=0.01) else a.name if ours < theirs else b.name


def _forgive_near_ties(rows: Sequence[Row], reference: Dump, other: Dump) -> list[Row]:
    """A flip is rounding when the entries that swapped were closer than the sides' scores are to each other."""
    passed = {row.key for row in rows if row.status in ("bitwise", "rounding")}
    forgiven = []
    for row in rows:
        scores = row.key._replace(kind="scores")
        if row.problem == "choice" and scores in passed:
            margins = flip_margins(reference, other, row.key)
            reach = 2 * measure(reference.tensors[scores], other.tensors[scores]).abs_max
            if margins is not None and margins.size and margins.max() <= reach:
                detail = f"near ties: {margins.size:,} rows flip, at score margins up to {margins.max():.1e}"
                row = dataclasses.replace(row, status="rounding", rel_l2=0.0, rel_max=0.0, problem="", detail=detail)
        forgiven.append(row)
    return forgiven
