"""Safetensors files, streamed. The library can neither append nor locate a tensor's bytes without copying them."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alignment.dump.dtypes import BY_CODE, DTYPES
from alignment.dump.model import FileStorage, Shape, parse_shape, parse_sizes
from alignment.dump.spool import Spool
from alignment.errors import AlignError
from alignment.files import parse_json

MAX_HEADER_BYTES = 100_000_000  # the library's own limit


class Entry(NamedTuple):
    dtype: str
    shape: Shape
    storage: FileStorage


class TensorFileWriter:
    """Appends tensors behind a reserved header. Until `close` the header is blank, so the file does not parse."""

    def __init__(self, path: Path, spool: Spool, header_bytes: int = 1 << 16) -> None:
        self.path = path
        self.data_bytes = 0
        self._header_bytes = header_bytes
        self._entries = ['"__metadata__":{"format":"pt"}']
        self._used = len(self._entries[0]) + 2
        self._spool = spool
        spool.open(path)
        spool.append(np.zeros(8 + header_bytes, np.uint8))

    def has_room_for(self, name: str) -> bool:
        return self._used + len(json.dumps(name)) + 512 <= self._header_bytes

    def append(self, name: str, raw: np.ndarray, dtype: str) -> int:
        """Write stored elements in C order, and return their position in the file."""
        start = self.data_bytes
        self._spool.append(np.ascontiguousarray(raw, DTYPES[dtype].storage).reshape(-1).view(np.uint8))
        self.data_bytes += raw.size * DTYPES[dtype].storage.itemsize
        entry = {"dtype": DTYPES[dtype].code, "shape": raw.shape, "data_offsets": [start, self.data_bytes]}
        self._entries.append(f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}")
        self._used += len(self._entries[-1]) + 1
        return 8 + self._header_bytes + start

    def close(self) -> None:
        if self._used > self._header_bytes:
            raise AlignError(f"{self.path}: the tensors' names overflow the {self._header_bytes:,}-byte header")
        header = ("{" + ",".join(self._entries) + "}").encode().ljust(self._header_bytes)
        self._spool.close(self._header_bytes.to_bytes(8, "little") + header)


def read_header(path: Path, unsupported: dict[str, tuple[Entry, int]] | None = None) -> dict[str, Entry]:
    """Where each tensor lies, in file order, having checked that the tensors fill the file exactly.

    A tensor of a dtype that we lack is an error, or goes to `unsupported` as plain bytes, with their number.
    """
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > MAX_HEADER_BYTES:
                raise AlignError(f"{path}: its header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
            if 8 + length > size:
                raise AlignError(f"{path}: truncated: it ends inside its header")
            header = parse_json(file.read(length).decode(errors="replace"), f"{path}: safetensors header")
    except OSError as error:
        raise AlignError(f"{path}: {error.strerror}") from None
    entries, end = {}, 0
    try:
        header.pop("__metadata__", None)
        for name, item in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
            if item["dtype"] not in BY_CODE:
                if unsupported is None:
                    raise AlignError(f"{path}: {name} has the unsupported dtype {item['dtype']}")
                start, (first, end) = end, parse_sizes(item["data_offsets"])
                if not start == first <= end:
                    raise AlignError(f"{path}: the offsets of {name} do not match its neighbours")
                raw = FileStorage(path, 8 + length + start, np.dtype("u1"))
                unsupported[name] = Entry(str(item["dtype"]), parse_shape(item["shape"]), raw), end - start
                continue
            dtype, shape = BY_CODE[item["dtype"]], parse_shape(item["shape"])
            storage = DTYPES[dtype].storage
            start, end = end, end + math.prod(shape) * storage.itemsize
            if item["data_offsets"] != [start, end]:
                raise AlignError(f"{path}: the offsets of {name} do not match its shape and its neighbours")
            entries[name] = Entry(dtype, shape, FileStorage(path, 8 + length + start, storage))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise AlignError(f"{path}: malformed safetensors header ({type(error).__name__}: {error})") from None
    if 8 + length + end != size:
        problem = "truncated" if size < 8 + length + end else "has trailing bytes"
        raise AlignError(f"{path}: {problem}: {size:,} bytes where its header describes {8 + length + end:,}")
    return entries
