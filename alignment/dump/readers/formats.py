"""The formats of single files. Each is registered beside its reader, and is recognised by the start of the file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from alignment.dump.readers.loose import Entry
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import Series
from alignment.ranked import Ranked

H = TypeVar("H")
T = TypeVar("T")
Reader = Callable[[Path, ReadOptions], T]


class Head(NamedTuple):
    raw: bytes  # the first 16
    text: str  # the first megabyte


@dataclass(frozen=True)
class Format(Generic[H, T]):
    name: str
    recognise: Callable[[H], bool]
    read: Reader[T]


class Formats(Ranked[Format[H, T]]):
    def format(self, name: str, *, rank: int, recognise: Callable[[H], bool]) -> Callable[[Reader[T]], Reader[T]]:
        def register(read: Reader[T]) -> Reader[T]:
            self.add(rank, name, Format(name, recognise, read))
            return read

        return register

    def reader_of(self, head: H) -> Reader[T] | None:
        return next((each.read for each in self if each.recognise(head)), None)

    @property
    def names(self) -> str:
        return ", ".join(each.name for each in self)


# Logged numbers. A reader returns None for a file that turns out to hold no losses.
LOSSES: Formats[Head, Series | None] = Formats(__package__)
# Named arrays, told by the file's first 16 bytes.
ARRAYS: Formats[bytes, list[Entry]] = Formats(__package__)
