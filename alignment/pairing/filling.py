"""The way back from a logical tensor to a rank's own layout, for isolation and for loading."""

from __future__ import annotations

import numpy as np

from alignment.dump.model import Tensor
from alignment.pairing.sites import Layout


def fill(native: np.ndarray, layout: Layout, tensor: Tensor) -> bool:
    """Put this rank's share of `tensor` into `native`, a C-ordered array of values. False if the shapes do not fit."""
    positions = np.asarray(layout.select(np.arange(native.size).reshape(native.shape)))
    place = layout.place(positions.shape)
    if tensor.shape != (place.whole if place else positions.shape):
        return False
    values = tensor.read()
    if place:
        values = values[tuple(slice(a, a + n) for a, n in zip(place.offset, positions.shape, strict=True))]
    # Of a partial sum only the total is defined, so one rank carries all of it.
    native.reshape(-1)[positions] = values if layout.summand == 0 else 0
    return True
