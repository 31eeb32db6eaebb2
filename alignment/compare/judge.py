"""Which differences are rounding and which are not: policy only. docs/comparing.md states the rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from alignment.compare.limits import LIFTED_LIMIT, default_limit
from alignment.compare.measure import SLAB_ELEMENTS, Distance, known_identical, measure_all
from alignment.dump.digest import algorithm_of
from alignment.dump.dtypes import is_float, roundoff
from alignment.dump.keys import PHASES, Key
from alignment.dump.model import Dump, Tensor, slabs
from alignment.dump.reader import check_digests
from alignment.result import Row, Verdict

__all__ = ["LIFTED_LIMIT", "Limit", "Names", "comparable", "default_limit", "judge", "side_names", "verdict_of"]

Limit = Callable[[Tensor, Tensor], float]
Pair = tuple[Tensor, Tensor]
Names = tuple[str, str]

_SEVERITY = {"bitwise": 0, "rounding": 1, "undecided": 2, "diverged": 3}


def judge(reference: Dump, other: Dump, limit: Limit = default_limit) -> list[Row]:
    """One row for every key of either dump, in execution order."""
    names = side_names(reference, other)
    pairs = [(a, other.tensors[key]) for key, a in reference.tensors.items() if key in other.tensors]
    rows = _judge_pairs(pairs, limit, names)
    _judge_copies(pairs, rows, limit, names)
    check_digests(*(tensor for a, b in pairs if _may_be_corrupted(rows[a.key], a, b) for tensor in (a, b)))
    return [
        rows.get(key) or Row(key, "missing", detail=f"only on {names[key not in reference.tensors]}")
        for key in _merged_keys(reference, other)
    ]


def verdict_of(rows: Iterable[Row]) -> Verdict:
    statuses = {row.status for row in rows}
    if "diverged" in statuses:
        return "diverged"
    if not statuses or statuses & {"missing", "undecided"}:
        return "error"
    return "bitwise" if statuses == {"bitwise"} else "rounding"


def side_names(reference: Dump, other: Dump) -> Names:
    """The names that the dumps give their sides, or A and B where those would not tell them apart."""
    a, b = (str(dump.info.get("side") or "") for dump in (reference, other))
    return (a, b) if a and b and a != b else ("A", "B")


def comparable(a: Tensor, b: Tensor) -> Pair | None:
    """The two in one shape, cropped to the shorter sequence if need be; None if their shapes differ otherwise."""
    if a.shape == b.shape:
        return a, b
    if len(a.shape) != len(b.shape) or not set(_unequal_axes(a, b)) <= {*a.sequence_axes, *b.sequence_axes}:
        return None
    shape = tuple(map(min, a.shape, b.shape))
    return a.cropped(shape), b.cropped(shape)


def _unequal_axes(a: Tensor, b: Tensor) -> list[int]:
    return [axis for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n]


def _may_be_corrupted(row: Row, a: Tensor, b: Tensor) -> bool:
    """Equal values under unequal digests are as suspect as a divergence."""
    contradictory = row.status == "bitwise" and a.digest and b.digest and a.digest != b.digest
    return row.status == "diverged" or bool(contradictory and _one_algorithm(a, b))


def _merged_keys(reference: Dump, other: Dump) -> list[Key]:
    """The reference's order. A key that it lacks goes before the next shared one, within its own step and phase."""
    if other.tensors.keys() <= reference.tensors.keys():
        return list(reference.tensors)
    before: dict[Key, list[Key]] = {}
    waiting: list[Key] = []
    for key in other.tensors:
        if key in reference.tensors:
            before[key], waiting = waiting, []
        else:
            waiting.append(key)
    keys = [each for key in reference.tensors for each in (*before.get(key, ()), key)] + waiting
    return sorted(keys, key=lambda key: (key.step, PHASES.index(key.phase)))


def _judge_pairs(pairs: list[Pair], limit: Limit, names: Names) -> dict[Key, Row]:
    fitted = [comparable(a, b) for a, b in pairs]
    distances = _distances([pair for pair in fitted if pair])
    # The batch reports unequal lengths once for all. Where it was not captured, cropping must not hide them.
    told = any(a.key.kind == "batch" and a.shape != b.shape for a, b in pairs)
    rows = {}
    for (a, b), pair in zip(pairs, fitted, strict=True):
        if pair is None:
            rows[a.key] = Row(a.key, "diverged", problem="shape", detail=_both(list(a.shape), list(b.shape), names))
            continue
        row = rows[a.key] = _judge_values(*pair, next(distances), _bound(a, b, limit), names)
        if a.shape != b.shape:
            axis = _unequal_axes(a, b)[0]
            if a.key.kind == "batch" or not told:
                _fail(row, "length", f"sequence length {_both(a.shape[axis], b.shape[axis], names)}")
            else:
                _remark(row, f"the first {pair[0].shape[axis]} positions were compared")
        if a.dtype != b.dtype:
            if a.key.kind == "weight":
                _fail(row, "dtype", _both(a.dtype, b.dtype, names))
            else:
                _remark(row, f"compared by value: {_both(a.dtype, b.dtype, names)}")
    return rows


def _judge_copies(pairs: list[Pair], rows: dict[Key, Row], limit: Limit, names: Names) -> None:
    """Lower the row of each tensor that ranks of one side should hold alike, and do not."""
    copies = [
        (pair, side, (tensor.part(used), tensor.part(copy)))
        for pair in pairs
        for tensor, side in zip(pair, names, strict=True)
        for used, copy in tensor.copies
    ]
    for (pair, side, parts), distance in zip(copies, _distances([parts for *_, parts in copies]), strict=True):
        first, second = (f"rank {part.pieces[0].rank}" for part in parts)
        found = _judge_values(*parts, distance, _bound(*pair, limit), (first, second))
        row = rows[found.key]
        if found.status == "bitwise" or (found.status == "rounding" and _same_copies(*pair)):
            continue
        how = found.detail or f"by {found.error:.1e}"
        detail = f"the copies on {first} and {second} of {side} differ: {how}"
        if found.status == "rounding":
            if row.status == "bitwise":
                row.status, row.detail = "rounding", detail
        elif _SEVERITY[found.status] > _SEVERITY[row.status] or (found.status == row.status and not row.problem):
            found.problem, found.detail = "copies", detail
            found.worst_index = found.worst_index if parts[0].shape == pair[0].shape else None
            rows[found.key] = found


def _same_copies(a: Tensor, b: Tensor) -> bool:
    """Whether each rank's copy has the same bits on both sides, as when a run is repeated."""
    ours, theirs = ([copy.digest for _, copy in tensor.copies] for tensor in (a, b))
    return ours == theirs and None not in ours


def _distances(pairs: list[Pair]) -> Iterator[Distance | None]:
    """None for a pair of which only digests are known, and those do not prove it equal."""
    wanted = [(a.has_values and b.has_values) or known_identical(a, b) for a, b in pairs]
    distances = iter(measure_all([pair for pair, want in zip(pairs, wanted, strict=True) if want]))
    return (next(distances) if want else None for want in wanted)


def _bound(a: Tensor, b: Tensor, limit: Limit) -> float:
    return limit(a, b) if is_float(a.dtype) and is_float(b.dtype) else 0.0


def _judge_values(a: Tensor, b: Tensor, distance: Distance | None, limit: float, names: Names) -> Row:
    if distance is None:
        return _judge_digests(a, b, limit, names)
    row = Row(a.key, "rounding", distance.rel_l2, distance.rel_max, limit, distance.worst_index)
    if any(distance.nonfinite):
        _fail(row, "nonfinite", f"NaN or Inf elements: {_both(*distance.nonfinite, names)}")
    elif a.resolution or b.resolution:
        _judge_printed(row, a, b, distance)
    elif distance.identical:
        row.status = "bitwise"
    elif a.key.kind == "choice" and a.shape:
        row = _judge_choice(a, b, names)
    elif distance.abs_max and not (limit > 0 and row.error <= limit):
        row.status = "diverged"
    return row


def _judge_digests(a: Tensor, b: Tensor, limit: float, names: Names) -> Row:
    row = Row(a.key, "undecided", limit=limit)
    if spoilt := [name for tensor, name in zip((a, b), names, strict=True) if tensor.finite is False]:
        row.rel_l2 = row.rel_max = math.nan
        _fail(row, "nonfinite", f"NaN or Inf on {' and '.join(spoilt)}")
    elif a.digests is None or b.digests is None or a.digests.keys() != b.digests.keys():
        row.detail = "no values were captured, and the digests cover different pieces"
    elif not _one_algorithm(a, b):
        row.detail = "no values were captured, and the digests are of different algorithms"
    else:
        row.problem, row.detail = "digest", "the digests differ, and no values were captured"
    return row


def _one_algorithm(a: Tensor, b: Tensor) -> bool:
    return len({algorithm_of(piece.digest or "") for piece in (*a.pieces, *b.pieces)}) == 1


def _judge_printed(row: Row, a: Tensor, b: Tensor, distance: Distance) -> None:
    """Printing moved each number by up to half a unit in its last digit, on top of the limit."""
    row.detail = f"printed to the nearest {max(a.resolution, b.resolution):g}"
    if distance.abs_max and not row.error <= row.limit:
        scale = distance.abs_max / distance.rel_max
        parsing = 2 * max(roundoff(a.dtype), roundoff(b.dtype)) * (scale + distance.abs_max)
        slack = (a.resolution + b.resolution) / 2 + parsing
        if not distance.abs_max <= slack + row.limit * scale:
            row.status = "diverged"
        row.limit += slack / scale if scale else 0.0


def _judge_choice(a: Tensor, b: Tensor, names: Names) -> Row:
    """As sets along the last axis. The error is the share of rows that differ."""
    row, differing = Row(a.key, "bitwise" if a.dtype == b.dtype else "rounding"), 0
    for slab in slabs(a.shape, max(SLAB_ELEMENTS, a.shape[-1])):
        ours, theirs = np.sort(a.read(slab), axis=-1), np.sort(b.read(slab), axis=-1)
        unequal = (ours != theirs).any(axis=-1)
        if not differing and unequal.any():
            first = np.unravel_index(unequal.argmax(), unequal.shape)
            row.worst_index = tuple(axis.start + int(i) for axis, i in zip(slab, first, strict=False))
            only = [np.setdiff1d(x[first], y[first])[:8].tolist() for x, y in ((ours, theirs), (theirs, ours))]
        differing += int(np.count_nonzero(unequal))
    if differing:
        total = math.prod(a.shape[:-1])
        row.rel_l2 = row.rel_max = differing / total
        _fail(row, "choice", f"{differing:,} of {total:,} rows differ; the first has {_both(only[0], only[1], names)}")
    return row


def _both(a: object, b: object, names: Names) -> str:
    return f"{a} on {names[0]}, {b} on {names[1]}"


def _fail(row: Row, problem: str, detail: str) -> None:
    earlier = f"; {row.detail}" if row.problem else ""
    row.status, row.problem, row.detail = "diverged", problem, detail + earlier


def _remark(row: Row, detail: str) -> None:
    """Say how a pair was made comparable, which rules out `bitwise`."""
    row.detail = f"{row.detail}; {detail}" if row.detail else detail
    if row.status == "bitwise":
        row.status = "rounding"
