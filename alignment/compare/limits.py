"""The largest error that counts as rounding, where no noise was measured. It bounds both rel_l2 and rel_max."""

from __future__ import annotations

from collections.abc import Callable

from alignment.dump.dtypes import is_float, roundoff
from alignment.dump.model import Dump, Tensor

Limit = Callable[[Tensor, Tensor], float]

LIFTED_LIMIT = 1e-10

LIMITS = {
    # Correct implementations agree to about 1e-13, and one stray float32 rounding is 1e-8 or more.
    "float64": LIFTED_LIMIT,
    # Another order of summation leaves 1e-6 to 1e-5 after a few layers; one stray float16 rounding is 2e-4.
    "float32": 5e-5,
    # Four steps of the format, at the largest element.
    "float16": 4e-3,
    # Two and a half steps of the format, and half of a 4% scale error.
    "bfloat16": 2e-2,
    # One step is 6% or more, so no bound could pass it and still fail a 4% scale error. These get bfloat16's.
    "float8_e4m3fn": 2e-2,
    "float8_e5m2": 2e-2,
}


def default_limit(a: Tensor, b: Tensor) -> float:
    """The limit of the coarser dtype; zero for integers and booleans."""
    return max(LIMITS[a.dtype], LIMITS[b.dtype]) if is_float(a.dtype) and is_float(b.dtype) else 0.0


def precision_of(dump: Dump) -> str:
    """`lifted` or a dtype; empty where the input does not say."""
    return str(dump.info.get("precision") or "")


def shared_precision(a: Dump, b: Dump) -> str:
    return precision_of(a) if precision_of(a) == precision_of(b) else ""


def limit_between(a: Dump, b: Dump) -> Limit:
    """In a lifted run a narrower tensor is itself a difference, and must not get a wider limit."""
    return (lambda *_: LIFTED_LIMIT) if shared_precision(a, b) == "lifted" else default_limit


def cancellation(dtype: str) -> float:
    """The rounding error of a sum whose terms cancel, relative to a similar sum whose terms do not."""
    return max(LIMITS[dtype] / 25, min(2 * roundoff(dtype), LIMITS[dtype]))
