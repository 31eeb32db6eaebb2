"""Digests of tensors, written `algorithm:hex`. Two digests are comparable only when their algorithms are equal."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

ALGORITHMS: dict[str, Callable[[], Any]] = {"sha256": hashlib.sha256}
try:
    import xxhash

    ALGORITHMS["xxh3"] = xxhash.xxh3_128
    DEFAULT = "xxh3"
except ImportError:
    DEFAULT = "sha256"


def algorithm_of(digest: str) -> str:
    return digest.partition(":")[0]


def digest_of(blocks: Iterable[np.ndarray], dtype: str, shape: Sequence[int], algorithm: str = DEFAULT) -> str:
    """The digest of a tensor whose stored elements, in C order, are `blocks`. It covers the dtype and shape too."""
    state = ALGORITHMS[algorithm]()
    state.update(f"{dtype}{list(shape)}".encode())
    for block in blocks:
        state.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8))
    return f"{algorithm}:{state.hexdigest()[:32]}"


def digest_of_files(paths: Iterable[Path]) -> str:
    """A digest of the files' names and contents."""
    state = ALGORITHMS[DEFAULT]()
    for path in paths:
        state.update(path.name.encode())
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
    return state.hexdigest()
