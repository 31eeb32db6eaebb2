"""The weights of a Hugging Face checkpoint, whole or sharded, read one tensor at a time."""

from __future__ import annotations

from pathlib import Path

from alignment.dump.keys import Key
from alignment.dump.model import Piece, Tensor
from alignment.dump.tensorfile import read_header
from alignment.errors import AlignError
from alignment.files import read_json_object

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        if not (folder / WEIGHTS).exists():
            raise AlignError(f"{folder}: holds neither {WEIGHTS} nor {INDEX}")
        return [folder / WEIGHTS]
    names = read_json_object(folder / INDEX).get("weight_map")
    files = list(names.values()) if isinstance(names, dict) else []
    if not files or not all(isinstance(name, str) and name.isprintable() and Path(name).name == name for name in files):
        raise AlignError(f"{folder / INDEX}: weight_map must map tensor names to files in the same folder")
    return [folder / name for name in sorted(set(files))]


def file_tensors(path: Path) -> dict[str, Tensor]:
    tensors = {}
    for name, (dtype, shape, storage) in read_header(path).items():
        piece = Piece(shape, (0,) * len(shape), storage)
        tensors[name] = Tensor(Key(1, None, "weight", name), dtype, shape, [piece], name)
    return tensors


def open_checkpoint(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in weight_files(folder):
        found = file_tensors(path)
        if repeated := found.keys() & tensors.keys():
            raise AlignError(f"{path}: {min(repeated)} is in another shard too")
        tensors |= found
    return tensors
