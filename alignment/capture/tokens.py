"""Where an activation has its tokens. In a dump they come first, as `[batch, sequence, ...]`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from alignment.capture.stack import Stack
from alignment.pairing.sites import Layout, Split

Shape = tuple[int, ...]


def _swapped(first: int, second: int, array: np.ndarray) -> np.ndarray:
    return array.swapaxes(first, second)


def _unflattened(rows: int, sequence_first: bool, array: np.ndarray) -> np.ndarray:
    length, rest = array.shape[0] // rows, tuple(array.shape[1:])
    return array.reshape(length, rows, *rest).swapaxes(0, 1) if sequence_first else array.reshape(rows, length, *rest)


class Tokens:
    def __init__(self, stack: Stack, sequence_first: bool | None) -> None:
        self._stack, self._sequence_first = stack, stack.sequence_first if sequence_first is None else sequence_first
        self.rows: Shape = ()  # of the microbatch at hand

    def as_stated(self, tensor: Any) -> Layout:
        """By the name map alone, for a model whose axes are left for pairing to find."""
        axes = (1,) if tensor.ndim > 2 and self.rows else ()
        swap = tensor.ndim > 2 and self._sequence_first
        return Layout(functools.partial(_swapped, 0, 1), sequence_axes=axes) if swap else Layout(sequence_axes=axes)

    def layout(self, tensor: Any, *, flat: bool = False) -> Layout:
        """By the tensor's shape. Under sequence parallel it may hold only this rank's stretch of each row.

        `flat` says that a first axis with all tokens is their only one, even if the second has the size of the rows.
        """
        shape, stack = tuple(tensor.shape), self._stack
        if len(self.rows) != 2:
            return self.as_stated(tensor)
        rows, length = self.rows
        stretches = {length: 1}
        if stack.sequence_parallel:
            stretches[length // stack.tensor_size] = stack.tensor_size
        for size, parts in stretches.items():
            for layout in self._fitting(tensor, shape, rows, size, flat):
                return Layout(layout.select, (Split(1, stack.tensor_rank, parts),) * (parts > 1), sequence_axes=(1,))
        return self.as_stated(tensor)

    def _fitting(self, tensor: Any, shape: Shape, rows: int, size: int, flat: bool) -> Iterator[Layout]:
        if flat and shape[:1] == (rows * size,):
            yield Layout(functools.partial(_unflattened, rows, self._sequence_first))
        if self._sequence_first and shape[:2] == (size, rows) and len(shape) > 2:
            yield Layout(functools.partial(_swapped, 0, 1))
        if len(shape) == 4 and (shape[0], shape[2]) == (rows, size):
            # With as many heads as tokens only memory tells: a projection leaves the heads of a token side by side.
            strides = self._stack.adapter.strides(tensor)
            if shape[1] != size or strides[2] > strides[1]:
                yield Layout(functools.partial(_swapped, 1, 2))
        if len(shape) > 2 and shape[:2] in ((rows, size), (size, rows)):
            yield Layout() if shape[:2] == (rows, size) else Layout(functools.partial(_swapped, 0, 1))
        if shape[:1] == (rows * size,) and len(shape) > 1:
            yield Layout(functools.partial(_unflattened, rows, self._sequence_first))
