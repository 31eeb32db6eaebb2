"""Run directories: `runs/CASE/STAMP`, each locked while its run lasts."""

from __future__ import annotations

import contextlib
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from alignment.errors import AlignError
from alignment.result import REPORT_FILE, RESULT_FILE, ROWS_FILE, RUN_MARK

DEFAULT_ROOT = Path("runs")
INPUTS = "inputs"
JOB_FILE = "job.json"
_OWN_NAMES = (INPUTS, RESULT_FILE, ROWS_FILE, REPORT_FILE)
_STAMP = re.compile(r"\d{8}-\d{6}\.\d{3}-[0-9a-f]{4}")


def _stamp() -> str:
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}.{int(now % 1 * 1000):03d}-{uuid.uuid4().hex[:4]}"


def _lock(directory: Path) -> FileLock:
    return FileLock(directory / f"{RUN_MARK}.lock", timeout=0)


def run_path(case: str, out: Path | None = None, root: Path = DEFAULT_ROOT) -> Path:
    return (out or root / case / _stamp()).absolute()


@contextlib.contextmanager
def run_directory(case: str, out: Path | None = None, root: Path = DEFAULT_ROOT) -> Iterator[Path]:
    """`out` itself, or a new directory under `root` with a `latest` link beside it."""
    directory = run_path(case, out, root)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = _lock(directory).acquire()
    except Timeout:
        raise AlignError(f"{directory}: another run is using this directory") from None
    except OSError as error:
        raise AlignError(f"{directory}: cannot be the run directory: {error.strerror}") from None
    with lock:
        if (directory / RUN_MARK).exists():
            _set_aside_earlier_run(directory)
        elif taken := [name for name in _OWN_NAMES if (directory / name).exists()]:
            raise AlignError(f"{directory}: already holds {taken[0]}, which is not from a run; choose another --out")
        (directory / RUN_MARK).touch()
        if out is None:
            link = directory.with_name(f".{directory.name}")
            link.symlink_to(directory.name)
            link.replace(directory.with_name("latest"))
        yield directory


def _set_aside_earlier_run(directory: Path) -> None:
    ours = [directory / name for name in _OWN_NAMES]
    earlier = directory / ".earlier" / _stamp()
    for path in [*filter(Path.exists, ours), *side_folders(directory)]:
        earlier.mkdir(parents=True, exist_ok=True)
        path.rename(earlier / path.name)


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
        if not dry_run and (case / "latest").is_symlink() and not (case / "latest").exists():
            (case / "latest").unlink()
