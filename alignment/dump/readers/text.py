"""Text as launchers leave it: any size, coloured, and with stray bytes."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from alignment.files import encoding_of, strip_colour

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?|(?i:nan|inf(?:inity)?))"
BLOCK_BYTES = 1 << 16  # small enough to stay in the processor's cache while it is searched several times
MAX_LINE_BYTES = 1 << 26

# A word, and a pattern that starts with it and matches up to the end of its line. Looking for the word is quicker.
Mark = tuple[bytes, re.Pattern[bytes]]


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


def blocks_of(path: Path) -> Iterator[bytes]:
    """The file as UTF-8, in blocks of whole lines."""
    with path.open("rb") as file:
        data = file.read(BLOCK_BYTES)
        encoding = encoding_of(data)
        decoder = None if encoding == "utf-8-sig" else codecs.getincrementaldecoder(encoding)("ignore")
        data, rest = data.removeprefix(codecs.BOM_UTF8), b""
        while data:
            block = rest + (decoder.decode(data).encode() if decoder else data)
            data = file.read(max(BLOCK_BYTES, len(rest)))
            # A carriage return at the very end may be the first half of a line end.
            end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
            if not data or (not end and len(block) > MAX_LINE_BYTES):
                end = len(block)
            block, rest = block[:end], block[end:]
            yield block.replace(b"\0", b"") if b"\0" in block else block


def _with_line_feeds(block: bytes) -> bytes:
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def clean(data: bytes) -> str:
    return strip_colour(data.decode(errors="ignore")).replace("\N{NO-BREAK SPACE}", " ")


def lines_of(path: Path) -> Iterator[str]:
    """Only the last line can lack its line end."""
    for block in blocks_of(path):
        *whole, last = clean(_with_line_feeds(block)).split("\n")
        yield from (line + "\n" for line in whole)
        if last:
            yield last


def marked_lines(block: bytes, marks: Sequence[Mark]) -> Iterator[tuple[int, int, str]]:
    """Each line with a mark, after its start and end."""
    block = block.replace(b"\r", b"\n")  # CRLF becomes two line ends, which is quicker and keeps the positions
    for end in sorted({match.end() for word, mark in marks if word in block for match in mark.finditer(block)}):
        start = block.rfind(b"\n", 0, end) + 1
        yield start, end + 1, clean(block[start : end + 1])


def line_number(path: Path, position: int) -> int:
    """Of a position in `blocks_of(path)`. Lines are counted only for a message, because that takes a pass."""
    number = 1
    for block in blocks_of(path):
        number += _with_line_feeds(block[:position]).count(b"\n")
        if (position := position - len(block)) <= 0:
            break
    return number
