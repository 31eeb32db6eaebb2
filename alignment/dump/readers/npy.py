"""numpy's .npy and .npz files, read a slab at a time whatever their byte order and layout."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from alignment.dump.model import FileStorage, Shape, Storage
from alignment.dump.readers import pickles
from alignment.dump.readers.loose import Entry, Opaque, element_of, stored_opaque, stored_tensor
from alignment.dump.readers.state_dicts import array_parts, entries_of
from alignment.errors import AlignError

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK"

# numpy parses a header as Python source, so a damaged one raises whatever the tokenizer does.
_HEADER_DAMAGE = (ValueError, TypeError, SyntaxError, SystemError, tokenize.TokenError)
_DAMAGE = (*_HEADER_DAMAGE, zipfile.BadZipFile, zlib.error, EOFError, OverflowError)


class Header(NamedTuple):
    dtype: np.dtype
    shape: Shape
    fortran: bool
    offset: int


@contextlib.contextmanager
def reading(where: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0]
        raise AlignError(f"{where}: truncated or corrupted: {reason}") from None
    except RuntimeError as error:  # zipfile's word for encryption and for unknown compression
        raise AlignError(f"{where}: {error}") from None


def _read_header(file: IO[bytes], size: int, where: object) -> Header:
    with reading(where):
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
            file
        )
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and (size != needed or min(shape, default=0) < 0):
        # np.save called twice on one open file appends an array that np.load would never show.
        problem = "truncated" if size < needed else "has trailing bytes"
        raise AlignError(f"{where}: {problem}: {size:,} bytes where its header describes {needed:,}")
    return Header(dtype, shape, fortran and len(shape) > 1, file.tell())


class _FileArray:
    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header

    def read(self, start: int, stop: int) -> np.ndarray:
        dtype, shape, fortran, offset = self._header
        if fortran and stop > start:
            raw = np.asarray(np.memmap(self._path, dtype, "r", offset, shape, "F")).flat[start:stop]
        else:
            raw = FileStorage(self._path, offset, dtype).read(start, stop)
        return raw.astype(dtype.newbyteorder("<"), copy=False)


class _ZippedArray:
    """A member stays open between slabs, because seeking in a compressed one means inflating it again."""

    def __init__(self, archive: zipfile.ZipFile, member: str, header: Header) -> None:
        self._archive, self._member, self._header = archive, member, header
        self._stream: IO[bytes] | None = None
        self._lock = threading.Lock()

    def read(self, start: int, stop: int) -> np.ndarray:
        dtype, _, fortran, _ = self._header
        with self._lock, reading(f"{self._archive.filename}: {self._member}"):
            raw = self._in_c_order()[start:stop] if fortran else self._inflate(start, stop)
        return raw.astype(dtype.newbyteorder("<"), copy=False)

    def _inflate(self, start: int, stop: int) -> np.ndarray:
        dtype, shape, _, offset = self._header
        stream = self._stream or self._archive.open(self._member)
        stream.seek(offset + start * dtype.itemsize)
        raw = np.frombuffer(stream.read((stop - start) * dtype.itemsize), dtype, stop - start)
        self._stream = stream if stop < math.prod(shape) else None
        return raw

    @functools.lru_cache(maxsize=2)  # noqa: B019 - it is meant to keep the array in use on each side, and no more
    def _in_c_order(self) -> np.ndarray:
        shape = self._header.shape
        return self._inflate(0, math.prod(shape)).reshape(shape, order="F").reshape(-1)


def _entry(name: str, header: Header, storage: Storage) -> Entry:
    if dtype := element_of(header.dtype)[0]:
        return stored_tensor(name, dtype, header.shape, storage)
    size = math.prod(header.shape) if header.dtype.itemsize else 0
    return stored_opaque(name, header.dtype, header.shape, storage, size)


def _as_read(header: Header) -> Header:
    return header._replace(dtype=element_of(header.dtype)[1])


def read_npy(path: Path, name: str, allow_pickle: bool = False) -> list[Entry]:
    """One array called `name`, or those of a pickled dict under their own names."""
    with path.open("rb") as file:
        header = _read_header(file, path.stat().st_size, path)
        if header.dtype.hasobject:
            return _unpickle(file, path, header, allow_pickle)
    return [_entry(name, header, _FileArray(path, _as_read(header)))]


def read_npz(path: Path) -> list[Entry]:
    entries: list[Entry] = []
    with reading(path):
        archive = zipfile.ZipFile(path)
        for member in archive.infolist():
            where, name = f"{path}: {member.filename}", member.filename.removesuffix(".npy")
            if name == member.filename:
                raise AlignError(f"{where} is not an array, and the file is not one that torch.save finished writing")
            with archive.open(member) as file:
                header = _read_header(file, member.file_size, where)
                if header.dtype.hasobject:
                    entries.append(_objects(name, file, where))
                    continue
            entries.append(_entry(name, header, _ZippedArray(archive, member.filename, _as_read(header))))
    return entries


def _objects(name: str, file: IO[bytes], where: str) -> Opaque:
    found = entries_of(pickles.load(file, where), Path(where))
    return found[0]._replace(name=name) if found and isinstance(found[0], Opaque) else Opaque(name, "a pickle", None)


def _unpickle(file: IO[bytes], path: Path, header: Header, allowed: bool) -> list[Entry]:
    if not allowed:
        raise AlignError(f"{path}: holds a pickle, as reprod_log writes; if you trust it, pass --allow-pickle")
    content = pickles.load(file, path, path)
    if file.read(1):
        raise AlignError(f"{path}: has trailing bytes after its pickle")
    with reading(path), contextlib.suppress(LookupError):
        if not header.shape and isinstance(content, pickles.Built) and (parts := array_parts(content)):
            (content,) = parts[3]  # np.save wraps a dict in an array
    return entries_of(content, path)
