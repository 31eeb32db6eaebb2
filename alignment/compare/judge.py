"""Which differences are rounding and which are not: policy only.

Tensors are paired by step, microbatch, kind and name. A row has a `status`, and a `problem` (here in brackets) where a
distance does not say what is wrong.

- `bitwise`: the same dtype and bits, all finite.
- `rounding`: within the limit. This includes -0.0 against 0.0, and copies on several ranks that differ only by
  rounding, unless each rank's copy has the same bits on both sides.
- `diverged`: beyond the limit; within a 16-bit type's default limit, but off in one direction by over 1.5 roundings,
  which is 0.6% in bfloat16 (drift); a NaN or Inf that is no mask (nonfinite); another shape (shape); another sequence
  length in a `batch` tensor, or in any tensor if no batch shows it (length); another set of top-k indices, where the
  error is the share of rows that differ (choice); copies beyond the limit of each other (copies).
- `diverged` (dtype): another dtype of a parameter, its gradient or its master copy; or of any other float, if one of
  the two is neither the run's precision nor float32. A scalar may also be float64.
- `undecided`: there are no values, and the digests differ (digest; `diverged` under `--gate bitwise`) or are of
  different algorithms or shard layouts.
- `missing`: on one side only, as a parameter that the other model lacks (unpaired) or does not train (frozen).

These are judged by value, and are never `bitwise`: other sequence lengths, on the shorter one; dtypes that differ in
any other way, or in an input that names no precision, under the coarser dtype's limit; and a number that was printed
rounded, whose limit grows by half a unit in its last digit.
"""

from __future__ import annotations

from alignment.compare.cancellation import excuse_zero_gradients
from alignment.compare.limits import Limit, limit_between, shared_precision
from alignment.compare.loose_biases import excuse_loose_biases
from alignment.compare.parameters import proven_absent
from alignment.compare.resumed import judge_resumed
from alignment.compare.updates import Updates, as_held_by
from alignment.compare.values import Sides, TensorPair, both, distances, failed, judge_values, one_algorithm
from alignment.dump.dtypes import is_float
from alignment.dump.keys import PARAMETER_KINDS, PHASES, SUMMARY_KINDS, Key
from alignment.dump.model import Dump, Tensor
from alignment.dump.reader import check_digests
from alignment.result import Row

_SEVERITY = {"bitwise": 0, "rounding": 1, "undecided": 2, "diverged": 3}


def judge(reference: Dump, other: Dump, limit: Limit | None = None, *, excuse_zero: bool = True) -> list[Row]:
    """One row for every key of either dump, in execution order. The default limit goes by precision and dtype."""
    names, limit = side_names(reference, other), limit or limit_between(reference, other)
    pairs = [(a, other.tensors[key]) for key, a in reference.tensors.items() if key in other.tensors]
    rows = _judge_pairs(pairs, limit, names, shared_precision(reference, other))
    zero = {row.key: row for row in excuse_zero_gradients(reference, other, rows)} if excuse_zero else {}
    updates = Updates(reference, other, limit, zero)
    rows |= zero | {key: updates.judge(row) for key, row in rows.items() if key.kind == "updated"}
    rows |= {row.key: row for row in judge_resumed(reference, other, rows, names)}
    rows |= {row.key: row for row in excuse_loose_biases(reference, other, rows, names)}
    _judge_copies((reference, other), pairs, rows, limit, names)
    check_digests(*(tensor for a, b in pairs if _may_be_corrupted(rows[a.key], a, b) for tensor in (a, b)))
    absent = proven_absent(reference, other) | proven_absent(other, reference)
    return [
        rows.get(key)
        or Row(key, "missing", problem=absent.get(key, ""), detail=f"only on {names[key not in reference.tensors]}")
        for key in _merged_keys(reference, other)
    ]


def side_names(reference: Dump, other: Dump) -> Sides:
    """The names that the dumps give their sides, or A and B where those would not tell them apart."""
    a, b = (str(dump.info.get("side") or "") for dump in (reference, other))
    return (a, b) if a and b and a != b else ("A", "B")


def comparable(a: Tensor, b: Tensor) -> TensorPair | None:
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
    """Equal values with unequal digests may also mean that a file is damaged."""
    contradictory = row.status == "bitwise" and a.digest and b.digest and a.digest != b.digest
    return row.status == "diverged" or bool(contradictory and one_algorithm(a, b))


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


def _judge_pairs(pairs: list[TensorPair], limit: Limit, names: Sides, precision: str) -> dict[Key, Row]:
    fitted = [comparable(a, b) for a, b in pairs]
    measured = distances([pair for pair in fitted if pair])
    # The batch reports unequal lengths once for all. Where it was not captured, cropping must not hide them.
    told = any(a.key.kind == "batch" and a.shape != b.shape for a, b in pairs)
    rows = {}
    for (a, b), pair in zip(pairs, fitted, strict=True):
        if pair is None:
            rows[a.key] = Row(a.key, "diverged", problem="shape", detail=both(list(a.shape), list(b.shape), names))
            continue
        row = judge_values(*pair, next(measured), _bound(a, b, limit), names)
        if a.shape != b.shape:
            axis = _unequal_axes(a, b)[0]
            if a.key.kind == "batch" or not told:
                row = failed(row, "length", f"sequence length {both(a.shape[axis], b.shape[axis], names)}")
            else:
                row = _remarked(row, f"the first {pair[0].shape[axis]} positions were compared")
        if a.dtype != b.dtype:
            dtypes = both(a.dtype, b.dtype, names)
            must_match = _dtypes_must_match(a, b, precision)
            row = failed(row, "dtype", dtypes) if must_match else _remarked(row, f"compared by value: {dtypes}")
        rows[a.key] = row
    return rows


def _dtypes_must_match(a: Tensor, b: Tensor, precision: str) -> bool:
    """A narrower dtype on one side must not get a wider limit.

    Stacks may differ only in where a 16-bit run uses float32.
    """
    if a.key.kind in PARAMETER_KINDS:
        return True
    if not precision or not (is_float(a.dtype) or is_float(b.dtype)):
        return False
    allowed = {precision, "float32", "float64"} if a.key.kind in SUMMARY_KINDS else {precision, "float32"}
    return not {a.dtype, b.dtype} <= allowed


def _judge_copies(
    dumps: tuple[Dump, Dump], pairs: list[TensorPair], rows: dict[Key, Row], limit: Limit, names: Sides
) -> None:
    """Fail a replicated tensor whose copies differ between ranks."""
    copies = [
        (pair, side, (tensor.part(used), tensor.part(copy)))
        for pair in pairs
        for tensor, side in zip(pair, names, strict=True)
        for used, copy in tensor.copies
        if not (used.digest and used.digest == copy.digest and used.finite and copy.finite)
    ]
    repeated = {a.key for a, b in pairs if _same_copies(a, b)}
    for (pair, side, parts), distance in zip(copies, distances([parts for *_, parts in copies]), strict=True):
        first, second = (f"rank {part.pieces[0].rank}" for part in parts)
        found = judge_values(*parts, distance, _bound(*pair, limit), (first, second))
        if found.key.kind == "updated" and found.error:
            ranks = (as_held_by(part, dumps[names.index(side)]) for part in parts)
            found = Updates(next(ranks), next(ranks), limit).judge(found)
        row = rows[found.key]
        if found.status == "bitwise" or (found.status == "rounding" and found.key in repeated):
            continue
        how = found.detail or f"by {found.error:.1e}"
        detail = f"the copies on {first} and {second} of {side} differ: {how}"
        if found.status == "rounding":
            if row.status == "bitwise":
                rows[found.key] = row._replace(status="rounding", detail=detail)
        elif _SEVERITY[found.status] > _SEVERITY[row.status] or (found.status == row.status and not row.problem):
            worst = found.worst_index if parts[0].shape == pair[0].shape else None
            rows[found.key] = found._replace(problem="copies", detail=detail, worst_index=worst, below=0.0)


def _same_copies(a: Tensor, b: Tensor) -> bool:
    """Whether each rank's copy has the same bits on both sides, as when a run is repeated."""
    ours, theirs = ([copy.digest for _, copy in tensor.copies] for tensor in (a, b))
    return ours == theirs and None not in ours


def _bound(a: Tensor, b: Tensor, limit: Limit) -> float:
    return limit(a, b) if is_float(a.dtype) and is_float(b.dtype) else 0.0


def _remarked(row: Row, detail: str) -> Row:
    """Say how a pair was made comparable, which rules out `bitwise`."""
    status = "rounding" if row.status == "bitwise" else row.status
    return row._replace(status=status, detail=f"{row.detail}; {detail}" if row.detail else detail)
