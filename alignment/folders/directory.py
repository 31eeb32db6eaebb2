"""Run directories: `runs/CASE/STAMP`, each locked while its run lasts."""

from __future__ import annotations

import contextlib
import datetime
import fcntl
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from alignment.errors import AlignError
from alignment.files import encodable, read_json_object
from alignment.folders.earlier import RESULT_FILES, holds_result, report_files, set_aside, stamp
from alignment.result import RESULT_FILE, ROWS_FILE, RUN_MARK, Result

DEFAULT_ROOT = Path("runs")
LATEST = "latest"
INPUTS = "inputs"
JOB_FILE = "job.json"
SCRIPT_FILE = "job.sbatch"
_LOCK_FILE = f"{RUN_MARK}.lock"
_LOGS = ("*/logs/workerlog.*", "slurm-*.out")
_STAMP = re.compile(r"\d{8}-\d{6}\.\d{3}-[0-9a-f]{4}")


class DirectoryInUseError(AlignError):
    """Another command holds the directory's lock."""


def _lock(directory: Path) -> FileLock:
    return FileLock(directory / _LOCK_FILE, timeout=0)


def in_use(directory: Path) -> bool:
    """Whether a command holds the directory now. Unlike taking the lock, this writes nothing there."""
    try:
        with (directory / _LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def working_folder() -> str:
    return encodable(Path.cwd())


def command_in(directory: Path) -> tuple[str, str]:
    """The command that started a run, and its working folder. They are known also of a run that left no result."""
    try:
        mark = read_json_object(directory / RUN_MARK)
    except AlignError:  # release 0.1.0 left the mark empty
        return "", ""
    return encodable(mark.get("rerun", "")), encodable(mark.get("cwd", ""))


def logs_in(directory: Path) -> list[str]:
    """Those of the workers and of a Slurm job, the newest first, as paths within the run directory."""
    logs = [log for pattern in _LOGS for log in sorted(directory.glob(pattern)) if log.is_file()]
    logs.sort(key=lambda log: -log.stat().st_mtime_ns)
    return [encodable(log.relative_to(directory)) for log in logs]


def run_path(case: str, out: Path | None = None, root: Path = DEFAULT_ROOT) -> Path:
    return (out or root / case / stamp()).absolute()


def in_case_folder(directory: Path) -> bool:
    """Whether it lies in `runs/CASE`. An uploaded copy has no `latest`, but its runs keep their names."""
    latest = directory.parent / LATEST
    return latest.is_symlink() or latest.is_dir() or bool(_STAMP.fullmatch(directory.name))


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = _lock(directory).acquire()
    except Timeout:
        raise DirectoryInUseError(f"{directory}: another run is using this directory") from None
    except OSError as error:
        raise AlignError(f"{directory}: cannot be the run directory: {error.strerror}") from None
    with lock:
        yield


def _clear_result(directory: Path, *others: Path) -> None:
    ours = (directory / RUN_MARK).exists() or holds_result(directory)
    results = [directory / name for name in RESULT_FILES if ours]
    set_aside(directory, [*results, *report_files(directory), *others])


def _refuse_foreign(directory: Path, *names: str) -> None:
    if taken := [name for name in names if (directory / name).exists()]:
        raise AlignError(f"{directory}: already holds {taken[0]}, which is not from a run; choose another --out")


@contextlib.contextmanager
def run_directory(case: str, out: Path | None = None, root: Path = DEFAULT_ROOT, *, rerun: str = "") -> Iterator[Path]:
    """`out` itself, or a new directory under `root` with a `latest` link beside it."""
    directory = run_path(case, out, root)
    with _locked(directory):
        sides = side_folders(directory)
        # Artifact stores drop hidden files, and the mark with them.
        was_run = (directory / RUN_MARK).exists() or (holds_result(directory) and bool(sides))
        _clear_result(directory, *([directory / INPUTS, *sides] if was_run else []))
        _refuse_foreign(directory, INPUTS, *RESULT_FILES)
        (directory / RUN_MARK).write_text(json.dumps({"rerun": rerun, "cwd": working_folder()}))
        if out is None:
            _link_as_latest(directory)
        yield directory


def _link_as_latest(directory: Path) -> None:
    link, latest = directory.with_name(f".{directory.name}"), directory.with_name(LATEST)
    if latest.is_dir() and not latest.is_symlink():  # copying a folder of runs turns the link into a folder
        set_aside(directory.parent, [latest])
    link.symlink_to(directory.name)
    link.replace(latest)


@contextlib.contextmanager
def result_directory(out: Path) -> Iterator[None]:
    """For a result that comes without a run. Only the earlier result moves: the dumps in `out` may be the input."""
    with _locked(out):
        _clear_result(out)
        _refuse_foreign(out, RESULT_FILE, ROWS_FILE)
        yield


def failure(case: str, message: str, directory: Path | None = None, *, rerun: str = "") -> Result:
    """The result of a command that compared nothing."""
    started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
    result = Result(case=case, verdict="error", error=message, started=started, rerun=rerun)
    result.command = "audit" if rerun.startswith("align audit ") else "run"
    result.directory = encodable(directory.resolve()) if directory else ""
    result.cwd = working_folder() if rerun else ""
    return result


def record_failure(
    case: str, message: str, out: Path | None = None, root: Path = DEFAULT_ROOT, *, rerun: str = ""
) -> Result:
    """Leave an error where a run that could not start would have left its result."""
    with run_directory(case, out, root) as directory:
        result = failure(case, message, directory, rerun=rerun)
        result.save(directory)
    return result


def side_folders(directory: Path) -> list[Path]:
    return [job.parent for job in directory.glob(f"*/{JOB_FILE}")]


def drop_dumps(directory: Path) -> None:
    """Delete a run's tensors, and keep its result, report and logs."""
    for folder in side_folders(directory):
        shutil.rmtree(folder / "dump", ignore_errors=True)


def prune(root: Path, keep: int, *, dumps_only: bool = False, dry_run: bool = False) -> Iterator[Path]:
    """Delete all but the newest `keep` runs of each case. Runs in progress, and all that is not a run, stay."""
    if not root.is_dir():
        raise AlignError(f"{root}: no such directory")
    for case in sorted(path for path in root.iterdir() if path.is_dir() and not path.is_symlink()):
        marks = sorted(case.glob(f"*/{RUN_MARK}"), key=lambda mark: (mark.stat().st_mtime_ns, mark), reverse=True)
        for directory in [mark.parent for mark in marks if not mark.parent.is_symlink()][keep:]:
            with contextlib.suppress(Timeout), _lock(directory):
                if not dry_run:
                    # A folder that the user named with --out may hold files of their own.
                    whole = not dumps_only and _STAMP.fullmatch(directory.name)
                    (shutil.rmtree if whole else drop_dumps)(directory)
                yield directory
        if not dry_run and (case / LATEST).is_symlink() and not (case / LATEST).exists():
            (case / LATEST).unlink()
