"""numpy's .npy and .npz files, read a slab at a time whatever their byte order and layout."""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from alignment.dump.dtypes import DTYPES
from alignment.dump.keys import Key
from alignment.dump.model import FileStorage, Piece, Shape, Storage, Tensor
from alignment.errors import AlignError
from alignment.files import check_nesting

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK"

# numpy parses a header as Python source, so a damaged one raises whatever the tokenizer does.
_HEADER_DAMAGE = (ValueError, TypeError, SyntaxError, SystemError, tokenize.TokenError)
_DAMAGE = (*_HEADER_DAMAGE, zipfile.BadZipFile, zlib.error, EOFError)
# Enough to rebuild a dict of arrays, and nothing that could run code.
_PICKLE_GLOBALS = {
    *((f"numpy.{core}.multiarray", name) for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("collections", "OrderedDict"),
}


class Header(NamedTuple):
    dtype: np.dtype
    shape: Shape
    fortran: bool
    offset: int


def array_key(name: str) -> Key:
    """A loose array says nothing of steps or phases."""
    return Key(1, None, "output", name)


@contextlib.contextmanager
def _reading(where: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0]
        raise AlignError(f"{where}: truncated or corrupted: {reason}") from None
    except RuntimeError as error:  # zipfile's word for encryption and for unknown compression
        raise AlignError(f"{where}: {error}") from None


def _read_header(file: IO[bytes], size: int, where: object) -> Header:
    with _reading(where):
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


def _element(dtype: np.dtype, where: object) -> tuple[str, np.dtype]:
    """Our name for `dtype`, and how to read its bytes. numpy saves ml_dtypes' bfloat16 as two opaque bytes."""
    if dtype == np.dtype("V2"):
        return "bfloat16", DTYPES["bfloat16"].storage
    if dtype.name not in DTYPES:
        raise AlignError(f"{where}: holds {dtype} values; only real numbers and booleans can be compared")
    return dtype.name, dtype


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
        with self._lock, _reading(f"{self._archive.filename}: {self._member}"):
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


def _tensor(name: str, dtype: str, shape: Shape, storage: Storage) -> Tensor:
    return Tensor(array_key(name), dtype, shape, [Piece(shape, (0,) * len(shape), storage)], name)


def read_npy(path: Path, name: str, allow_pickle: bool = False) -> list[Tensor]:
    """One tensor called `name`, or those of a pickled dict under their own names."""
    with path.open("rb") as file:
        header = _read_header(file, path.stat().st_size, path)
        if header.dtype.hasobject:
            return _unpickle(file, path, allow_pickle)
    dtype, element = _element(header.dtype, path)
    return [_tensor(name, dtype, header.shape, _FileArray(path, header._replace(dtype=element)))]


def read_npz(path: Path) -> list[Tensor]:
    tensors = []
    with _reading(path):
        archive = zipfile.ZipFile(path)
        for member in archive.infolist():
            where = f"{path}: {member.filename}"
            if not member.filename.endswith(".npy"):
                raise AlignError(f"{where} is no array. If this is from torch.save, write safetensors instead")
            with archive.open(member) as file:
                header = _read_header(file, member.file_size, where)
            dtype, element = _element(header.dtype, where)
            storage = _ZippedArray(archive, member.filename, header._replace(dtype=element))
            tensors.append(_tensor(member.filename.removesuffix(".npy"), dtype, header.shape, storage))
    return tensors


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _PICKLE_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only numpy arrays are loaded")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _unpickle(file: IO[bytes], path: Path, allowed: bool) -> list[Tensor]:
    if not allowed:
        raise AlignError(f"{path}: holds a pickle, as reprod_log writes; if you trust it, pass --allow-pickle")
    try:
        content = _ArrayUnpickler(file).load().item()
    except Exception as error:  # a damaged pickle can raise anything
        raise AlignError(f"{path}: cannot load its pickle: {error}") from None
    if not isinstance(content, dict):
        raise AlignError(f"{path}: expected a pickled dict of arrays, found {type(content).__name__}")
    check_nesting(content, path)
    return list(_flatten(content, "", path))


def _flatten(content: dict[Any, Any], prefix: str, path: Path) -> Iterator[Tensor]:
    for key, value in content.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _flatten(value, f"{name}/", path)
        elif isinstance(value, np.ndarray | np.generic | int | float):
            array = np.asarray(value)
            dtype, element = _element(array.dtype, f"{path}: {name}")
            yield Tensor.of(array_key(name), array.view(element), dtype, native=name)
        else:
            raise AlignError(f"{path}: {name} is a {type(value).__name__}, not an array")
