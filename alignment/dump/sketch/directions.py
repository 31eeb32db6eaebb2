"""The seeded directions onto which tensors are projected. Everything here is part of the file format.

A tensor is taken as a matrix whose columns are its last axis. Each row of the whole has a unit vector of 16 numbers,
and each column one of 32. An element adds its value times the outer product of the two to the sketch. So shards and
summands simply add up, and the squared norm of a sketch has the tensor's squared norm as its mean.

The sketch is thus the 16 x 32 matrix `A' X B`. Rows are numbered in C order over all axes of the whole but the last.
The vector of row or column `i`, with `n` numbers, comes from SplitMix64 with seed 0: its outputs number `64 i + n` and
following, counted from 1, are read as little-endian signed 16-bit integers. Each gets 0.5 added, and the vector is
scaled to length 1 and rounded to multiples of 2^-16. The seed is fixed, so a rerun draws the same directions.
"""

from __future__ import annotations

import functools

import numpy as np

from alignment.dump.model import Shape

ROW_LANES, COLUMN_LANES = 16, 32
BLOCK = 4096  # rows or columns at a time
_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _unit_vectors(positions: np.ndarray, lanes: int) -> np.ndarray:
    """SplitMix64 of each position, 16 bits a lane. Multiples of 2^-16 are the same in float32 and in float64."""
    counters = positions.astype(np.uint64)[:, None] * np.uint64(64) + np.arange(lanes, lanes + lanes // 4, dtype="u8")
    words = counters * _GOLDEN
    words = (words ^ (words >> np.uint64(30))) * _FIRST
    words = (words ^ (words >> np.uint64(27))) * _SECOND
    words ^= words >> np.uint64(31)
    vectors = words.astype("<u8").view("<i2") + 0.5  # their squares add up exactly, in any order
    return np.rint(vectors / np.sqrt((vectors * vectors).sum(1, keepdims=True)) * 2.0**16) / 2.0**16


@functools.lru_cache(maxsize=128)
def of_rows(whole: Shape, offset: Shape, shape: Shape, start: int, dtype: str) -> np.ndarray:
    """For a block of a piece's rows, one vector a column. The shapes and the offset lack the last axis."""
    own = np.arange(start, min(start + BLOCK, int(np.prod(shape))))
    if shape != whole:
        own = np.ravel_multi_index([i + at for i, at in zip(np.unravel_index(own, shape), offset, strict=True)], whole)
    return np.ascontiguousarray(_unit_vectors(own, ROW_LANES).T, dtype)


@functools.lru_cache(maxsize=128)
def of_columns(start: int, stop: int) -> np.ndarray:
    """For these columns of the whole, one vector a row."""
    return _unit_vectors(np.arange(start, stop), COLUMN_LANES)
