"""What an earlier command left in an output folder. It is moved to `.earlier/STAMP`, and never overwritten."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from alignment.result import REPORT_FILE, RESULT_FILE, ROWS_FILE

EARLIER = ".earlier"
REPORT_FILES = ("report.json", REPORT_FILE, "report.md", "report.csv")
RESULT_FILES = (RESULT_FILE, ROWS_FILE, REPORT_FILE)


def stamp() -> str:
    """A name that sorts by time, also within one millisecond, and ends in two random digits."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    milliseconds, rest = divmod(nanoseconds, 10**6)
    day_and_time = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
    return f"{day_and_time}.{milliseconds:03d}-{rest * 256 // 10**6:02x}{uuid.uuid4().hex[:2]}"


def _has_format(path: Path, name: str) -> bool:
    """Judged by the start of the file, so that a truncated file is still recognised."""
    try:
        with path.open("rb") as file:
            return f'"format":"{name}"'.encode() in b"".join(file.read(200).split())
    except OSError:
        return False


def holds_result(folder: Path) -> bool:
    return _has_format(folder / RESULT_FILE, "align-result")


def report_files(folder: Path) -> list[Path]:
    """The files that `align report` wrote there. Files of the same names from anything else are not listed."""
    ours = _has_format(folder / REPORT_FILES[0], "align-report")
    return [folder / name for name in REPORT_FILES if ours and (folder / name).exists()]


def set_aside(folder: Path, paths: Iterable[Path]) -> None:
    earlier = folder / EARLIER / stamp()
    for path in paths:
        if path.exists():
            earlier.mkdir(parents=True, exist_ok=True)
            path.rename(earlier / path.name)
