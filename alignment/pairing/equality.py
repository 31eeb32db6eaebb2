"""Whether a rank's tensor has the values of a source tensor, though their dtypes may differ."""

from __future__ import annotations

import math

import numpy as np

from alignment.dump.dtypes import decode, encode
from alignment.dump.model import Shape, Tensor

_WHOLE_UP_TO = 1 << 14


def is_readable(tensor: Tensor) -> bool:
    """An fp8 weight means nothing without its scales."""
    return tensor.has_values and tensor.size > 0 and not tensor.dtype.startswith("float8")


def narrower(one: str, other: str) -> str:
    return next((dtype for dtype in ("bfloat16", "float16") if dtype in (one, other)), "float32")


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """As float32, in C order, and with 0.0 in place of -0.0."""
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(decode(encode(values, dtype), dtype), np.float32) + np.float32(0)


def is_flat(values: np.ndarray) -> bool:
    return not values.size or all((each == values.flat[0]).all() for each in (values.flat[:64], values))


def sample_agrees(values: np.ndarray, dtype: str, tensor: Tensor, offset: Shape | None = None) -> bool:
    """Compare `values` with the box of `tensor` at `offset`: all of a small one, and a few rows of a large one."""
    offset, common = offset or (0,) * values.ndim, narrower(dtype, tensor.dtype)
    box = tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))
    if values.size <= _WHOLE_UP_TO or values.ndim < 2:
        return np.array_equal(rounded(values, common), rounded(tensor.read(box), common), equal_nan=True)
    count = math.prod(values.shape[:-1])
    for row in sorted({0, min(1, count - 1), count - 1, *(count * n // 11 for n in (1, 3, 4, 6, 7, 9, 10))}):
        at = tuple(map(int, np.unravel_index(row, values.shape[:-1])))
        lead = (slice(start + i, start + i + 1) for start, i in zip(offset, at, strict=False))
        theirs = tensor.read((*lead, box[-1])).reshape(-1)
        if not np.array_equal(rounded(values[at], common), rounded(theirs, common), equal_nan=True):
            return False
    return True
