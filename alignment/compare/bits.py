"""How far two tensors are from equal bits."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from alignment.dump.dtypes import is_float, roundoff
from alignment.dump.model import Tensor, slabs
from alignment.result import Bits

_BLOCK = 1 << 16


def count_bits(reference: Tensor, other: Tensor) -> Bits | None:
    """ULPs are those of the coarser dtype, at the larger of each pair of values."""
    if reference.shape != other.shape or not (reference.has_values and other.has_values):
        return None
    dtype = max(reference.dtype, other.dtype, key=roundoff)
    if not is_float(dtype):
        return None
    smallest = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    elements, ulps = 0, 0.0
    for slab in slabs(reference.shape, _BLOCK):
        a, b = (tensor.read(slab).astype(np.float64).reshape(-1) for tensor in (reference, other))
        unequal = a.view(np.uint64) != b.view(np.uint64)
        a, b = a[unequal], b[unequal]
        exponent = np.frexp(np.maximum(np.abs(a), np.abs(b)))[1]
        unit = np.maximum(np.ldexp(roundoff(dtype), exponent), smallest)
        elements += a.size
        ulps = max(ulps, float((np.abs(a - b) / unit).max(initial=0)))
    return Bits(elements=elements, of=reference.size, max_ulps=ulps)
