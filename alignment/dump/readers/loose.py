"""What array files hold: named tensors, and entries that are not numbers we can compare."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from alignment.dump.dtypes import DTYPES
from alignment.dump.keys import Key
from alignment.dump.model import Piece, Shape, Storage, Tensor

LONE_NAME = "array"  # of a file's only array: two such files compare whatever they are called
_BLOCK_ELEMENTS = 1 << 20


class Opaque(NamedTuple):
    """An entry that has no distance: it can only be tested for equality."""

    name: str
    what: str  # such as "an array of complex64"
    digest: Callable[[], str] | None  # None where not even equality can be told


Entry = Tensor | Opaque


def array_key(name: str) -> Key:
    """A loose array says nothing of steps or phases."""
    return Key(1, None, "output", name)


def name_of(entry: Entry) -> str:
    return entry.name if isinstance(entry, Opaque) else entry.key.name


def stored_tensor(name: str, dtype: str, shape: Shape, storage: Storage) -> Tensor:
    return Tensor(array_key(name), dtype, shape, [Piece(shape, (0,) * len(shape), storage)], name)


def element_of(dtype: np.dtype) -> tuple[str | None, np.dtype]:
    """Our name for `dtype` if we have one, and how to read it. numpy saves ml_dtypes' bfloat16 as two opaque bytes."""
    if dtype == np.dtype("V2"):
        return "bfloat16", DTYPES["bfloat16"].storage
    return (dtype.name if dtype.name in DTYPES else None), dtype


def blocks_of(storage: Storage, size: int) -> Iterable[np.ndarray]:
    return (storage.read(start, min(start + _BLOCK_ELEMENTS, size)) for start in range(0, size, _BLOCK_ELEMENTS))


def stored_opaque(name: str, dtype: object, shape: Shape, storage: Storage, size: int) -> Opaque:
    def digest() -> str:
        state = xxhash.xxh3_128(str(shape).encode())
        for block in blocks_of(storage, size):
            if _has_nan(block, str(dtype)):
                return ""
            state.update(block.tobytes())
        return state.hexdigest()

    return Opaque(name, f"an array of {dtype}", digest)


def _has_nan(block: np.ndarray, dtype: str) -> bool:
    """A NaN fails even if both sides have the same bytes."""
    if block.dtype.names:
        return any(_has_nan(block[field], "") for field in block.dtype.names)
    if block.dtype.kind in "fc":
        return not np.isfinite(block).all()
    if dtype == "C64":
        return not np.isfinite(block.view(np.float32)).all()
    pattern = 0xFF if "e8m0" in dtype.lower() else 0x80 if "fnuz" in dtype.lower() else None
    return pattern is not None and bool((block.view(np.uint8) == pattern).any())
