"""The same values in other places."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, is_varied
from alignment.compare.explain.registry import Group, hypothesis

SHIFTS = (1, -1, 2, -2, 3, -3, 4, -4)
MAX_PERMUTED = 8192
SKETCH = 32


@hypothesis(Group.VALUES, rank=210)
def transpose(pair: Pair) -> Cause | None:
    a, b, full = pair.a, pair.b, pair.reference.tensor.shape
    if len(full) == 2 and full[0] == full[1] and len(a) > 1:
        a, b = a[:, pair.box[0]], b[:, pair.box[0]]  # the block on the diagonal, which maps to itself
    for first, second in itertools.combinations(range(a.ndim), 2):
        if min(a.shape[first], a.shape[second]) < 2 or pair.close(a, b):
            continue
        swapped = f"axes {first} and {second} are swapped"
        if a.shape[first] == a.shape[second] and pair.fits(a.swapaxes(first, second), b):
            return Cause("transpose", f"transposed: {swapped}")
        if any(pair.fits(x.swapaxes(first, second).reshape(y.shape), y) for x, y in ((a, b), (b, a))):
            return Cause("transpose", f"a reshape stands where a transpose should: {swapped} in memory")
    return None


@hypothesis(Group.VALUES, rank=160)
def shift(pair: Pair) -> Cause | None:
    """What is shifted in at the edge may be anything."""
    for axis, by in itertools.product(pair.sequence_axes, SHIFTS):
        a, b = np.moveaxis(pair.a, axis, 0), np.moveaxis(pair.b, axis, 0)
        source, target = (slice(None, -by), slice(by, None)) if by > 0 else (slice(-by, None), slice(None, by))
        if len(a) <= 2 * abs(by) or pair.close(a[target], b[target]) or not pair.fits(a[source], b[target]):
            continue
        if is_varied(a[source]):  # a mask that starts one token later looks shifted too
            first, second = pair.evidence.sides
            text = "shifted positions: {} has at position t what {} has at t{:+d}".format
            return Cause("shift", text(second, first, -by), by_side={first: text(first, second, by)})
    return None


@hypothesis(Group.VALUES, rank=220)
def permutation(pair: Pair) -> Cause | None:
    for axis in reversed(range(pair.a.ndim)):
        size = pair.a.shape[axis]
        if not 2 <= size <= MAX_PERMUTED:
            continue
        a, b = (np.moveaxis(values, axis, 0).reshape(size, -1) for values in (pair.a, pair.b))
        source = _nearest(a, b)
        if len(np.unique(source)) == size and pair.fits(a[source], b):
            return _reordered(pair, source, axis)
    return None


def _reordered(pair: Pair, source: np.ndarray, axis: int) -> Cause:
    same, (first, second) = f"the same {pair.unit(axis)}s in another order", pair.evidence.sides
    text = _describe(pair, source, axis, (first, second))
    mirrored = _describe(pair, np.argsort(source), axis, (second, first))
    by_side = {first: f"{first} has {same}: {mirrored}", second: f"{second} has {same}: {text}"}
    return Cause("permutation", f"{same}: {text}", by_side=by_side)


def _nearest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each row of `b`, the row of `a` that it is closest to; its own place if that does as well."""
    if a.shape[1] > SKETCH:
        projection = np.random.default_rng(0).standard_normal((a.shape[1], min(SKETCH, len(a))))
        a, b = a @ projection, b @ projection
    power = np.square(a).sum(axis=1)
    source = np.concatenate([(power - 2 * b[i : i + 256] @ a.T).argmin(axis=1) for i in range(0, len(b), 256)])
    stays = np.square(a - b).sum(axis=1) <= np.square(a[source] - b).sum(axis=1)
    return np.where(stays, np.arange(len(a)), source)


def _known_orders(size: int, first: str, second: str) -> Iterator[tuple[str, np.ndarray]]:
    index = np.arange(size)
    if size % 2 == 0:
        yield "the two halves are swapped", np.roll(index, size // 2)
        yield "neighbours are swapped", index ^ 1
        yield f"interleaved on {first}, half-split on {second}", index.reshape(-1, 2).T.reshape(-1)
        yield f"half-split on {first}, interleaved on {second}", index.reshape(2, -1).T.reshape(-1)
    yield "reversed", index[::-1]


def _describe(pair: Pair, source: np.ndarray, axis: int, sides: tuple[str, str]) -> str:
    """How the second side's order comes from the first's."""
    size, zero = len(source), pair.box[axis].start
    block = next(n for n in range(2, size + 1) if size % n == 0 and _repeats(source, n))
    within = f", within each block of {block}" if block < size else ""
    moved = np.flatnonzero(source[:block] != np.arange(block))
    if len(moved) == 2 < block:
        return f"{zero + moved[0]} and {zero + moved[1]} are swapped{within}"
    for margin in (0, 1):  # interleaving leaves the first and the last in place
        start, stop = max(0, moved[0] - margin), min(block, moved[-1] + 1 + margin)
        part = source[start:stop] - start
        where = within + (f", from {zero + start} to {zero + stop - 1}" if stop - start < block else "")
        for name, order in _known_orders(len(part), *sides):
            if np.array_equal(part, order):
                return name + where
        if np.array_equal(part, np.roll(np.arange(len(part)), -part[0])):
            return f"rotated by {len(part) - part[0]}{where}"
    first = moved[0]
    return f"{sides[1]}'s {zero + first} is {sides[0]}'s {zero + source[first]}{within}"


def _repeats(source: np.ndarray, block: int) -> bool:
    inner = source.reshape(-1, block) - np.arange(0, len(source), block)[:, None]
    return bool((inner == inner[0]).all())
