"""The files of `torch.save`, in its zip format and the older one, and of `paddle.save`, which are plain pickles."""

from __future__ import annotations

import io
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

from alignment.dump.readers import pickles
from alignment.dump.readers.loose import Entry
from alignment.dump.readers.npy import reading
from alignment.dump.readers.pickles import Span
from alignment.dump.readers.state_dicts import TorchStorage, entries_of, torch_element
from alignment.errors import AlignError

_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPE_OF_STORAGE = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class _Storages(dict[str, TorchStorage]):
    def __call__(self, reference: tuple[Any, ...]) -> Any:
        if reference[0] == "module":  # the older format saves a class's source with it
            return reference[1]
        _, kind, key, _, _, *view = reference
        if any(view):
            raise ValueError("it holds a view of a storage, as torch wrote before 0.4")
        name = kind.origin.rpartition(".")[2].removesuffix("Storage")
        return self.setdefault(str(key), TorchStorage(_DTYPE_OF_STORAGE.get(name, name.lower())))


def is_torch_archive(names: list[str]) -> bool:
    return any(name.count("/") == 1 and name.endswith("/data.pkl") for name in names)


def read_torch_archive(path: Path) -> list[Entry]:
    """Tensors are stored without compression, so they are read from the file itself."""
    storages = _Storages()
    with reading(path), zipfile.ZipFile(path) as archive, path.open("rb") as file:
        names = archive.namelist()
        root = next(name for name in names if is_torch_archive([name])).removesuffix("data.pkl")
        if f"{root}byteorder" in names and archive.read(f"{root}byteorder") != b"little":
            raise AlignError(f"{path}: was saved on a big-endian machine; load it with torch here, and save it again")
        content = pickles.load(io.BytesIO(archive.read(f"{root}data.pkl")), path, storage=storages)
        members = {member.filename: member for member in archive.infolist()}
        for key, storage in storages.items():
            if (member := members.get(f"{root}data/{key}")) is None:
                raise AlignError(f"{path}: corrupted: it lacks data/{key}")
            if member.compress_type != zipfile.ZIP_STORED:
                raise AlignError(f"{path}: was compressed after torch wrote it; load it with torch, and save it again")
            archive.open(member).close()  # which checks the header that is read next
            file.seek(member.header_offset + 26)
            offset = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            if offset + member.file_size > path.stat().st_size:
                raise AlignError(f"{path}: truncated: it ends inside a tensor")
            storage.span = Span(path, offset, member.file_size)
    return entries_of(content, path)


def read_pickle(path: Path) -> list[Entry]:
    with path.open("rb") as file:
        content = pickles.load(file, path, path)
        if type(content) is int and content == _OLD_TORCH_MAGIC:
            content = _load_old_torch(file, path)
        if file.tell() != (size := path.stat().st_size):
            problem = "truncated" if file.tell() > size else "has trailing bytes"
            raise AlignError(f"{path}: {problem}: {size:,} bytes where its content takes {file.tell():,}")
    return entries_of(content, path)


def _load_old_torch(file: IO[bytes], path: Path) -> Any:
    """After the version and the machine's description come the object, its storages' keys, and their elements."""
    storages = _Storages()
    _, _, content, keys = (pickles.load(file, path, path, storages) for _ in range(4))
    if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(storages):
        raise AlignError(f"{path}: corrupted: its list of storages does not match its tensors")
    for key in keys:
        storage = storages[str(key)]
        size = int.from_bytes(count := file.read(8), "little") * torch_element(storage.dtype).itemsize
        if len(count) < 8 or file.tell() + size > path.stat().st_size:
            raise AlignError(f"{path}: truncated: it ends inside a tensor")
        storage.span = Span(path, file.tell(), size)
        file.seek(size, io.SEEK_CUR)
    return content
