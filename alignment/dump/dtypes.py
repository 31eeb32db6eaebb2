"""Element types by name. Those that numpy lacks travel as their bit patterns, so trainers need no ml_dtypes."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np


class DType(NamedTuple):
    code: str  # safetensors' name
    storage: np.dtype
    mantissa_bits: int | None = None  # None for integers and booleans


DTYPES = {
    "float64": DType("F64", np.dtype("<f8"), 52),
    "float32": DType("F32", np.dtype("<f4"), 23),
    "float16": DType("F16", np.dtype("<f2"), 10),
    "bfloat16": DType("BF16", np.dtype("<u2"), 7),
    "float8_e4m3fn": DType("F8_E4M3", np.dtype("u1"), 3),
    "float8_e5m2": DType("F8_E5M2", np.dtype("u1"), 2),
    "bool": DType("BOOL", np.dtype("?")),
    **{f"int{8 * size}": DType(f"I{8 * size}", np.dtype(f"<i{size}")) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": DType(f"U{8 * size}", np.dtype(f"<u{size}")) for size in (1, 2, 4, 8)},
}
BY_CODE = {dtype.code: name for name, dtype in DTYPES.items()}
_NONFINITE_BITS = {"bfloat16": 0x7F80, "float8_e4m3fn": 0x7F, "float8_e5m2": 0x7C}  # all set in a NaN or an Inf


def is_float(dtype: str) -> bool:
    return DTYPES[dtype].mantissa_bits is not None


def roundoff(dtype: str) -> float:
    """The largest relative error of one rounding to `dtype`; zero for exact types."""
    bits = DTYPES[dtype].mantissa_bits
    return 0.0 if bits is None else 2.0 ** -(bits + 1)


@functools.cache
def _float8_values(dtype: str) -> np.ndarray:
    import ml_dtypes

    return np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype)).astype(np.float32)


def decode(raw: np.ndarray, dtype: str) -> np.ndarray:
    """The values of stored elements. bf16 and fp8 widen to float32, which is exact."""
    if dtype == "bfloat16":
        return np.asarray(np.left_shift(raw, 16, dtype=np.uint32)).view(np.float32)
    if dtype.startswith("float8"):
        return np.asarray(_float8_values(dtype)[raw])
    return raw


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Stored elements for `values`, rounded to nearest even."""
    if dtype == "bfloat16":
        flat = np.asarray(values, np.float32).reshape(-1)
        bits = flat.view(np.uint32)
        rounded = ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype(np.uint16)
        return np.where(np.isnan(flat), np.uint16(0x7FC0), rounded).reshape(np.shape(values))
    if dtype.startswith("float8"):
        import ml_dtypes

        return np.asarray(values).astype(getattr(ml_dtypes, dtype)).view(np.uint8)
    return np.asarray(values, DTYPES[dtype].storage)


def all_finite(raw: np.ndarray, dtype: str) -> bool:
    if mask := _NONFINITE_BITS.get(dtype):
        return bool(((raw & mask) != mask).all())
    return not is_float(dtype) or bool(np.isfinite(raw).all())
