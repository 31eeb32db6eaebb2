"""Text as launchers leave it: any size, coloured, and with stray bytes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from alignment.errors import AlignError
from alignment.files import encoding_of, strip_colour

MAX_LINE_CHARACTERS = 1 << 24
NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?|(?i:nan|inf(?:inity)?))"

_LOG_NAME = re.compile(r"workerlog\.\d+|.*\.(log|out|txt)(\.\d+)?", re.IGNORECASE)


def head_of(path: Path, size: int = 16) -> bytes:
    """The first bytes of a file; none for a directory."""
    if path.is_dir():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def text_head_of(path: Path) -> str:
    head = head_of(path, 1 << 20)
    return strip_colour(head.decode(encoding_of(head), errors="ignore")).lstrip()


def natural_order(path: Path) -> list[str | int]:
    """A sort key that puts layer2 before layer10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]


def files_under(folder: Path) -> list[Path]:
    """Hidden files are left out. A folder that cannot be listed is an error, because it may hold the difference."""
    found = []

    def refuse(error: OSError) -> None:
        raise AlignError(f"{error.filename}: {error.strerror}")

    for parent, folders, names in folder.walk(on_error=refuse, follow_symlinks=True):
        above = {path.resolve() for path in (parent, *parent.parents)}
        folders[:] = [name for name in folders if name[0] != "." and (parent / name).resolve() not in above]
        found += [parent / name for name in names if name[0] != "."]
    return sorted(found, key=natural_order)


def log_files(path: Path) -> list[Path]:
    """The file itself, or the logs in a directory; failing those, the logs in its subdirectories."""
    if not path.is_dir():
        return [path]
    logs = [file for file in files_under(path) if _LOG_NAME.fullmatch(file.name) and file.is_file()]
    return [file for file in logs if file.parent == path] or logs


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines. Only the last can lack its line end."""
    with path.open(encoding=encoding_of(head_of(path)), errors="ignore") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            yield number, strip_colour(line).replace("\0", "").replace("\N{NO-BREAK SPACE}", " ")


def mentions(path: Path, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(line) for file in log_files(path) for _, line in lines_of(file))


def last_digit(printed: str) -> float:
    """One unit in the last digit of a printed number."""
    digits, _, exponent = printed.lower().partition("e")
    return float(f"1e{int(exponent or 0) - len(digits.partition('.')[2])}")
