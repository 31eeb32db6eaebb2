"""What an earlier command left in an output folder. It is moved to `.earlier/STAMP`, and never overwritten."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from alignment.result import REPORT_FILE, RESULT_FILE, ROWS_FILE

REPORT_FILES = ("report.json", REPORT_FILE, "report.md", "report.csv")
RESULT_FILES = (RESULT_FILE, ROWS_FILE, REPORT_FILE)


def stamp() -> str:
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}.{int(now % 1 * 1000):03d}-{uuid.uuid4().hex[:4]}"


def _has_format(path: Path, name: str) -> bool:
    """By the start of the file, so that one which is cut short is still known."""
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
    earlier = folder / ".earlier" / stamp()
    for path in paths:
        if path.exists():
            earlier.mkdir(parents=True, exist_ok=True)
            path.rename(earlier / path.name)
