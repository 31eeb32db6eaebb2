"""How a framework's tensor on one rank relates to the logical tensor in the dump."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from alignment.dump.model import Shape
from alignment.dump.writer import Place
from alignment.spec.token_map import TokenMap


class Split(NamedTuple):
    """The rank holds part `part` of `parts` equal ones along a logical axis."""

    axis: int
    part: int
    parts: int


def _unchanged(array: np.ndarray) -> np.ndarray:
    return array


@dataclass(frozen=True)
class Layout:
    # Native array -> logical piece. It may only move elements (transpose, reshape, index), never compute:
    # isolation finds its inverse by applying it to positions.
    select: Callable[[np.ndarray], np.ndarray] = _unchanged
    splits: tuple[Split, ...] = ()
    summand: int = 0
    summands: int = 1  # above 1: the logical tensor is the sum of what that many ranks hold
    sequence_axes: Shape = ()
    box: Place | None = None  # where the piece lies, when that was found from its values; it replaces `splits`
    channels: tuple[int, int] | None = None  # the piece's offset in the last axis, and that axis's whole size
    tokens: TokenMap | None = None  # if the trainer's rows are not the dump's. `stretches` then gives the pieces

    def place(self, shape: Shape) -> Place | None:
        if self.box:
            return None if self.box.whole == shape and not self.box.tokens else self.box
        whole, offset = list(shape), [0] * len(shape)
        for axis, part, parts in self.splits:
            offset[axis] += part * whole[axis]
            whole[axis] *= parts
        if self.channels:
            offset[-1], whole[-1] = self.channels
        if tuple(whole) == shape and self.summands == 1:
            return None
        return Place(tuple(whole), tuple(offset), self.summand, self.summands)

    def stretches(self, native: Shape) -> Iterator[Layout]:
        """A layout for each box of the dump's tensor that a tensor of this shape has."""
        shape = np.shape(self.select(np.broadcast_to(False, native))) if self.tokens else ()
        place = self.place(shape) if self.tokens else None
        place = place or Place(shape, (0,) * len(shape))
        if not self.tokens or place.whole[:2] != self.tokens.positions.shape:
            yield self
            return
        whole = (*self.tokens.whole, *place.whole[2:])
        for held, *corner in self.tokens.stretches(place.offset[1], shape[1]):
            box = Place(whole, (*corner, *place.offset[2:]), self.summand, self.summands, self.tokens.tokens)
            yield replace(self, select=functools.partial(_within, self.select, held), box=box, tokens=None)


def _within(select: Callable[[np.ndarray], np.ndarray], box: tuple[slice, ...], array: np.ndarray) -> np.ndarray:
    return select(array)[box]


PLAIN = Layout()
BATCH_FIRST = Layout(sequence_axes=(1,))


@dataclass(frozen=True)
class Site:
    """One logical tensor within a native one. A fused weight has several."""

    name: str
    native: str = ""
    layout: Layout = PLAIN
    grad_layout: Layout | None = None  # where the gradient lies otherwise: a copy's gradient is often a partial sum
    owner: str | None = None  # set when the tap marks a stretch of this module's code and is no module itself
    consumer: str | None = None  # the code that its output feeds, when that is not the parent module

    def owner_of(self, kind: str) -> str | None:
        return self.consumer if kind == "output_grad" and self.consumer else self.owner

    def layout_of(self, kind: str) -> Layout:
        return self.grad_layout if self.grad_layout and kind.endswith("grad") else self.layout
