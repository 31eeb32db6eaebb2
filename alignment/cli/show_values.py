"""What `align show` says of a tensor, as plain data."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from alignment.dump.model import Shape, Slab, Tensor
from alignment.dump.sketch.merge import merged_sketch
from alignment.dump.statistics import statistics_of
from alignment.errors import AlignError

MAX_VALUES = 1_000_000
_WHOLE_UP_TO = 128
_CORNER = (4, 6)  # of the last two axes


def summary(tensor: Tensor) -> dict[str, Any]:
    entry = {**tensor.key._asdict(), "phase": tensor.key.phase, "native": tensor.native, "dtype": tensor.dtype}
    entry |= {"shape": list(tensor.shape), "digest": tensor.digest, "has_values": tensor.has_values}
    if tensor.is_sketched and (sketch := merged_sketch(tensor)):
        entry["sketch"] = {"norm": sketch.whole.norm, "outliers": sketch.outliers}
    if tensor.resolution:
        entry["resolution"] = tensor.resolution
    if tensor.has_values and not tensor.shape:
        entry["value"] = tensor.read()[()]
    return entry


def details(tensor: Tensor, at: str | None) -> dict[str, Any]:
    entry = summary(tensor) | {"ranks": sorted({piece.rank for piece in tensor.pieces})}
    if tensor.has_values:
        box = _box(at, tensor.shape) if at else _corner(tensor.shape)
        entry["statistics"] = statistics_of(tensor)
        entry["at"] = ", ".join(f"{axis.start}:{axis.stop}" for axis in box)
        entry["values"] = tensor.read(box)
    return entry


def _corner(shape: Shape) -> Slab:
    limits = shape if math.prod(shape) <= _WHOLE_UP_TO else ((1,) * len(shape) + _CORNER)[-len(shape) :]
    return tuple(slice(0, min(size, limit)) for size, limit in zip(shape, limits, strict=True))


def _box(text: str, shape: Shape) -> Slab:
    parts = text.replace(" ", "").strip("[]").split(",")
    if len(parts) > len(shape) or not all(re.fullmatch(r"-?[0-9]+|(-?[0-9]+)?:(-?[0-9]+)?", part) for part in parts):
        raise AlignError(
            f"--at {text}: expected at most {len(shape)} numbers or ranges like 0,2:5, for the shape {list(shape)}"
        )
    box = []
    for part, size in zip(parts + [":"] * (len(shape) - len(parts)), shape, strict=True):
        bounds = [int(bound) if bound else None for bound in part.split(":")]
        span = range(size)[slice(*bounds) if ":" in part else slice(int(part), int(part) + 1 or None)]
        if not span:
            raise AlignError(f"--at {text}: {part} selects nothing of an axis of {size}")
        box.append(slice(span.start, span.stop))
    if math.prod(axis.stop - axis.start for axis in box) > MAX_VALUES:
        raise AlignError(f"--at {text}: selects more than the limit of {MAX_VALUES:,} values")
    return tuple(box)


def plain(value: Any) -> Any:
    """For JSON, which has neither arrays nor NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
