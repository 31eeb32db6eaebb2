"""Isolation: a tap records its own result, then passes on the reference's."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from alignment.dump.dtypes import is_float
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.dump.reader import open_dump
from alignment.errors import AlignError
from alignment.pairing.sites import Layout


def open_reference(path: Path) -> Dump:
    dump = open_dump(path)
    if not all(tensor.has_values for tensor in dump.tensors.values()):
        kept = "sketches" if any(tensor.is_sketched for tensor in dump.tensors.values()) else "digests"
        raise AlignError(f"{path}: holds {kept} only, and isolation needs values")
    return dump


class Reference:
    def __init__(self, dump: Dump) -> None:
        self._tensors = dump.tensors

    def overwrite(self, native: np.ndarray, key: Key, layout: Layout) -> bool:
        """Put this rank's share of the reference's tensor into `native`, a C-ordered array of values.

        Returns False, and leaves the run to its own result, where the reference has nothing usable: no such tensor,
        another shape, or a NaN that would only spread.
        """
        tensor = self._tensors.get(key)
        if tensor is None or not tensor.has_values or (is_float(tensor.dtype) and tensor.finite is False):
            return False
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
