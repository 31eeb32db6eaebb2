"""Operations as places in source files. The text is copied into the result, since files change and reports travel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from alignment.descent.kinds import spoken
from alignment.dump.operations import Line, Operation
from alignment.errors import AlignError
from alignment.files import read_text
from alignment.result import Excerpt, Place

MOST_PLACES = 3
_AROUND, _WIDTH, _LARGEST_FILE = 3, 200, 1 << 24


class Code:
    def __init__(self) -> None:
        self._lines = functools.cache(_read)

    def place(self, name: str, line: Line) -> Place:
        text = "".join(self._lines(line.file)[line.number - 1 : line.number])
        return Place(file=line.file, line=line.number, op=spoken(name), code=text.strip())

    def places(self, suspects: Iterable[Operation]) -> list[Place]:
        """One for each line. Callers fill what is left, since a helper function may have been given the wrong thing."""
        found: dict[Line, str] = {}
        seen = []
        for operation in suspects:
            seen.append(operation)
            for line in operation.lines[:1]:
                found.setdefault(line, operation.name)
            if len(found) == MOST_PLACES:
                break
        for operation in seen[:1]:
            for line in operation.lines:
                found.setdefault(line, operation.name)
        return [self.place(name, line) for line, name in list(found.items())[:MOST_PLACES]]

    def excerpts(self, places: Sequence[Place]) -> list[Excerpt]:
        """The lines around each place, joined where they touch."""
        spans: list[tuple[str, int, int]] = []
        for place in places:
            first, last = max(1, place.line - _AROUND), place.line + _AROUND
            touching = [
                each for each in spans if each[0] == place.file and each[1] <= last + 1 and first <= each[2] + 1
            ]
            at = spans.index(touching[0]) if touching else len(spans)
            spans = [each for each in spans if each not in touching]
            first, last = min([first, *(each[1] for each in touching)]), max([last, *(each[2] for each in touching)])
            spans.insert(at, (place.file, first, last))
        found = (Excerpt(file=file, first_line=a, lines=self._lines(file)[a - 1 : b]) for file, a, b in spans)
        return [each for each in found if each.lines]


def _read(file: str) -> list[str]:
    """Nothing for a file that only a container or another host has."""
    with contextlib.suppress(AlignError):
        return [line.rstrip()[:_WIDTH] for line in read_text(Path(file), _LARGEST_FILE).split("\n")]
    return []
