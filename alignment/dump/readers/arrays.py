"""Named arrays: a .safetensors, .npz or .npy file, a directory of them, or a Hugging Face checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from alignment.dump.checkpoint import INDEX, WEIGHTS, file_tensors, open_checkpoint
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.dump.readers.logs import files_under, head_of
from alignment.dump.readers.npy import NPY_MAGIC, ZIP_MAGIC, array_key, read_npy, read_npz
from alignment.dump.readers.options import ReadOptions
from alignment.errors import AlignError
from alignment.files import read_json_object

SUFFIXES = (".npy", ".npz", ".safetensors")
_LONE_NAME = "array"  # two files compare whatever they are called


def dump_of(path: Path, tensors: Iterable[Tensor]) -> Dump:
    by_key: dict[Key, Tensor] = {}
    for tensor in tensors:
        if by_key.setdefault(tensor.key, tensor) is not tensor:
            raise AlignError(f"{path}: two arrays are named {tensor.key.name}")
    if not by_key:
        raise AlignError(f"{path}: holds no arrays")
    return Dump(path, by_key, info={"evidence": "tensors", "notes": []})


def as_loose_array(tensor: Tensor) -> Tensor:
    return dataclasses.replace(tensor, key=array_key(tensor.key.name))


def recognise_file(path: Path) -> bool:
    head = head_of(path)
    # A safetensors file starts with the length of its JSON header, in eight bytes.
    return head.startswith((NPY_MAGIC, ZIP_MAGIC + b"\3\4", ZIP_MAGIC + b"\5\6")) or head[4:9] == b"\0\0\0\0{"


def _file_arrays(path: Path, options: ReadOptions) -> list[Tensor]:
    if not recognise_file(path):
        raise AlignError(f"{path}: truncated, or not a {path.suffix} file")
    head = head_of(path)
    if head.startswith(NPY_MAGIC):
        return read_npy(path, _LONE_NAME, options.allow_pickle)
    if head[4:9] != b"\0\0\0\0{":
        return read_npz(path)
    return list(map(as_loose_array, file_tensors(path).values()))


def read_file(path: Path, options: ReadOptions) -> Dump:
    return dump_of(path, _file_arrays(path, options))


def _array_files(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix.lower() in SUFFIXES]


def recognise_folder(path: Path) -> bool:
    return path.is_dir() and not recognise_checkpoint(path) and bool(_array_files(path))


def _folder_arrays(folder: Path, options: ReadOptions) -> Iterator[Tensor]:
    for file in _array_files(folder):
        stem = file.relative_to(folder).with_suffix("").as_posix()
        for tensor in _file_arrays(file, options):
            name = stem if tensor.key.name == _LONE_NAME else f"{stem}/{tensor.key.name}"
            yield dataclasses.replace(tensor, key=array_key(name), native=name)


def read_folder(path: Path, options: ReadOptions) -> Dump:
    return dump_of(path, _folder_arrays(path, options))


def recognise_checkpoint(path: Path) -> bool:
    return (path / INDEX).exists() or (path / WEIGHTS).exists()


def read_checkpoint(path: Path, options: ReadOptions) -> Dump:
    tensors = open_checkpoint(path)
    if (path / INDEX).exists() and (lost := read_json_object(path / INDEX)["weight_map"].keys() - tensors.keys()):
        raise AlignError(f"{path / INDEX}: lists {min(lost)}, which no shard holds")
    return dump_of(path, tensors.values())
