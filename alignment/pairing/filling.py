"""The way back from a logical tensor to a rank's own layout, for isolation and for loading."""

from __future__ import annotations

import numpy as np

from alignment.dump.model import Tensor
from alignment.dump.writer import Place
from alignment.pairing.sites import Layout


def fill(native: np.ndarray, layout: Layout, tensor: Tensor, *, clear_padding: bool = False) -> bool:
    """Put this rank's share of `tensor` into `native`, a C-ordered array of values. False if the shapes do not fit.

    Where either is of packed rows, padding that `tensor` lacks is left as it is, or with `clear_padding` set to 0.
    """
    positions = np.asarray(layout.select(np.arange(native.size).reshape(native.shape)))
    place = layout.place(positions.shape) or Place(positions.shape, (0,) * positions.ndim)
    box = tuple(slice(a, a + n) for a, n in zip(place.offset, positions.shape, strict=True))
    if not (place.tokens or tensor.lengths):
        if tensor.shape != place.whole:
            return False
        values = tensor.read()[box]
    elif len(place.whole) < 2 or (*tensor.shape[:1], *tensor.shape[2:]) != (place.whole[0], *place.whole[2:]):
        return False
    else:
        lengths = tensor.lengths or (tensor.shape[1],) * tensor.shape[0]
        tensor = tensor.cropped((tensor.shape[0], max(tensor.shape[1], place.whole[1]), *tensor.shape[2:]))
        tensor.lengths = lengths
        kept = slice(None) if clear_padding else tensor.held(box)
        positions, values = positions[kept], tensor.read(box)[kept]
    # Of a partial sum only the total is defined, so one rank carries all of it.
    native.reshape(-1)[positions] = values if layout.summand == 0 else 0
    return True
