"""The table of formats, and telling them apart by content."""

from __future__ import annotations

import enum
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from alignment.dump.model import Dump
from alignment.dump.readers import anchors, arrays, loss_json, loss_lines, megatron, own, padiff
from alignment.dump.readers.logs import head_of
from alignment.dump.readers.options import ReadOptions
from alignment.errors import AlignError


class Content(enum.Enum):
    RUN = "a whole run's tensors"
    LAYERS = "layers' outputs under PaDiff's names"
    ARRAYS = "named arrays"
    ANCHORS = "hashes of each microbatch's losses"
    LOSSES = "each step's loss"


class Format(NamedTuple):
    name: str
    content: Content
    recognise: Callable[[Path], bool]
    read: Callable[[Path, ReadOptions], Dump]


# Where a path fits several, the first wins: the strongest evidence, but for arrays that merely lie somewhere below.
FORMATS = (
    Format("dump", Content.RUN, own.recognise, own.read),
    Format("array file", Content.ARRAYS, arrays.recognise_file, arrays.read_file),
    Format("checkpoint", Content.ARRAYS, arrays.recognise_checkpoint, arrays.read_checkpoint),
    Format("PaDiff dump", Content.LAYERS, padiff.recognise, padiff.read),
    Format("anchor log", Content.ANCHORS, anchors.recognise, anchors.read),
    Format("loss.json", Content.LOSSES, loss_json.recognise, loss_json.read),
    Format("raw_loss.jsonl", Content.LOSSES, loss_lines.recognise_raw, loss_lines.read_raw),
    Format("logging.jsonl", Content.LOSSES, loss_lines.recognise_swift, loss_lines.read_swift),
    Format("golden values", Content.LOSSES, megatron.recognise_golden, megatron.read_golden),
    Format("Megatron log", Content.LOSSES, megatron.recognise_log, megatron.read_log),
    Format("array directory", Content.ARRAYS, arrays.recognise_folder, arrays.read_folder),
)
_LOSS_FILES = ("loss.json", "raw_loss.jsonl", "logging.jsonl")


class Source(NamedTuple):
    format: Format
    path: Path

    def read(self, options: ReadOptions) -> Dump:
        try:
            dump = self.format.read(self.path, options)
        except OSError as error:
            raise AlignError(f"{error.filename or self.path}: {error.strerror}") from None
        dump.format = self.format.name
        if any(tensor.resolution for tensor in dump.tensors.values()):
            dump.info["evidence"] = "rounded"
        _require_steps(dump, options.steps or 0)
        return dump


def _require_steps(dump: Dump, required: int) -> None:
    steps = set(dump.steps)
    if missing := next((step for step in range(1, required + 1) if step not in steps), None):
        found = f"it ends at step {missing - 1}" if missing > max(steps) else f"step {missing} is missing"
        raise AlignError(f"{dump.path}: {required} steps are required, but {found}")


def sources_at(path: Path) -> list[Source]:
    """Each way in which `path` can be read, the best first. There is at least one."""
    try:
        _check_kind(path)
        found = _sources_in(path) if path.is_dir() else _sources_of_file(path)
    except OSError as error:
        raise AlignError(f"{error.filename or path}: {error.strerror}") from None
    if not found:
        what = "holds nothing" if path.is_dir() else f"starts with {head_of(path)!r}; it is truncated, or in no format"
        raise AlignError(f"{path}: {what} that align reads: {', '.join(each.name for each in FORMATS)}")
    return found


def _check_kind(path: Path) -> None:
    size = path.stat().st_size
    if path.is_dir():
        if not any(path.iterdir()):
            raise AlignError(f"{path}: the directory is empty")
    elif not path.is_file():
        raise AlignError(f"{path}: is a pipe or a device, which cannot be read twice; save it to a file")
    elif not size:
        raise AlignError(f"{path}: the file is empty")


def _sources_of_file(path: Path) -> list[Source]:
    # Arrays can be huge, and are not searched for log lines.
    formats = [each for each in FORMATS if (each.content is Content.ARRAYS) == arrays.recognise_file(path)]
    return [Source(each, path) for each in formats if each.recognise(path)]


def _sources_in(folder: Path) -> list[Source]:
    if not own.recognise(folder) and (inner := sorted(str(p) for p in folder.iterdir() if own.recognise(p))):
        raise AlignError(f"{folder}: holds dumps, but is not one; name one of {', '.join(inner[:4])}")
    files = [folder / name for name in _LOSS_FILES if (folder / name).is_file()]
    # A loss file that is too damaged to recognise is reported, not passed over for weaker evidence.
    found = [source for file in files for source in sources_at(file)]
    found += [Source(each, folder) for each in FORMATS if each.recognise(folder)]
    if any(source.format.content in (Content.RUN, Content.LAYERS) for source in found):
        found = [source for source in found if source.format.content is not Content.ARRAYS]  # their own storage
    return sorted(found, key=lambda source: FORMATS.index(source.format))


def open_any(path: Path, options: ReadOptions | None = None) -> Dump:
    return sources_at(path)[0].read(options or ReadOptions())
