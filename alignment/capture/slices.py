"""A rank's slice of a parameter under a sharded optimizer. Each rank records its own, and the reader assembles them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from alignment.dump.model import Shape, Slab
from alignment.dump.writer import Place
from alignment.pairing.sites import Layout, Site


@dataclass(frozen=True)
class Slice:
    """The elements from `start` to `stop` of a flattened parameter, or of its gradient or optimizer state."""

    values: Any | None  # the trainer's own tensor, of any shape, which may end in padding. None: the rank has no part
    shape: Shape  # of the parameter
    start: int = 0
    stop: int = 0

    def sites(self, kind: str, sites: Sequence[Site], *, placed: bool) -> Iterator[Site]:
        """The parameter's sites, as sites of `values`: a few boxes of each.

        Unless they are `placed` in the whole tensors, what the slice has of a site is one flat tensor.
        """
        size = math.prod(self.shape)
        if self.values is None or self.stop <= self.start or not sites:
            return
        if self.stop - self.start == size == math.prod(self.values.shape):
            for site in sites:
                layout = site.layout_of(kind)
                select = functools.partial(_reshaped, self.shape, layout)
                yield replace(site, layout=replace(layout, select=select), grad_layout=None)
            return
        numbers = np.arange(-self.start, size - self.start, dtype=np.int32 if size < 1 << 31 else np.int64)
        for site in sites:
            layout = site.layout_of(kind)
            positions = np.asarray(layout.select(numbers.reshape(self.shape)))
            held = (positions >= 0) & (positions < self.stop - self.start)
            if placed:
                layouts = [_in_box(layout, positions, box) for box in boxes(held)]
            else:
                own = positions if held.all() else positions[held]
                layouts = [Layout(functools.partial(_at, own))] if own.size else []
            yield from (replace(site, layout=each, grad_layout=None) for each in layouts)


def local(held: Any) -> Any | None:
    """The tensor that this rank has, from a slice or from a whole tensor."""
    return held.values if isinstance(held, Slice) else held


def like(held: Any, values: Any) -> Any:
    """`values`, which has the same elements of a parameter as `held`."""
    return replace(held, values=values) if isinstance(held, Slice) else values


def boxes(mask: np.ndarray) -> Iterator[Slab]:
    """Boxes that cover exactly the true elements. A flat range of a matrix is at most three."""
    if mask.all():
        yield tuple(slice(0, size) for size in mask.shape)
    elif mask.any():
        rows = mask.reshape(len(mask), -1)
        cuts = (np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1).tolist()
        for first, end in zip([0, *cuts], [*cuts, len(mask)], strict=True):
            yield from ((slice(first, end), *inner) for inner in boxes(np.asarray(mask[first])))


def _in_box(layout: Layout, positions: np.ndarray, box: Slab) -> Layout:
    place = layout.place(positions.shape) or Place(positions.shape, (0,) * positions.ndim)
    offset = tuple(first + axis.start for first, axis in zip(place.offset, box, strict=True))
    select = functools.partial(_at, np.asarray(positions[box]))
    return Layout(select, summand=place.summand, summands=place.summands, box=replace(place, offset=offset))


def _reshaped(shape: Shape, layout: Layout, values: Any) -> Any:
    return layout.select(values.reshape(shape))


def _at(positions: np.ndarray, values: Any) -> Any:
    return values.reshape([-1])[positions]
