"""Operations as source lines. The code is copied into the result, since files change and reports are read elsewhere."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from alignment.descent.kinds import spoken
from alignment.dump.operations import Line, Operation
from alignment.errors import AlignError
from alignment.files import read_text
from alignment.result import Excerpt, Place

MOST_PLACES = 3
_AROUND, _LONGEST_CALL = 3, 8  # lines
_WIDTH, _LARGEST_FILE = 200, 1 << 24


class Code:
    def __init__(self) -> None:
        self._lines = functools.cache(_read)

    def place(self, name: str, line: Line) -> Place:
        """Its code is the line, and those that follow while a bracket is open."""
        text = ""
        for each in self._lines(line.file)[line.number - 1 : line.number - 1 + _LONGEST_CALL]:
            text += " " + each.strip()
            if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
                break
        return Place(file=line.file, line=line.number, op=spoken(name), code=text.strip())

    def places(self, likely: Sequence[Operation], possible: Iterable[Operation]) -> list[Place]:
        """One place for each source line. The caller of the best line counts too: it may pass a wrong argument."""
        best = next((each for each in likely if each.lines), Operation(""))
        callers = [replace(best, lines=(line,)) for line in best.lines[1:]]
        if best.lines and not (best.shape or best.operands):  # a Python number, from arguments that no trace shows
            likely = [best, *callers[:1], *likely]
        found: dict[Line, str] = {}
        for operation in itertools.chain(likely, callers[:1], possible, callers):
            if operation.lines:
                found.setdefault(operation.lines[0], operation.name)
            if len(found) == MOST_PLACES:
                break
        return [self.place(name, line) for line, name in found.items()]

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
