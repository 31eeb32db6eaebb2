"""Reading all of one side's input. Each file is recognised by its content, and is either read or listed as left out."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from alignment.dump.model import Dump, LeftOut
from alignment.dump.readers import anchors, arrays, other_files, own, padiff, summaries
from alignment.dump.readers.formats import ARRAYS, LOSSES, Head
from alignment.dump.readers.history import name_in
from alignment.dump.readers.loose import Entry, name_of
from alignment.dump.readers.options import PRINTED, ReadOptions, ignore_flag
from alignment.dump.readers.series import Series
from alignment.dump.readers.text import head_of, text_head_of
from alignment.dump.readers.trainer_log import Log
from alignment.errors import AlignError

_LOSS_FILES = ("loss.json", "raw_loss.jsonl", "logging.jsonl")  # which must hold losses


@dataclass
class Input:
    path: Path
    run: Dump | None = None
    layers: Dump | None = None  # PaDiff's
    arrays: dict[str, Entry] = field(default_factory=dict)
    array_format: str = "array file"
    array_files: list[Path] = field(default_factory=list)
    anchors: dict[Path, anchors.Streams] = field(default_factory=dict)
    series: list[Series] = field(default_factory=list)
    crashes: dict[Path, str] = field(default_factory=dict)  # of logs that were read: what follows their last record
    run_files: list[Path] = field(default_factory=list)
    unknown: dict[str, Path] = field(default_factory=dict)  # by name in the directory
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        """Those that were read."""
        logs = [*self.anchors, *(series.path for series in self.series)]
        return list(dict.fromkeys([*logs, *self.array_files, *(self.layers.files if self.layers else ())]))

    def leave_out(self, file: Path, why: str) -> None:
        """A file that could have changed the answer."""
        text = why if why.startswith(str(file)) else f"{file}: {why}"
        self.left_out.append(LeftOut(f"{text}. To leave it out, pass {ignore_flag(name_in(self.path, file))}", True))


def read_input(path: Path, options: ReadOptions) -> Input:
    """The result always holds something to compare."""
    found = Input(path)
    try:
        _check_kind(path)
        if path.is_dir():
            _Folder(found, options).read()
        elif padiff.recognise(path):
            found.layers = padiff.read(path, options)[0]
        elif arrays.recognise(path):
            _add_arrays(found, path, arrays.read(path, options), options)
        elif _read_text(found, path, options) is not None:
            raise AlignError(
                f"{path}: starts with {head_of(path)!r}; it is truncated, holds no loss with its step,"
                f" or is in no format that align reads: {_formats()}"
            )
    except OSError as error:
        raise AlignError(f"{error.filename or path}: {error.strerror}") from None
    if not (found.run or found.layers or found.arrays or found.anchors or found.series):
        reasons = [part.text for part in found.left_out if part.matters or not path.is_dir()]
        what = f"holds nothing that align reads: {_formats()}" if path.is_dir() else "holds no arrays"
        raise AlignError("\n".join([*reasons[:8], f"{path}: {what}"]))
    return found


def _formats() -> str:
    return (
        "a dump; the logs of Megatron, PaddleFormers and ms-swift; anchors; "
        f"losses with their steps ({LOSSES.names}); tensor files ({ARRAYS.names}); a PaDiff dump"
    )


def _check_kind(path: Path) -> None:
    size = path.stat().st_size
    if path.is_dir():
        if not any(path.iterdir()):
            raise AlignError(f"{path}: the directory is empty")
    elif not path.is_file():
        raise AlignError(f"{path}: is a pipe or a device, which cannot be read twice; save it to a file")
    elif not size:
        raise AlignError(f"{path}: the file is empty")


def _add_arrays(found: Input, file: Path, entries: list[Entry], options: ReadOptions) -> None:
    ignored = [name for name in map(name_of, entries) if options.ignores(name)]
    for entry in entries:
        if not options.ignores(name := name_of(entry)) and found.arrays.setdefault(name, entry) is not entry:
            raise AlignError(f"{file}: two arrays are named {name}")
    if ignored:
        found.left_out.append(LeftOut(f"{file}: ignored as asked: {', '.join(ignored)}", False))
    found.array_files.append(file)


def _read_text(found: Input, file: Path, options: ReadOptions) -> str | None:
    """None if it held losses. Otherwise, how it ends."""
    if not (reader := LOSSES.reader_of(Head(head_of(file), text_head_of(file)))):
        return _read_log(found, file, options)
    series = reader(file, options)
    if series is not None:
        _add_series(found, series)
    if not series and series is not None and series.format == "trainer_state.json" and file == found.path:
        raise AlignError(f"{file}: its log_history holds no loss. PaddleFormers leaves it empty: name its log instead")
    return None if series else ""


def _add_series(found: Input, series: Series) -> None:
    if series:
        found.series.append(series)
    for key, problem in series.not_finite.items():
        found.left_out.append(LeftOut(f"{series.path}: {problem}. If that is harmless, pass {ignore_flag(key)}", True))


def _read_log(found: Input, file: Path, options: ReadOptions) -> str | None:
    log = Log(file, options)
    if log.anchors:
        found.anchors[file] = log.anchors
    _add_series(found, log.series)
    if log.anchors or log.series or other_files.is_log(file):
        found.left_out += log.strays.left_out()
    if log.skipped_printed:
        found.left_out.append(LeftOut(f"{file}: ignored as asked: the {PRINTED} numbers of each step", False))
    if not (log.anchors or log.series):
        return "" if log.skipped_printed else log.tail
    if crash := other_files.crash_in(log.tail):
        found.crashes[file] = crash
    return None


class _Folder:
    def __init__(self, found: Input, options: ReadOptions) -> None:
        self._found, self._options, self._path = found, options, found.path
        self._harmless: dict[str, list[str]] = {}  # by reason
        self._quiet_logs: dict[Path, str] = {}  # with their ends
        self._weights: list[Path] = []
        self._weight_names: set[str] = set()

    def read(self) -> None:
        found, path = self._found, self._path
        files, hidden = other_files.files_under(path)
        for folder in hidden:
            self._set_aside(folder, "hidden")
        if own.recognise(path):
            found.run_files, files = own.split_files(path, files)
        ignored = set(filter(self._is_ignored, files))
        for file in sorted(ignored):
            self._set_aside(file, "ignored as asked")
        files = self._take_whole_formats([file for file in files if file not in ignored])
        for file in files:
            try:
                self._read_file(file)
            except (AlignError, OSError) as error:
                found.leave_out(file, error.strerror or "" if isinstance(error, OSError) else str(error))
        if self._weights and set(self._weights) <= set(found.array_files):
            arrays.check_index(path, self._weight_names)
            for series in found.series:  # a checkpoint is saved at any step
                series.planned = None if series.path == path / "trainer_state.json" else series.planned
        logs = [*found.anchors, *(series.path for series in found.series)]
        for file, tail in self._quiet_logs.items():
            if doubt := other_files.doubt_about_log(file, tail, logs):
                found.leave_out(file, doubt)
            else:
                self._set_aside(file, "logs without a loss")
        for name, file in list(found.unknown.items()):
            if logs and summaries.recognise(file):
                self._read_summary(found.unknown.pop(name))
            elif logs and other_files.repeats_the_log(file):
                self._set_aside(found.unknown.pop(name), "other records of the losses that were read")
        found.left_out += [LeftOut(f"{path}: {why}: {', '.join(each)}", False) for why, each in self._harmless.items()]

    def _read_summary(self, file: Path) -> None:
        try:
            series = summaries.read(file, self._found.series, self._options)
        except AlignError as error:
            self._found.leave_out(file, str(error))
            return
        _add_series(self._found, series)
        if not series:
            self._set_aside(file, "summaries with nothing more to compare")

    def _read_settings(self, file: Path) -> None:
        if other_files.has_nan(file):
            self._found.leave_out(file, "holds a NaN")
        elif other_files.holds_results(file):
            self._found.unknown[name_in(self._path, file)] = file
        else:
            self._set_aside(file, "settings, tokenizers and documents")

    def _is_ignored(self, file: Path) -> bool:
        name = file.relative_to(self._path)
        folders = [each.as_posix() + end for each in name.parents[:-1] for end in ("", "/")]
        return self._options.ignores(name.as_posix(), file.name, str(file), *folders)

    def _set_aside(self, file: Path, why: str) -> None:
        self._harmless.setdefault(why, []).append(name_in(self._path, file))

    def _take_whole_formats(self, files: list[Path]) -> list[Path]:
        """Read the formats that span several files, and return the other files."""
        found, path = self._found, self._path
        if own.recognise(path):
            found.run = own.read(path, self._options)
            if not own.is_side_folder(path):
                return files
            for file in files:
                if file.suffix.lower() not in arrays.SUFFIXES or other_files.is_settings(file):
                    self._set_aside(file, "the run's logs and settings")
            return [f for f in files if f.suffix.lower() in arrays.SUFFIXES and not other_files.is_settings(f)]
        own.refuse_other_folders(path, files)
        if padiff.recognise(path):
            found.layers, taken = padiff.read(path, self._options)
            return [file for file in files if file not in taken]
        self._weights = arrays.checkpoint_files(path)
        found.array_format = "checkpoint" if self._weights else "array directory"
        return files

    def _read_file(self, file: Path) -> None:
        found, name = self._found, file.relative_to(self._path)
        if other_files.is_settings(file) and (file.suffix not in arrays.SUFFIXES or file.name.startswith("rng_state")):
            self._read_settings(file)
        elif file.name.startswith("._") or (file.name[0] == "." and not (file.is_file() and arrays.recognise(file))):
            self._set_aside(file, "hidden")
        elif not file.is_file():
            found.leave_out(file, "is a broken link, a pipe or a device")
        elif file in self._weights:
            entries = [arrays.renamed(entry, name_of(entry), "weight") for entry in arrays.read(file, self._options)]
            self._weight_names.update(map(name_of, entries))
            _add_arrays(found, file, entries, self._options)
        elif arrays.recognise(file):
            entries = [arrays.in_folder(entry, name) for entry in arrays.read(file, self._options)]
            _add_arrays(found, file, entries, self._options)
        elif (tail := _read_text(found, file, self._options)) is None:
            return
        elif file.name in _LOSS_FILES:
            found.leave_out(file, "is empty or damaged: it holds no loss")
        elif other_files.is_log(file) or other_files.crash_in(tail):
            self._quiet_logs[file] = tail
        elif file.name == "trainer_state.json":
            self._set_aside(file, "logs without a loss")
        else:
            found.unknown[name.as_posix()] = file
