"""Our own dumps, also by way of a run's side folder."""

from __future__ import annotations

from pathlib import Path

from alignment.dump.model import Dump
from alignment.dump.reader import is_dump, open_dump
from alignment.dump.readers.options import ReadOptions


def _folder(path: Path) -> Path:
    return path if is_dump(path) or not is_dump(path / "dump") else path / "dump"


def recognise(path: Path) -> bool:
    return is_dump(_folder(path))


def read(path: Path, options: ReadOptions) -> Dump:
    dump = open_dump(_folder(path), verify=options.verify)
    whole = all(tensor.has_values for tensor in dump.tensors.values())
    dump.info |= {"evidence": "tensors" if whole else "digests", "notes": list(dump.info.get("notes", ()))}
    return dump
