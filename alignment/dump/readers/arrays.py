"""Named arrays: the files of safetensors, numpy, torch and Paddle, alone or as a checkpoint's weights.

In a nested dict or list, a name is the keys joined by `/`. A checkpoint's weights keep their plain names. Byte order,
Fortran order, strides and shared storage make no difference. Arrays are read in slabs, except Fortran-ordered members
of an `.npz` and pickles of protocol 2, which are held whole.

Both formats of `torch.save` are read, and `paddle.save` without `use_binary_format`. A tensor attached to a tensor `w`
is compared as, for example, `w/main_grad`; attached integers, flags and text are not. Text, objects, complex or
structured arrays, and dtypes such as `F8_E8M0` are named, and must be the same on both sides. That cannot be told for a
sparse tensor or a whole pickled module.

`uint16` is bfloat16 in `paddle.save`'s files. Elsewhere `--uint16` has to say what it is, unless both sides have the
same bits and none would be a NaN.
"""

from __future__ import annotations

import dataclasses
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from alignment.dump.checkpoint import INDEX, WEIGHTS, weight_files
from alignment.dump.keys import Key
from alignment.dump.readers import pickles, saved
from alignment.dump.readers.formats import ARRAYS
from alignment.dump.readers.loose import LONE_NAME, Entry, Opaque, name_of, stored_opaque, stored_tensor
from alignment.dump.readers.npy import NPY_MAGIC, ZIP_MAGIC, read_npy, read_npz, reading
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.text import head_of
from alignment.dump.tensorfile import Entry as Stored
from alignment.dump.tensorfile import read_header
from alignment.errors import AlignError
from alignment.files import read_json_object

# A file with one of these must hold arrays. Any other is told by its content.
SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".pdparams", ".pdopt", ".pdtensor")
_PICKLED_WEIGHTS = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin|model_state(-\d+-of-\d+)?\.pdparams")
_ZIP_STARTS = (ZIP_MAGIC + b"\3\4", ZIP_MAGIC + b"\5\6")


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"  # it starts with the length of its JSON header, in eight bytes


def recognise(path: Path) -> bool:
    return bool(ARRAYS.reader_of(head_of(path))) or path.suffix.lower() in SUFFIXES


def read(path: Path, options: ReadOptions) -> list[Entry]:
    if not (reader := ARRAYS.reader_of(head_of(path))):
        raise AlignError(f"{path}: truncated, or not a {path.suffix} file")
    return reader(path, options)


@ARRAYS.format("numpy", rank=10, recognise=lambda head: head.startswith(NPY_MAGIC))
def _read_npy(path: Path, options: ReadOptions) -> list[Entry]:
    return read_npy(path, LONE_NAME, options.allow_pickle)


@ARRAYS.format("Paddle", rank=30, recognise=pickles.recognise)
def _read_pickle(path: Path, _: ReadOptions) -> list[Entry]:
    return saved.read_pickle(path)


@ARRAYS.format("torch", rank=40, recognise=lambda head: head.startswith(_ZIP_STARTS))
def _read_archive(path: Path, _: ReadOptions) -> list[Entry]:
    with reading(path), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if "[Content_Types].xml" in names:
        raise AlignError(f"{path}: is a spreadsheet or another office document; save the table as CSV")
    return saved.read_torch_archive(path) if saved.is_torch_archive(names) else read_npz(path)


@ARRAYS.format("safetensors", rank=20, recognise=_is_safetensors)
def _read_safetensors(path: Path, _: ReadOptions) -> list[Entry]:
    unsupported: dict[str, tuple[Stored, int]] = {}
    entries: list[Entry] = [stored_tensor(name, *entry) for name, entry in read_header(path, unsupported).items()]
    for name, ((dtype, shape, storage), size) in unsupported.items():
        entries.append(stored_opaque(name, dtype, shape, storage, size))
    return entries


def renamed(entry: Entry, name: str, kind: str = "output") -> Entry:
    if isinstance(entry, Opaque):
        return entry._replace(name=name)
    return dataclasses.replace(entry, key=Key(1, None, kind, name), native=name)


def in_folder(entry: Entry, file: Path) -> Entry:
    """Named by its file's path in the folder, without the suffix, so that logits.pt pairs with logits.npy."""
    stem, name = file.with_suffix("").as_posix(), name_of(entry)
    return renamed(entry, stem if name == LONE_NAME else f"{stem}/{name}")


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that hold a checkpoint's weights; none if `folder` is not a checkpoint."""
    if (folder / INDEX).exists() or (folder / WEIGHTS).exists():
        files = weight_files(folder)
        if lost := [file for file in files if not file.is_file()]:
            raise AlignError(f"{lost[0]}: No such file, but {INDEX} lists it")
        return files
    files = sorted(file for file in folder.iterdir() if _PICKLED_WEIGHTS.fullmatch(file.name))
    files = [file for file in files if file.suffix == files[0].suffix]
    if files and (shards := re.search(r"-of-(\d+)", files[0].name)) and int(shards[1]) != len(files):
        raise AlignError(f"{folder}: holds {len(files)} of the {int(shards[1])} shards of {files[0].name}")
    return files


def check_index(folder: Path, names: Iterable[str]) -> None:
    if (folder / INDEX).exists() and (lost := read_json_object(folder / INDEX)["weight_map"].keys() - set(names)):
        raise AlignError(f"{folder / INDEX}: lists {min(lost)}, which no shard holds")
