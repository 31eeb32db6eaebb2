"""Reading parts of tensors, so that memory stays bounded whatever their size."""

from __future__ import annotations

import math

import numpy as np

from alignment.dump.model import Shape, Slab, Tensor

WINDOW = 1 << 20  # elements that a hypothesis sees at once
MAX_READ = 8 * WINDOW


def whole(shape: Shape) -> Slab:
    return tuple(slice(0, size) for size in shape)


def extent(box: Slab) -> Shape:
    return tuple(axis.stop - axis.start for axis in box)


def common_shape(a: Tensor, b: Tensor) -> Shape | None:
    """The shape on which two tensors can be compared: they may be padded to different lengths."""
    if len(a.shape) != len(b.shape):
        return None
    padded = {*a.sequence_axes, *b.sequence_axes}
    if any(m != n and axis not in padded for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True))):
        return None
    return tuple(map(min, a.shape, b.shape))


def read_box(tensor: Tensor | None, box: Slab = ()) -> np.ndarray | None:
    """A box as float64, whole along the axes that `box` leaves out. None if it is absent or too large to hold."""
    if tensor is None or not tensor.has_values or len(box) > len(tensor.shape):
        return None
    box = box + whole(tensor.shape)[len(box) :]
    if any(axis.stop > size for axis, size in zip(box, tensor.shape, strict=True)):
        return None
    # Storage gives contiguous runs only, so the axes after the first long one are read whole and cut afterwards.
    cut = next((axis + 1 for axis, size in enumerate(extent(box)) if size > 1), len(box))
    slab = box[:cut] + whole(tensor.shape)[cut:]
    if not 0 < math.prod(extent(slab)) <= MAX_READ:
        return None
    return np.asarray(tensor.read(slab)[(..., *box[cut:])], np.float64)
