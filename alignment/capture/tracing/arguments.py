"""What a call was given."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from leaves(each)
    else:
        yield value


def tensors_in(value: Any, kind: type) -> list[Any]:
    return [each for each in leaves(value) if isinstance(each, kind)]


def constants_in(value: Any) -> tuple[float, ...]:
    """Integers are left out, since most are axes and sizes."""
    return tuple(float(each) for each in leaves(value) if isinstance(each, float) and math.isfinite(each))
