"""Tensors as sets of numbers, which no layout, fusion or sharding changes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

TOLERANCE = 1e-11  # correct sides agree this far in float64
_MASKED = -5e3  # libraries hide a score with minus infinity, or with any number below this
_MOST_AXES, _MOST_ROWS = 5, 16
_GLANCE = 256  # elements, which rule out most arrangements


def telling(values: np.ndarray, *, round_too: bool = False) -> np.ndarray:
    """The distinct magnitudes that can identify a tensor, sorted: no zeros, no masks, and usually no round numbers."""
    if values.dtype.kind != "f":
        return np.empty(0)
    flat = values.reshape(-1).astype(np.float64)
    found = np.unique(np.abs(flat[np.isfinite(flat) & (flat != 0) & (flat > _MASKED)]))
    is_round = (found == np.rint(found)).all() or (len(found) == 1 and float(f"{found[0]:.4g}") == found[0])
    return found[:0] if is_round and not round_too else found


def magnitudes(values: np.ndarray) -> np.ndarray:
    """All of them, sorted, with 0 for what is masked."""
    return np.sort(np.abs(np.where(np.isfinite(values) & (values > _MASKED), values, 0), dtype=np.float64), axis=None)


def found_in(numbers: np.ndarray, pool: np.ndarray, tolerance: float = TOLERANCE) -> np.ndarray:
    """For each of `numbers`, whether `pool` has it. Both are sorted."""
    if not (len(pool) and len(numbers)):
        return np.zeros(len(numbers), bool)
    after = np.searchsorted(pool, numbers).clip(max=len(pool) - 1)
    gap = np.minimum(np.abs(pool[after] - numbers), np.abs(pool[(after - 1).clip(min=0)] - numbers))
    # A small element is a difference of larger ones, and has their absolute error.
    return gap <= tolerance * np.maximum(numbers, 0.1 * numbers[len(numbers) // 2])


def same_set(a: np.ndarray, b: np.ndarray, tolerance: float = TOLERANCE) -> bool:
    if not (len(a) and len(b)) or abs(a[-1] - b[-1]) > tolerance * a[-1]:
        return False
    return bool(found_in(a, b, tolerance).all() and found_in(b, a, tolerance).all())


def proportional(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether one set is the other times a constant."""
    if min(len(a), len(b)) < 3 or abs(a[-2] / a[-1] - b[-2] / b[-1]) > 1e-3:
        return False
    return same_set(a * (b[-1] / a[-1]), b)


def same_arrangement(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two tensors of the same numbers differ by no more than a reshape and the order of axes."""
    if a.size != b.size:
        return False
    a, b = (np.where(np.isfinite(x) & (x > _MASKED), x, 0).squeeze() for x in (a, b))
    limit = 10 * TOLERANCE * np.abs(a).max()
    for one, other in ((a, b.reshape(-1)), (b, a.reshape(-1))):
        for form in _forms(one):
            if all((np.abs(form.flat[:count] - other[:count]) <= limit).all() for count in (_GLANCE, other.size)):
                return True
    return False


def _forms(tensor: np.ndarray) -> Iterator[np.ndarray]:
    """Its axes in every order. The first may be tokens, which one side lists by row and the other by position."""
    tokens = len(tensor) if 0 < tensor.ndim < 4 else 0
    sizes = [rows for rows in range(2, _MOST_ROWS + 1) if tokens > rows and not tokens % rows]
    for first in {*sizes, *(tokens // rows for rows in sizes)}:
        yield tensor.reshape(first, tokens // first, -1).swapaxes(0, 1)
    yield from map(tensor.transpose, itertools.permutations(range(tensor.ndim)) if tensor.ndim <= _MOST_AXES else ())


def pattern(values: np.ndarray) -> tuple[np.ndarray, tuple[tuple[float, float], ...]]:
    """A mask or indices in a standard form, and how often each value occurs.

    A mask and its inverse get the same form.
    """
    found, counts = np.unique(values, return_counts=True)
    shares = np.round(counts / counts.sum(), 9).tolist()
    if len(found) <= 2:
        rarer = found[counts.argmin()] if counts[0] != counts[-1] else values.flat[0]
        return (values == rarer).astype(float), ((1.0, min(shares)),)
    return values.astype(float), tuple(zip(found.astype(float).tolist(), shares, strict=True))
