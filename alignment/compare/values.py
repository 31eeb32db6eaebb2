"""One pair of tensors of one shape: whether their values differ by more than rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from alignment.compare.cancellation import are_related
from alignment.compare.deviation import ENOUGH_ELEMENTS, STANDARD_ERRORS, deviation
from alignment.compare.limits import cancellation, default_limit
from alignment.compare.measure import SLAB_ELEMENTS, Distance, known_identical, measure, measure_all
from alignment.compare.outliers import Cut, cuts_of, may_hide, rest_of, same_infinite_mask
from alignment.compare.sketches import judge_sketches
from alignment.dump.digest import algorithm_of
from alignment.dump.dtypes import roundoff
from alignment.dump.model import Tensor, slabs
from alignment.result import Row

TensorPair = tuple[Tensor, Tensor]
Sides = tuple[str, str]

_DRIFT_ROUNDINGS = 1.5  # a constant that one side rounds, and some more for those of earlier modules
_HIDDEN = 4  # a tensor that fails anyway is described by its rest, if that is this many times worse


def distances(pairs: Sequence[TensorPair]) -> Iterator[Distance | None]:
    """None for a pair of which only digests or sketches are known, and the digests do not prove it equal."""
    wanted = [(a.has_values and b.has_values) or known_identical(a, b) for a, b in pairs]
    found = iter(measure_all([pair for pair, want in zip(pairs, wanted, strict=True) if want]))
    return (next(found) if want else None for want in wanted)


def judge_values(a: Tensor, b: Tensor, distance: Distance | None, limit: float, names: Sides) -> Row:
    if distance is None:
        return judge_sketches(a, b, limit) or _judge_digests(a, b, limit, names)
    if any(distance.nonfinite):
        return _judge_nonfinite(a, b, distance, limit, names)
    if a.resolution or b.resolution:
        return _judge_printed(a, b, distance, limit)
    if distance.identical:
        return Row(a.key, "bitwise", limit=limit)
    if a.key.kind == "choice" and a.shape:
        return _judge_choice(a, b, names)
    row = _judge_drift(_judge_distance(a, distance, limit), a, b, names)
    # Also where the whole fails, since a waiver's bound and the cause both go by the error.
    for cut in cuts_of(a) if distance.abs_max and a.size > 1 and may_hide(distance, limit) else ():
        rest = _judge_rest(a, b, cut, limit, names)
        if rest and rest.status == "diverged" and (row.status == "rounding" or rest.error > _HIDDEN * row.error):
            row = rest
    return row


def both(a: object, b: object, names: Sides) -> str:
    return f"{a} on {names[0]}, {b} on {names[1]}"


def failed(row: Row, problem: str, detail: str) -> Row:
    earlier = f"; {row.detail}" if row.problem else ""
    return row._replace(status="diverged", problem=problem, detail=detail + earlier)


def one_algorithm(a: Tensor, b: Tensor) -> bool:
    return len({algorithm_of(piece.digest or "") for piece in (*a.pieces, *b.pieces)}) == 1


def _judge_distance(a: Tensor, distance: Distance, limit: float) -> Row:
    within = not distance.abs_max or (limit > 0 and distance.rel_l2 <= limit and distance.rel_max <= limit)
    return Row(
        a.key, "rounding" if within else "diverged", distance.rel_l2, distance.rel_max, limit, distance.worst_index
    )


def _judge_drift(row: Row, a: Tensor, b: Tensor, names: Sides) -> Row:
    """The default limit of a 16-bit type is several roundings. Rounding does not push all elements one way that far."""
    rounding = max(roundoff(a.dtype), roundoff(b.dtype))
    floor = _DRIFT_ROUNDINGS * rounding
    if (
        rounding < roundoff("float16")
        or row.status != "rounding"
        or row.rel_l2 <= floor
        or row.limit != default_limit(a, b)
    ):
        return row
    found = deviation(b, a)
    for drift in found.drifts if found and found.elements >= ENOUGH_ELEMENTS else ():
        if abs(drift.size) > (limit := floor + STANDARD_ERRORS * drift.uncertainty):
            return failed(row._replace(limit=limit), "drift", f"{names[1]}'s values are {drift}, against {names[0]}'s")
    return row


def _judge_rest(a: Tensor, b: Tensor, cut: Cut, limit: float, names: Sides) -> Row | None:
    """None where the rest is zero but for the rounding of the larger values."""
    rest = rest_of(a, a, cut.size), rest_of(b, a, cut.size)
    distance = measure(*rest)
    row = _judge_distance(a, distance if cut.clear else distance._replace(rel_max=0.0), cut.limit(limit))
    cancelled = cut.cancels and distance.abs_max <= cancellation(a.dtype) * cut.peak
    if row.status == "diverged" and cancelled and not are_related(*rest):
        return None
    detail = f"judged without its {cut.what}, the values of size {cut.size:.3g} or more"
    row = row._replace(rule="rest", below=cut.size, detail=detail)
    return _judge_drift(row, *rest, names)


def _judge_nonfinite(a: Tensor, b: Tensor, distance: Distance, limit: float, names: Sides) -> Row:
    if not same_infinite_mask(a, b):
        row = Row(a.key, "diverged", math.nan, math.nan, limit, distance.worst_index)
        return failed(row, "nonfinite", f"NaN or Inf elements: {both(*distance.nonfinite, names)}")
    rest = rest_of(a, a, math.inf), rest_of(b, a, math.inf)
    row = judge_values(*rest, measure(*rest), limit, names)
    detail = f"judged without its mask, {distance.nonfinite[0]:,} elements that are -inf on both sides"
    return row if row.below else row._replace(rule="mask", below=math.inf, detail=row.detail or detail)


def _judge_digests(a: Tensor, b: Tensor, limit: float, names: Sides) -> Row:
    row = Row(a.key, "undecided", limit=limit)
    if spoilt := [name for tensor, name in zip((a, b), names, strict=True) if tensor.finite is False]:
        return failed(
            row._replace(rel_l2=math.nan, rel_max=math.nan), "nonfinite", f"NaN or Inf on {' and '.join(spoilt)}"
        )
    if a.digests is None or b.digests is None or a.digests.keys() != b.digests.keys():
        return row._replace(detail="no values were captured, and the digests cover different pieces")
    if not one_algorithm(a, b):
        return row._replace(detail="no values were captured, and the digests are of different algorithms")
    return row._replace(problem="digest", detail="the digests differ, and no values were captured")


def _judge_printed(a: Tensor, b: Tensor, distance: Distance, limit: float) -> Row:
    """Printing moved each number by up to half a unit in its last digit, on top of the limit."""
    detail = f"printed to the nearest {max(a.resolution, b.resolution):g}"
    row = Row(a.key, "rounding", distance.rel_l2, distance.rel_max, limit, distance.worst_index, detail=detail)
    if not distance.abs_max or row.error <= limit:
        return row
    scale = distance.peak
    parsing = 2 * max(roundoff(a.dtype), roundoff(b.dtype)) * (scale + distance.abs_max)
    slack = (a.resolution + b.resolution) / 2 + parsing
    within = distance.abs_max <= slack + limit * scale
    return row._replace(status="rounding" if within else "diverged", limit=limit + (slack / scale if scale else 0.0))


def _judge_choice(a: Tensor, b: Tensor, names: Sides) -> Row:
    """As sets along the last axis. The error is the share of rows that differ."""
    differing, worst = 0, None
    for slab in slabs(a.shape, max(SLAB_ELEMENTS, a.shape[-1])):
        ours, theirs = np.sort(a.read(slab), axis=-1), np.sort(b.read(slab), axis=-1)
        unequal = (ours != theirs).any(axis=-1)
        if not differing and unequal.any():
            first = np.unravel_index(unequal.argmax(), unequal.shape)
            worst = tuple(axis.start + int(i) for axis, i in zip(slab, first, strict=False))
            only = [np.setdiff1d(x[first], y[first])[:8].tolist() for x, y in ((ours, theirs), (theirs, ours))]
        differing += int(np.count_nonzero(unequal))
    if not differing:
        return Row(a.key, "bitwise" if a.dtype == b.dtype else "rounding")
    total = math.prod(a.shape[:-1])
    detail = f"{differing:,} of {total:,} rows differ; the first has {both(only[0], only[1], names)}"
    return Row(a.key, "diverged", differing / total, differing / total, 0.0, worst, "choice", detail)
