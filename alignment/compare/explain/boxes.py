"""Reading parts of tensors, so that memory stays bounded whatever their size."""

from __future__ import annotations

import math

import numpy as np

from alignment.compare.judge import comparable
from alignment.dump.model import Shape, Slab, Tensor

WINDOW = 1 << 20  # elements that a hypothesis sees at once
MAX_READ = 8 * WINDOW


def whole(shape: Shape) -> Slab:
    return tuple(slice(0, size) for size in shape)


def extent(box: Slab) -> Shape:
    return tuple(axis.stop - axis.start for axis in box)


def common_shape(a: Tensor, b: Tensor) -> Shape | None:
    both = comparable(a, b)
    return both[0].shape if both else None


def read_box(tensor: Tensor | None, box: Slab = ()) -> np.ndarray | None:
    """A box as float64, whole along the axes that `box` leaves out. None if it is absent or too large to hold."""
    if tensor is None or not tensor.has_values or len(box) > len(tensor.shape):
        return None
    box = box + whole(tensor.shape)[len(box) :]
    if any(axis.stop > size for axis, size in zip(box, tensor.shape, strict=True)):
        return None
    # A box that is not contiguous costs the memory of everything between its corners.
    cut = next((axis + 1 for axis, size in enumerate(extent(box)) if size > 1), len(box))
    if not all(extent(box)) or math.prod(extent(box[:cut]) + tensor.shape[cut:]) > MAX_READ:
        return None
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.asarray(tensor.read(box), np.float64)
