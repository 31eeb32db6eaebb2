"""How far apart two tensors are: numbers only, in one pass over cache-sized slabs.

Both errors are accurate to about six digits for every dtype, from denormals to the largest float64. Each pair is read
once, on all cores, with numpy alone; more than half of the time goes to reading. Shards are merged slab by slab, so
memory does not depend on the size of a tensor. It grows by about 3 KiB for each pair of tensors.
"""

from __future__ import annotations

import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from alignment.dump.dtypes import is_float
from alignment.dump.model import Shape, Slab, Tensor, slabs

SLAB_ELEMENTS = 1 << 17
SLABS_PER_TASK = 32
MAX_THREADS = 16  # memory bandwidth and the interpreter lock give out before this
_SAMPLE = 256
_DOT_ELEMENTS = 4096  # short enough that float32 sums stay accurate and that BLAS starts no threads of its own
# Squares of magnitudes in these ranges neither overflow nor underflow when they are summed.
_SAFE_RANGE = {np.dtype(np.float32): (1e-15, 1e15), np.dtype(np.float64): (1e-140, 1e140)}


class Distance(NamedTuple):
    """With a NaN or Inf on either side, every distance is NaN and `worst_index` is the first such element."""

    rel_l2: float = 0.0  # |a - b| / |reference|; inf where only the reference is all zero
    rel_max: float = 0.0  # max|a - b| / max|reference|
    worst_index: Shape | None = None  # None when the values are equal
    identical: bool = False  # the same dtype and the same bits
    nonfinite: tuple[int, int] = (0, 0)  # elements of the reference, and of the other
    abs_max: float = 0.0  # max|a - b|; zero exactly when the values are equal
    # Where the values differ: max|reference|, and the median magnitude in a sample of its non-zero values.
    peak: float = 0.0
    typical: float = 0.0


class _Size(NamedTuple):
    """Decimal has the exponent range that squares of float64 need."""

    peak: Decimal = Decimal(0)
    squares: Decimal = Decimal(0)

    def joined(self, other: _Size) -> _Size:
        return _Size(max(self.peak, other.peak), self.squares + other.squares)


class _Tally(NamedTuple):
    """What is known of a run of consecutive elements."""

    length: int = 0
    reference: _Size = _Size()
    gap: _Size = _Size()
    worst: int = 0  # counted from the start of the run
    same_bits: bool = True
    nonfinite: tuple[int, int] = (0, 0)
    typical: float = math.inf  # the least of those that were sampled

    def then(self, later: _Tally) -> _Tally:
        worse = not any(self.nonfinite) and (any(later.nonfinite) or later.gap.peak > self.gap.peak)
        return _Tally(
            self.length + later.length,
            self.reference.joined(later.reference),
            self.gap.joined(later.gap),
            self.length + later.worst if worse else self.worst,
            self.same_bits and later.same_bits,
            (self.nonfinite[0] + later.nonfinite[0], self.nonfinite[1] + later.nonfinite[1]),
            min(self.typical, later.typical),
        )


def measure(reference: Tensor, other: Tensor) -> Distance:
    """The distance between tensors of equal shape and any two dtypes."""
    return measure_all([(reference, other)])[0]


def measure_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Distance]:
    """`measure` for each pair, on all cores. A pair for which `known_identical` is true is not read."""
    distances = [Distance(identical=True)] * len(pairs)
    large, alike = [], defaultdict(list)
    for number, (a, b) in enumerate(pairs):
        if a.shape != b.shape:
            raise ValueError(f"{a.key}: shapes {a.shape} and {b.shape} have no distance")
        if known_identical(a, b):
            continue
        if a.size > SLAB_ELEMENTS // 2:
            large.append(number)
        else:
            alike[a.dtype, b.dtype, a.size].append(number)
    for (*_, size), numbers in alike.items():  # threads would only queue for the interpreter lock
        count = SLAB_ELEMENTS // max(size, 1)
        for batch in (numbers[start : start + count] for start in range(0, len(numbers), count)):
            for number, distance in zip(batch, _measure_stacked([pairs[n] for n in batch]), strict=True):
                distances[number] = distance
    for number, distance in zip(large, _measure_large([pairs[n] for n in large]), strict=True):
        distances[number] = distance
    return distances


def known_identical(a: Tensor, b: Tensor) -> bool:
    """Whether the digests show equal bits, piece by piece, and the writers saw no NaN or Inf."""
    digests = a.digests
    return digests is not None and digests == b.digests and a.dtype == b.dtype and bool(a.finite and b.finite)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _measure_large(pairs: list[tuple[Tensor, Tensor]]) -> list[Distance]:
    """Tallies are joined in order, so the result does not depend on the number of threads."""

    def tally_task(task: tuple[int, Slab]) -> _Tally:
        (a, b), box = pairs[task[0]], task[1]
        tallies = (_tally(a.read(slab), b.read(slab), sample=not n) for n, slab in enumerate(_slabs_within(box)))
        return functools.reduce(_Tally.then, tallies)

    tasks = [(n, box) for n, (a, _) in enumerate(pairs) for box in slabs(a.shape, SLAB_ELEMENTS * SLABS_PER_TASK)]
    tallies = [_Tally()] * len(pairs)
    with ThreadPoolExecutor(min(_cores(), MAX_THREADS)) as pool:
        for (number, _), tally in zip(tasks, pool.map(tally_task, tasks), strict=True):
            tallies[number] = tallies[number].then(tally)
    return [_distance(a, b, tally) for (a, b), tally in zip(pairs, tallies, strict=True)]


def _measure_stacked(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[Distance]:
    """Small tensors of one size and dtype, as the rows of one array: a call of numpy costs more than their elements.

    That covers floats of ordinary size that differ. The rest go the general way.
    """
    values = [(a.read().reshape(-1), b.read().reshape(-1)) for a, b in pairs]
    first, second = pairs[0]
    if len(pairs) == 1 or not (first.size and is_float(first.dtype) and is_float(second.dtype)):
        yield from (_distance(*pair, _tally(*both)) for pair, both in zip(pairs, values, strict=True))
        return
    low, high = _SAFE_RANGE[np.dtype(np.float64)]
    with np.errstate(all="ignore"):
        ours, theirs = (np.array(side, np.float64) for side in zip(*values, strict=True))
        gaps = np.abs(theirs - ours)
        rel_l2 = np.sqrt(np.einsum("ij,ij->i", gaps, gaps)) / np.sqrt(np.einsum("ij,ij->i", ours, ours))
        measures = (rel_l2, gaps.max(1), np.abs(ours).max(1), gaps.argmax(1), _typical(ours))
        columns = (each.tolist() for each in measures)
    for (a, b), both, l2, gap, peak, worst, typical in zip(pairs, values, *columns, strict=True):
        if low <= gap <= high and low <= peak <= high:
            yield Distance(l2, gap / peak, _index(worst, a.shape), abs_max=gap, peak=peak, typical=typical)
        else:
            yield _distance(a, b, _tally(*both))


def _typical(rows: np.ndarray) -> np.ndarray:
    """The median non-zero magnitude in a sample of each row; zero where the sample has none."""
    stride = rows.shape[1] // _SAMPLE | 1  # odd, so that it does not keep to a few columns of a matrix
    sizes = np.sort(np.abs(rows[:, ::stride]), axis=1)
    middle = sizes.shape[1] - 1 - np.count_nonzero(sizes, axis=1) // 2
    return sizes[np.arange(len(sizes)), middle]


def _index(position: int, shape: Shape) -> Shape:
    index: Shape = ()
    for size in reversed(shape):
        position, index = position // size, (position % size, *index)
    return index


def _distance(a: Tensor, b: Tensor, tally: _Tally) -> Distance:
    identical = tally.same_bits and a.dtype == b.dtype
    if not tally.gap.peak and not any(tally.nonfinite):
        return Distance(identical=identical)
    worst = _index(tally.worst, a.shape)
    if any(tally.nonfinite):
        return Distance(math.nan, math.nan, worst, identical, tally.nonfinite, math.nan)
    rel_l2 = rel_max = math.inf
    if tally.reference.peak:
        rel_l2 = float((tally.gap.squares / tally.reference.squares).sqrt())
        rel_max = float(tally.gap.peak / tally.reference.peak)
    gap, peak = float(tally.gap.peak), float(tally.reference.peak)
    return Distance(rel_l2, rel_max, worst, abs_max=gap, peak=peak, typical=min(tally.typical, peak))


def _slabs_within(box: Slab) -> Iterator[Slab]:
    for slab in slabs(tuple(axis.stop - axis.start for axis in box), SLAB_ELEMENTS):
        yield tuple(slice(o.start + i.start, o.start + i.stop) for o, i in zip(box, slab, strict=True))


def _tally(a: np.ndarray, b: np.ndarray, *, sample: bool = True) -> _Tally:
    a, b = a.reshape(-1), b.reshape(-1)
    if not a.size:
        return _Tally()
    with np.errstate(all="ignore"):
        if a.dtype.kind == b.dtype.kind == "f":
            # The difference of close floats is exact, and that of distant ones is off by one rounding at most.
            dtype = np.float64 if 8 in (a.itemsize, b.itemsize) else np.float32
            a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
            gap = b - a
        else:
            (a, a_low), (b, b_low) = _split(a), _split(b)
            gap, a, b = (b - a) + (b_low - a_low), a + a_low, b + b_low
        worst = int(np.abs(gap, out=gap).argmax())
        peak = float(gap[worst])
        if not math.isfinite(peak):
            return _tally_extremes(a, b)
        reference = _size(a, float(max(a.max(), -a.min())))
        typical = float(_typical(a[None])[0]) if sample and a.size > 1 else math.inf
        return _Tally(a.size, reference, _size(gap, peak), worst, not peak and _same_bits(a, b), typical=typical)


def _tally_extremes(a: np.ndarray, b: np.ndarray) -> _Tally:
    """For a NaN or an Inf, or else a difference that overflows."""
    bad_a, bad_b = ~np.isfinite(a), ~np.isfinite(b)
    counts = int(np.count_nonzero(bad_a)), int(np.count_nonzero(bad_b))
    if any(counts):
        return _Tally(a.size, worst=int((bad_a | bad_b).argmax()), same_bits=_same_bits(a, b), nonfinite=counts)
    half = _tally(a / 2, b / 2)
    reference, gap = (_Size(size.peak * 2, size.squares * 4) for size in (half.reference, half.gap))
    return half._replace(reference=reference, gap=gap)


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    """Two float64 terms whose exact sum is `values`: one alone cannot hold a 64-bit integer."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        low = np.fmod(values, 1 << 32)  # of the same sign, so that the terms never cancel
        return (values - low).astype(np.float64), low.astype(np.float64)
    return values.astype(np.float64), -0.0  # adding -0.0 keeps the sign of a zero


def _size(values: np.ndarray, peak: float) -> _Size:
    low, high = _SAFE_RANGE[values.dtype]
    exact = Decimal(peak)
    if low <= peak <= high:
        return _Size(exact, Decimal(_sum_of_squares(values)))
    return _Size(exact, Decimal(_sum_of_squares(values / peak)) * exact * exact) if peak else _Size()


def _sum_of_squares(values: np.ndarray) -> float:
    whole = values.size - values.size % _DOT_ELEMENTS
    rows, rest = values[:whole].reshape(-1, _DOT_ELEMENTS), values[whole:]
    return (sum(np.vecdot(rows, rows).tolist()) if whole else 0.0) + (float(rest @ rest) if rest.size else 0.0)


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())
