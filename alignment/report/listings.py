"""A finding's source code, as the lines that the page shows for each side."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from alignment.result import Excerpt, Finding, Place


class Line(NamedTuple):
    number: int
    text: str
    marks: list[tuple[str, str]]  # a CSS class, and its words


class Listing(NamedTuple):
    file: str
    name: str
    lines: list[Line]


def listings(finding: Finding, side: str) -> list[Listing]:
    """That of the likeliest place comes first. A place whose file could not be read gets a listing of its one line."""
    excerpts = list(finding.excerpts.get(side, ()))
    for place in finding.source.get(side, ()):
        if not any(
            each.file == place.file and 0 <= place.line - each.first_line < len(each.lines) for each in excerpts
        ):
            excerpts.append(Excerpt(file=place.file, first_line=place.line, lines=[place.code]))
    found = [Listing(each.file, PurePath(each.file).name, list(_lines(finding, side, each))) for each in excerpts]
    return sorted(found, key=lambda each: not any(style == "parts" for line in each.lines for style, _ in line.marks))


def _lines(finding: Finding, side: str, excerpt: Excerpt) -> Iterator[Line]:
    indent = min((len(text) - len(text.lstrip()) for text in excerpt.lines if text.strip()), default=0)
    shared = finding.last_shared.get(side)
    for number, text in enumerate(excerpt.lines, excerpt.first_line):
        marks = [("shared", f"last shared value: {shared.op}")] if shared and _is_at(shared, excerpt, number) else []
        for rank, place in enumerate(finding.source.get(side, ()), 1):
            if _is_at(place, excerpt, number):
                marks.append(
                    ("parts", f"look here: {place.op}") if rank == 1 else ("also", f"place {rank}: {place.op}")
                )
        yield Line(number, text[indent:], marks)


def _is_at(place: Place, excerpt: Excerpt, number: int) -> bool:
    return (place.file, place.line) == (excerpt.file, number)
