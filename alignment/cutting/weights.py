"""The tensors of a cut: found in the source's shards, and copied into new ones a block at a time."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from alignment.cutting.config import EXPERT, Cut
from alignment.dump.checkpoint import INDEX, WEIGHTS, weight_files
from alignment.dump.dtypes import DTYPES
from alignment.dump.model import Shape
from alignment.dump.tensorfile import Entry, read_header
from alignment.errors import AlignError
from alignment.files import read_json_object, write_atomic
from alignment.spec.model import OTHER_TOWER, ModelConfig

BLOCK_BYTES = 8 << 20

# One row an expert: the router's tensors, and experts that are stored stacked.
_BY_EXPERT = re.compile(r"\.(gate|router|experts|(in|out)put_linear)\.|(e_score_correction|expert)_bias$")


def has_expert_rows(name: str, shape: Shape) -> bool:
    if EXPERT.search(name) or OTHER_TOWER.search(name) or re.search(r"\.shared_(expert|mlp)", name):
        return False
    return bool(_BY_EXPERT.search(name)) and math.prod(shape) > 1


def _row_axis(shape: Shape) -> int:
    """The first axis that is longer than 1: a bias may be stored as `[1, experts]`."""
    return next(axis for axis, size in enumerate(shape) if size != 1)


def with_rows(shape: Shape, rows: int) -> Shape:
    axis = _row_axis(shape)
    return (*shape[:axis], rows, *shape[axis + 1 :])


class Copy(NamedTuple):
    name: str
    source: Entry
    rows: list[int] | None = None  # None copies all

    @property
    def shape(self) -> Shape:
        return self.source.shape if self.rows is None else with_rows(self.source.shape, len(self.rows))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.source.storage.dtype.itemsize

    def blocks(self) -> Iterator[memoryview]:
        shape, storage = self.source.shape, self.source.storage
        width = math.prod(shape if self.rows is None else with_rows(shape, 1))
        block = BLOCK_BYTES // storage.dtype.itemsize
        for row in self.rows or [0]:
            for start in range(row * width, (row + 1) * width, block):
                yield storage.read(start, min(start + block, (row + 1) * width)).data


def files_by_tensor(folder: Path) -> dict[str, Path]:
    """From the index where there is one, so that shards which the cut does not need may be absent."""
    files = {path.name: path for path in weight_files(folder)}
    if not (folder / INDEX).exists():
        return dict.fromkeys(read_header(files[WEIGHTS]), files[WEIGHTS])
    return {name: files[file] for name, file in read_json_object(folder / INDEX)["weight_map"].items()}


def plan_copies(files: dict[str, Path], model: ModelConfig, cut: Cut) -> list[Copy]:
    kept = {name: new for name in files if (new := cut.rename(name))}
    needed = sorted({files[name] for name in kept})
    if absent := [path.name for path in needed if not path.exists()]:
        raise AlignError(f"{needed[0].parent}: this cut needs shards that are not there: {', '.join(absent)}")
    headers = {path: read_header(path) for path in needed}
    copies = []
    for name, new in kept.items():
        entry = headers[files[name]].get(name)
        if entry is None:
            raise AlignError(f"{files[name]}: lacks {name}, although the index lists it in this file")
        sliced = cut.experts is not None and has_expert_rows(name, entry.shape)
        if sliced and entry.shape[_row_axis(entry.shape)] != model.experts:
            raise AlignError(
                f"{files[name]}: {name} is {list(entry.shape)}, not a row for each of {model.experts} experts"
            )
        copies.append(Copy(new, entry, cut.experts if sliced else None))
    return copies


def write_weights(copies: list[Copy], folder: Path, shard_bytes: int) -> None:
    shards: list[list[Copy]] = []
    room = -1
    for copy in copies:
        if copy.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(copy)
        room -= copy.nbytes
    if len(shards) == 1:
        _write_shard(copies, folder / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(shard, folder / file)
        weight_map |= {copy.name: file for copy in shard}
    index = {"metadata": {"total_size": sum(copy.nbytes for copy in copies)}, "weight_map": weight_map}
    write_atomic(folder / INDEX, json.dumps(index, indent=2) + "\n")


def _write_shard(copies: list[Copy], path: Path) -> None:
    # Widest elements first, which keeps each tensor aligned for loaders that map the file.
    copies = sorted(copies, key=lambda copy: -copy.source.storage.dtype.itemsize)
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for copy in copies:
        start, end = end, end + copy.nbytes
        entries[copy.name] = {
            "dtype": DTYPES[copy.source.dtype].code,
            "shape": copy.shape,
            "data_offsets": [start, end],
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for copy in copies:
            file.writelines(copy.blocks())
        file.flush()
        os.fsync(file.fileno())
