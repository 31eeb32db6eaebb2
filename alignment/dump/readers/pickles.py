"""Loading a pickle without running anything that it names.

Nothing is imported or called, not even numpy. Each class or function becomes a record of what would have been built.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from alignment.errors import AlignError

_LEAVE_ON_DISK = 1 << 16  # pickle writes bytes of this size or more outside its frames


class Span(NamedTuple):
    """Bytes that were left in the file."""

    path: Path
    offset: int
    size: int


class Built:
    """What calling `origin` would have returned. Each name in a pickle gets a subclass."""

    origin = ""
    args: tuple[Any, ...]
    state: Any
    entries: list[Any]

    def __new__(cls, *args: Any, **keywords: Any) -> Built:
        self = super().__new__(cls)
        self.args, self.state, self.entries = (*args, *keywords.items()), None, []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, value: Any) -> None:
        self.entries.append(value)


class _Dict(dict[Any, Any]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*(each for each in args if isinstance(each, dict | list)))  # not defaultdict's factory

    def __setstate__(self, state: Any) -> None:
        """torch keeps the versions of modules here."""


def _latin1(text: str, _: str) -> bytes:
    return text.encode("latin-1")


# The pure-Python class, whose instructions can be replaced and which allocates nothing on a file's mere claim.
class _Loader(pickle._Unpickler):
    dispatch = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: IO[bytes], path: Path | None, storage: Callable[[Any], Any] | None) -> None:
        super().__init__(file, encoding="latin-1")
        self._file, self._path, self._storage = file, path, storage
        self._classes: dict[str, type[Built]] = {}

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}".replace("__builtin__", "builtins").replace("numpy.core", "numpy._core")
        if origin in ("collections.OrderedDict", "collections.defaultdict"):
            return _Dict
        if origin == "_codecs.encode":  # how protocol 2 spells bytes
            return _latin1
        if origin not in self._classes:
            self._classes[origin] = type("Built", (Built,), {"origin": origin})
        return self._classes[origin]

    def persistent_load(self, pid: Any) -> Any:
        if self._storage is None:
            raise pickle.UnpicklingError("it refers to data outside the file")
        return self._storage(pid)

    def _bytes(self: Any, width: int) -> None:
        size, frame = int.from_bytes(self.read(width), "little"), self._unframer.current_frame
        if size < _LEAVE_ON_DISK or not self._path or (frame and frame.tell() < frame.getbuffer().nbytes):
            self.append(self.read(size))
            return
        self.append(Span(self._path, self._file.tell(), size))
        self._file.seek(size, os.SEEK_CUR)

    def _build(self: Any) -> None:
        """pickle's own instruction would also set attributes of classes and functions."""
        state, target = self.stack.pop(), self.stack[-1]
        if not isinstance(target, Built | _Dict):
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")
        target.__setstate__(state)

    dispatch[pickle.BINBYTES[0]] = lambda self: self._bytes(4)  # type: ignore[attr-defined]
    dispatch[pickle.BINBYTES8[0]] = dispatch[pickle.BYTEARRAY8[0]] = lambda self: self._bytes(8)  # type: ignore[attr-defined]
    dispatch[pickle.BUILD[0]] = _build


def recognise(head: bytes) -> bool:
    return head[:1] == pickle.PROTO and b"\2" <= head[1:2] <= b"\5"


def load(file: IO[bytes], where: object, path: Path | None = None, storage: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in `file`. Where `file` is the file `path` itself, large arrays are left there."""
    try:
        return _Loader(file, path, storage).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise AlignError(f"{where}: truncated or corrupted: cannot load its pickle: {error!r:.120}") from None
