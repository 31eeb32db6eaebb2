"""Our own dumps, also by way of a run's side folder."""

from __future__ import annotations

import re
from pathlib import Path

from alignment.dump.layout import SAVED
from alignment.dump.model import Dump
from alignment.dump.reader import is_dump, open_dump
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.text import text_head_of
from alignment.errors import AlignError
from alignment.result import RUN_MARK

_JOB = "job.json"
_DUMP_FILE = re.compile(
    r"(classes|operations)\.rank\d+\.(json|(earlier\.)?npz)|manifest(\.rank\d+)?\.json"
    r"|rank\d+\.(index\.jsonl|\d+\.safetensors)"
)


def folder_of(path: Path) -> Path:
    return path if is_dump(path) or not is_dump(path / "dump") else path / "dump"


def recognise(path: Path) -> bool:
    return is_dump(folder_of(path))


def is_side_folder(path: Path) -> bool:
    if not (path / _JOB).is_file():
        return False
    job = text_head_of(path / _JOB)
    return (path.resolve().parent / RUN_MARK).exists() or all(f'"{key}"' in job for key in ("side", "backend", "run"))


def split_files(path: Path, files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Those of the dump, and the others."""
    folder = folder_of(path)
    ours = {file for file in files if _DUMP_FILE.fullmatch(file.name) and file.parent in (folder, folder / SAVED)}
    return sorted(ours), [file for file in files if file not in ours]


def refuse_other_folders(path: Path, files: list[Path]) -> None:
    """Refuse a folder that has dumps in subfolders, and a run without its dumps.

    Their other files must not be compared in place of the dumps.
    """
    if dumps := sorted({str(file.parent) for file in files if file.name == "rank0.index.jsonl"}):
        raise AlignError(f"{path}: holds dumps, but is not one; name one of {', '.join(dumps[:4])}")
    sides = [file.parent for file in files if file.name == _JOB and is_side_folder(file.parent)]
    if sides or (path / RUN_MARK).exists():
        raise AlignError(
            f"{path}: belongs to a run whose dumps are gone: they were pruned, or never written. Run the case again"
        )


def read(path: Path, options: ReadOptions) -> Dump:
    dump = open_dump(folder_of(path), verify=options.verify)
    kept = {"sketches" if each.is_sketched else "digests" for each in dump.tensors.values() if not each.has_values}
    dump.info |= {"evidence": min(kept, default="tensors"), "notes": list(dump.info.get("notes", ()))}
    return dump
