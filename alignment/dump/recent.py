"""Keeping the small tensors that were last put together from many pieces."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

_BYTES = 64 << 20


class Recent:
    """Explaining a difference reads the same tensors again and again, and each piece costs a call to the system."""

    def __init__(self) -> None:
        self._kept: OrderedDict[object, tuple[Sequence[object], np.ndarray]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, pieces: Sequence[object], shape: tuple[int, ...], assemble: Callable[[], np.ndarray]) -> np.ndarray:
        """The array is shared, so callers copy what they take. Holding the pieces keeps their ids from being reused."""
        key = shape, tuple(map(id, pieces))
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key][1]
            values = assemble()
            self._kept[key] = tuple(pieces), values
            self._bytes += values.nbytes + 64 * len(pieces)
            while self._bytes > _BYTES:
                held, dropped = self._kept.popitem(last=False)[1]
                self._bytes -= dropped.nbytes + 64 * len(held)
            return values
