"""Find the runs under some paths, and decide which of them still count."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from alignment.errors import AlignError
from alignment.folders.directory import LATEST, SCRIPT_FILE, command_in, failure, in_case_folder, in_use
from alignment.report.wording import STILL_RUNNING
from alignment.result import RESULT_FILE, RUN_MARK, Result


@dataclass
class Run:
    directory: Path
    result: Result
    id: str  # the same for every copy of a run, wherever it lies
    finished: bool = True  # False if it was cut off, is damaged or is still running


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def read_run(directory: Path, *, rows: bool = True) -> Run:
    if in_use(directory):
        return _unfinished(directory, STILL_RUNNING)
    result = Result.load(directory, rows=rows)
    result.case = result.case or directory.name
    return Run(directory, result, _digest(result.model_dump_json(exclude_defaults=True)))


def _unfinished(directory: Path, message: str) -> Run:
    case = directory.parent.name if in_case_folder(directory) else directory.name
    touched = datetime.fromtimestamp(directory.lstat().st_mtime, timezone.utc)
    rerun, cwd = command_in(directory)
    result = failure(case, message, directory, rerun=rerun)
    result.started, result.cwd = touched.isoformat(timespec="milliseconds"), cwd
    identity = f"{case}/{directory.name}/{touched.isoformat(timespec='seconds')}"
    identity += "/running" * (message == STILL_RUNNING)
    return Run(directory, result, _digest(identity), finished=False)


def _read_or_error(directory: Path, *, rows: bool) -> Run:
    """A run that was cut off or damaged is an error of its case. Left out, it would let an older pass stand."""
    try:
        return read_run(directory, rows=rows)
    except AlignError as error:
        if (directory / RESULT_FILE).exists():
            return _unfinished(directory, str(error))
    if (directory / SCRIPT_FILE).exists():
        return _unfinished(directory, "the run has no result: its Slurm job is waiting or running, or was stopped")
    return _unfinished(directory, "the run did not finish: it was stopped before it left a result")


def _directories(folder: Path) -> list[Path]:
    if (folder / RESULT_FILE).exists() or (folder / RUN_MARK).exists():
        return [folder]
    found = []
    for child in sorted(folder.iterdir()):
        if child.is_symlink():
            # The run that `latest` names may have been moved or deleted; an older one must not stand in for it.
            found += [child.resolve() if child.exists() else child] if child.name == LATEST else []
        elif child.is_dir() and not child.name.startswith("."):
            found += _directories(child)
    # Artifact stores drop hidden files, and the mark with them.
    return list(dict.fromkeys(found)) or ([folder] if in_case_folder(folder) else [])


def _command(run: Run) -> str:
    """Empty for a run that did not finish or did not load its case: its command may never be typed again."""
    result = run.result
    if result.verdict != "error":
        return result.rerun or run.id
    return result.rerun if run.finished and result.precision else ""


def _current(runs: Sequence[Run]) -> list[Run]:
    """A run gives way only to a later one of the same command, so a variant that passes hides no failure."""
    newest: dict[tuple[Path, str, str], Run] = {}
    for run in sorted(runs, key=lambda run: (run.result.started, run.directory.name)):
        case = (run.directory.parent, run.result.case)
        # Any later run of its case takes the place of an unfinished one.
        if (unfinished := newest.get((*case, ""))) and unfinished.result.verdict == "error":
            del newest[(*case, "")]
        if not (command := _command(run)):  # it may have meant any earlier command, so none of their passes stands
            newest = {key: each for key, each in newest.items() if key[:2] != case or not each.result.passed}
        newest[(*case, command)] = run
    return list(newest.values())


def find_runs(folder: Path) -> list[Run]:
    """The runs at or under `folder` that no later run has replaced."""
    current = _current([_read_or_error(directory, rows=False) for directory in _directories(folder)])
    return [_read_or_error(run.directory, rows=True) for run in current]
