"""Where in a tensor two sides differ, on a grid small enough for a report."""

from __future__ import annotations

import math

import numpy as np

from alignment.compare.explain.boxes import WINDOW, common_shape, read_box
from alignment.dump.model import Shape, Tensor, slabs
from alignment.result import HeatMap

CELLS = 64


def heat_map(a: Tensor, b: Tensor) -> HeatMap | None:
    """None for scalars and choices, and where values are absent or shapes differ. A NaN or Inf makes its cell Inf."""
    shape = common_shape(a, b)
    if shape is None or math.prod(shape) < 2 or a.key.kind == "choice":
        return None
    labels, split = _axes(a)
    height, width = math.prod(shape[:split]), math.prod(shape[split:])
    grid, scale = np.zeros((min(height, CELLS), min(width, CELLS))), 0.0
    for box in slabs(shape, WINDOW):
        x, y = read_box(a, box), read_box(b, box)
        if x is None or y is None:
            return None
        scale = max(scale, float(np.abs(x).max(where=np.isfinite(x), initial=0.0)))
        with np.errstate(invalid="ignore", over="ignore"):
            gap = np.where(x == y, 0.0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))
        _pool(grid, gap, _offset(tuple(axis.start for axis in box), shape), height, width)
    with np.errstate(over="ignore"):
        cells = [[float(f"{cell:.3g}") for cell in row] for row in grid / (scale or 1.0)]
    return HeatMap(rows=labels[0], columns=labels[1], extent=(height, width), cells=cells)


def _axes(tensor: Tensor) -> tuple[tuple[str, str], int]:
    """What the grid's rows and columns are, and the first of the tensor's axes that goes into columns."""
    last, sequence = len(tensor.shape) - 1, sorted(tensor.sequence_axes)
    if not sequence:
        return ("row", "column" if last else "element"), last
    if sequence[0] == last:
        return ("sequence", "token"), last
    return ("token", "attended token" if last in sequence else "channel"), sequence[0] + 1


def _offset(index: Shape, shape: Shape) -> int:
    return int(np.ravel_multi_index(index, shape))


def _pool(grid: np.ndarray, gap: np.ndarray, offset: int, height: int, width: int) -> None:
    """Fold in a contiguous run of elements: whole rows, or a part of one."""
    gap = gap.reshape(-1, min(width, gap.size))
    cells = []
    for axis, (start, size) in enumerate(zip(divmod(offset, width), (height, width), strict=True)):
        cell = (start + np.arange(gap.shape[axis])) * grid.shape[axis] // size
        unique, first = np.unique(cell, return_index=True)
        gap = np.maximum.reduceat(gap, first, axis=axis)
        cells.append(unique)
    index = np.ix_(*cells)
    grid[index] = np.maximum(grid[index], gap)
