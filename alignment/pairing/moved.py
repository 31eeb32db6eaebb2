"""Tensors of a dump in another layout or dtype, worked out only when they are read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from alignment.dump.dtypes import DTYPES, all_finite, encode
from alignment.dump.keys import Key
from alignment.dump.model import Piece, Shape, Tensor
from alignment.dump.writer import Place
from alignment.pairing.sites import PLAIN, Layout

Member = tuple[Tensor, Layout]


@dataclass(eq=False)
class _Storage:
    members: Sequence[Member]
    shape: Shape
    dtype: str
    load: Callable[[_Storage], np.ndarray]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.load(self)[start:stop]


def _assembled(storage: _Storage) -> np.ndarray:
    whole, last, values = np.empty(storage.shape, DTYPES[storage.dtype].storage), None, np.empty(0)
    for tensor, layout in storage.members:
        last, values = tensor, values if tensor is last else tensor.read()
        piece = np.asarray(layout.select(values))
        offset = _place(layout, piece.shape).offset
        whole[tuple(slice(a, a + n) for a, n in zip(offset, piece.shape, strict=True))] = encode(piece, storage.dtype)
    return whole.reshape(-1)


def _place(layout: Layout, shape: Shape) -> Place:
    return layout.place(shape) or Place(shape, (0,) * len(shape))


class Mover:
    """Keeps the last few tensors that were read, since a large one is read in many slabs."""

    def __init__(self) -> None:
        self._load = functools.lru_cache(maxsize=8)(_assembled)

    def tensor(self, key: Key, members: Sequence[Member], dtype: str | None = None) -> Tensor | None:
        """The tensor that the members are pieces of. None if they do not fill one."""
        (first, layout), tensors = members[0], list({id(tensor): tensor for tensor, _ in members}.values())
        native, dtype = (
            " + ".join(dict.fromkeys(each.native or each.key.name for each in tensors)),
            dtype or first.dtype,
        )
        if len(members) == 1 and layout is PLAIN and dtype == first.dtype:
            return first if key == first.key else replace(first, key=key, native=native)
        if not all(each.has_values and each.dtype == first.dtype for each in tensors):
            return None
        shapes = [np.shape(layout.select(np.broadcast_to(False, each.shape))) for each, layout in members]
        places = [_place(layout, shape) for (_, layout), shape in zip(members, shapes, strict=True)]
        whole, corners = places[0].whole, {place.offset for place in places}
        filled = len(corners) == len(places) and sum(map(math.prod, shapes)) == math.prod(whole)
        if not filled or any(place.whole != whole for place in places):
            return None
        storage = _Storage(members, whole, dtype, self._load)
        finite = all(each.finite for each in tensors) or all_finite(self._load(storage), dtype)
        axes = layout.sequence_axes or (first.sequence_axes if whole[:-1] == first.shape[:-1] else ())
        piece = Piece(whole, (0,) * len(whole), storage, finite=finite)
        copies = [pair for each in tensors for pair in each.copies]
        lengths = first.lengths if whole[:2] == first.shape[:2] else ()
        return Tensor(key, dtype, whole, [piece], native, axes, first.owner, copies, lengths=lengths)
