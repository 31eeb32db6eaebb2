"""Tensors whose values are computed from other tensors', a slab at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from alignment.dump.model import Slab, Tensor


@dataclass(slots=True)
class _View(Tensor):
    values: Callable[[Slab], np.ndarray] | None = None

    def read(self, slab: Slab | None = None) -> np.ndarray:
        assert self.values
        return self.values(slab or tuple(slice(0, size) for size in self.shape))


def view_of(tensor: Tensor, values: Callable[[Slab], np.ndarray]) -> Tensor:
    """A tensor of the same key and form, to which the digests no longer apply."""
    pieces = tensor.cropped(tensor.shape).pieces
    about = (tensor.key, tensor.dtype, tensor.shape, pieces, tensor.native, tensor.sequence_axes, tensor.owner)
    return _View(*about, values=values)
