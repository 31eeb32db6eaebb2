"""Turning the place that pairing found for a tensor into the sites that record it there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from alignment.dump.model import Shape
from alignment.dump.writer import Place
from alignment.pairing.held import Part, Unit, as_matrix, without_ones
from alignment.pairing.sites import Layout, Site

Select = Callable[[np.ndarray], np.ndarray]
Index = slice | list[int]


def _chained(first: Select, second: Select, array: np.ndarray) -> np.ndarray:
    return second(first(array))


def then(site: Site, name: str, change: Callable[[Layout], Layout], select: Select) -> Site:
    """The site with `select` after its own, for the tensor and for its gradient."""

    def changed(layout: Layout) -> Layout:
        return replace(change(layout), select=functools.partial(_chained, layout.select, select))

    return replace(
        site, name=name, layout=changed(site.layout), grad_layout=site.grad_layout and changed(site.grad_layout)
    )


def runs(part: Part) -> Iterator[tuple[Index, int, int]]:
    """For each unbroken run of the source's lines: our lines, the first of theirs, and how many there are."""
    ours, theirs = np.array(part.ours), np.array(part.theirs)
    cuts = np.flatnonzero(np.diff(theirs) != 1) + 1
    for lines, places in zip(np.split(ours, cuts), np.split(theirs, cuts), strict=True):
        unbroken = (np.diff(lines) == 1).all()
        yield slice(int(lines[0]), int(lines[-1]) + 1) if unbroken else lines.tolist(), int(places[0]), len(lines)


def _piece(plane: int | None, part: Part, lines: Index | None, shape: Shape, array: np.ndarray) -> np.ndarray:
    array = array if plane is None else array[plane]
    if part.transposed or lines is not None:
        array = array.reshape(as_matrix(tuple(array.shape)))
        array = array.T if part.transposed else array
    if lines is not None:
        array = array[:, lines] if part.axis else array[lines]
    return array.reshape(shape)


def parameter_sites(unit: Unit, part: Part, whole: Shape) -> Iterator[Site]:
    """`whole` is the shape of the source tensor."""
    site, inner = unit.entry.site, whole[part.plane is not None :]
    if (
        part == Part(part.source)
        and unit.plane is None
        and (whole == unit.entry.place.whole or without_ones(whole) != without_ones(unit.shape))
    ):
        yield replace(site, name=part.source)  # its layout is right, or its shape is the fault
        return
    boxes: list[tuple[Index | None, Shape, Shape]] = []
    if part.ours is None:
        order, place, stacked = -1 if part.transposed else 1, unit.entry.place, unit.plane is not None
        if place.whole[stacked:][::order] == inner:
            boxes.append((None, place.offset[stacked:][::order], unit.shape[::order]))
        else:
            boxes.append((None, (0,) * len(inner), inner))
    for lines, start, count in () if part.ours is None else runs(part):
        offset, size = [0, 0], list(as_matrix(inner))
        offset[part.axis], size[part.axis] = start, count
        boxes.append((lines, tuple(offset[-len(inner) :]), tuple(size[-len(inner) :])))
    for index, corner, shape in boxes:
        if part.plane is not None:
            corner, shape = (part.plane, *corner), (1, *shape)
        select = functools.partial(_piece, unit.plane, part, index, shape)
        yield then(site, part.source, functools.partial(_boxed, whole, corner), select)


def _boxed(whole: Shape, offset: Shape, layout: Layout) -> Layout:
    return replace(layout, splits=(), channels=None, box=Place(whole, offset, layout.summand, layout.summands))


def _channels(width: int, lines: Index, array: np.ndarray) -> np.ndarray:
    return array[..., lines] if array.ndim and array.shape[-1] == width else array


def output_sites(site: Site, name: str, width: int, part: Part, whole: int) -> Iterator[Site]:
    """The channels of a linear's output that a part of its weight makes, among the `whole` of the source's."""
    for lines, start, count in runs(part):
        window = None if count == whole else (start, whole)
        yield then(site, name, functools.partial(replace, channels=window), functools.partial(_channels, width, lines))
