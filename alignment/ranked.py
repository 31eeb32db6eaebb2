"""Things that register where they are defined, anywhere in one package, and are tried from the lowest rank up."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Ranked(Generic[T]):
    def __init__(self, package: str) -> None:
        self._package = package
        self._entries: dict[int, tuple[str, T]] = {}

    def add(self, rank: int, name: str, entry: T) -> None:
        if rank in self._entries:
            raise ValueError(f"{name} cannot have rank {rank}, which {self._entries[rank][0]} has")
        self._entries[rank] = name, entry

    def __iter__(self) -> Iterator[T]:
        _import_all(self._package)
        return (self._entries[rank][1] for rank in sorted(self._entries))


@functools.cache
def _import_all(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
