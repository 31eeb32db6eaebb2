"""A rank's parameters during pairing, and where each one is thought to lie in the source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from alignment.dump.model import Shape
from alignment.dump.writer import Place
from alignment.pairing.sites import Site
from alignment.pairing.words import numbers


@dataclass(frozen=True)
class Held:
    """One parameter or buffer as a rank holds it."""

    native: str
    dtype: str
    shape: Shape
    read: Callable[[], np.ndarray]  # decoded values, in the native layout
    sites: Sequence[Site]  # what its names say
    fixed: bool = False  # its sites are never overridden
    oriented: bool = False  # the framework says how the matrix is stored, so a square one found transposed is a fault


class Placed(NamedTuple):
    sites: list[Site]
    how: str  # "by name", "by value, transposed", "by order", "unpaired", ...


class Part(NamedTuple):
    """Where a unit, or some of its rows or columns, lies in a source tensor. A vector counts as one row."""

    source: str
    plane: int | None = None  # along the first axis of a source that is a stack
    transposed: bool = False
    axis: int = 0  # of the source's matrix: 0 if the lines are its rows, 1 if they are its columns
    ours: tuple[int, ...] | None = None  # the unit's lines; None for the whole unit
    theirs: tuple[int, ...] | None = None  # the source's line for each of them, in rising order

    @property
    def numbers(self) -> tuple[int, ...]:
        return numbers(self.source) + (() if self.plane is None else (self.plane,))

    @property
    def our_axis(self) -> int:
        return self.axis ^ self.transposed

    def overlaps(self, other: Part) -> bool:
        if self.source != other.source or (self.plane != other.plane and None not in (self.plane, other.plane)):
            return False
        if self.theirs is None or other.theirs is None or self.axis != other.axis:
            return True
        return not set(self.theirs).isdisjoint(other.theirs)


Parts = tuple[Part, ...]


@dataclass(eq=False)
class Entry:
    """One site of a held tensor."""

    held: Held
    site: Site
    shape: Shape
    read: Callable[[], np.ndarray]  # the site's piece
    flat: bool = False  # all its values are equal, so they say nothing of its place
    fits: bool = False  # the source has its name, with its shape
    stands: bool = False  # and with its values, or nothing may move it
    units: list[Unit] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.site.name

    @property
    def place(self) -> Place:
        return self.site.layout.place(self.shape) or Place(self.shape, (0,) * len(self.shape))

    @property
    def parts(self) -> list[Part]:
        return [part for unit in self.units for part in unit.parts]

    def join(self) -> None:
        self.units = [Unit(self)]

    def unstack(self) -> None:
        self.units = [Unit(self, plane) for plane in range(self.shape[0])]


@dataclass(eq=False)
class Unit:
    """What is paired as a whole: an entry, or one matrix of an entry that is a stack of matrices."""

    entry: Entry
    plane: int | None = None
    parts: Parts = ()
    how: str = ""

    @property
    def shape(self) -> Shape:
        return self.entry.shape[self.plane is not None :]

    @property
    def numbers(self) -> tuple[int, ...]:
        return numbers(self.entry.name) + (() if self.plane is None else (self.entry.place.offset[0] + self.plane,))

    @property
    def named(self) -> Parts:
        """Where its name puts it."""
        return (Part(self.entry.name, None if self.plane is None else self.numbers[-1]),)

    def read(self) -> np.ndarray:
        return self.entry.read() if self.plane is None else self.entry.read()[self.plane]

    def put(self, parts: Parts, how: str) -> None:
        self.parts, self.how = parts, how


class Claims:
    """The parts of the source that units have taken."""

    def __init__(self, units: Iterable[Unit] = ()) -> None:
        self._taken: dict[str, list[tuple[Part, Unit]]] = {}
        for unit in units:
            self.add(unit)

    def __contains__(self, source: object) -> bool:
        return source in self._taken

    def add(self, unit: Unit) -> None:
        for part in unit.parts:
            self._taken.setdefault(part.source, []).append((part, unit))

    def holders(self, parts: Parts) -> list[Unit]:
        return [unit for part in parts for taken, unit in self._taken.get(part.source, ()) if part.overlaps(taken)]

    def rivals(self, unit: Unit, parts: Parts) -> list[Unit]:
        """Sites of one name are shards or copies of one tensor, so they may share the place that the name gives."""
        holders = self.holders(parts)
        whole = all(part.ours is None for part in parts)
        return [
            other for other in holders if not whole or other.entry is unit.entry or other.entry.name != unit.entry.name
        ]


def units_of(entries: Iterable[Entry]) -> list[Unit]:
    return [unit for entry in entries for unit in entry.units]


def as_matrix(shape: Shape) -> Shape:
    return (1, *shape) if len(shape) == 1 else shape


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
