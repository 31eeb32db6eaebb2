"""Numbers by step, held as columns and seen as tensors. A tensor object for each would take a hundred times more."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from alignment.dump.dtypes import decode
from alignment.dump.keys import Key
from alignment.dump.model import Piece, Tensor


class Scalars(NamedTuple):
    kind: str
    name: str
    native: str
    dtype: str
    steps: np.ndarray  # ascending
    raw: np.ndarray  # stored elements
    resolution: np.ndarray
    logged: np.ndarray  # False where there is no value, and only the other side has one

    @property
    def values(self) -> np.ndarray:
        return decode(self.raw, self.dtype).astype(np.float64)

    def take(self, chosen: np.ndarray) -> Scalars:
        return Scalars(*self[:4], *(each[chosen] for each in self[4:]))

    def keys(self) -> Iterator[Key]:
        return (Key(step, None, self.kind, self.name) for step in self.steps.tolist())

    def tensor(self, key: Key, place: int) -> Tensor:
        if not self.logged[place]:
            return Tensor(key, self.dtype, (), [Piece((), (), None)], "(not logged)")
        resolution = float(self.resolution[place])
        tensor = Tensor.of(key, self.raw[place, ...], self.dtype, native=self.native, resolution=resolution)
        tensor.pieces[0].finite = bool(np.isfinite(tensor.read()))
        return tensor


class ScalarTensors(Mapping[Key, Tensor]):
    """By step, and within a step in the order of `columns`."""

    def __init__(self, columns: list[Scalars]) -> None:
        self.columns = {column.name: column for column in columns}

    def __len__(self) -> int:
        return sum(len(column.steps) for column in self.columns.values())

    def __iter__(self) -> Iterator[Key]:
        return heapq.merge(*(column.keys() for column in self.columns.values()), key=lambda key: key.step)

    def __getitem__(self, key: Key) -> Tensor:
        column = self.columns[key.name]
        place = int(column.steps.searchsorted(key.step))
        if (key.micro, key.kind) != (None, column.kind) or key.step not in column.steps[place : place + 1]:
            raise KeyError(key)
        return column.tensor(key, place)
