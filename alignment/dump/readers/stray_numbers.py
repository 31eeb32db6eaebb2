"""Losses and NaNs that a log prints outside its step lines. They have no step, so they cannot be compared."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np

from alignment.dump.model import LeftOut
from alignment.dump.readers.options import PRINTED, ReadOptions, ignore_flag
from alignment.dump.readers.terms import term_of
from alignment.dump.readers.text import NUMBER, clean

_MOST_NAMES = 5
_MOST_LINES = 1000  # after so many lines, only NaN and Inf are looked for, which is much quicker
_LOSS_MARK = re.compile(rb"oss(?:es|_[0-9]+)?(?:['\"]?[ \t]*[:=\x1b]| [0-9])")
_VALUE = re.compile(
    rf"(?:['\"]?\s*[:=]\s*['\"]?(?:[Tt]ensor\(|\[)*|(?:(?<=[Ll]oss)|(?<=norm))(?: is)? +)({NUMBER})\b", re.ASCII
)
_NAME = re.compile(r"(?:[A-Za-z_][\w/.-]*)(?: [\w/.-]+)*$", re.ASCII)
_PLACE = re.compile(r".*\b(?:step|iter|iteration|epoch|rank|microbatch) [\d/]+ (?:- )?|.* - ", re.IGNORECASE)
_A_LOSS = re.compile(r"(?<!scale_)loss(?:es|_\d+)?$")
_A_BOUND = re.compile(r"(?:^|_)(?:max|min|best|clip|threshold|limit)(?:_|$)")  # which may well be Inf
_A_SENTENCE = re.compile(r" +[a-z]+(?:\s|\.|$)")  # as in "Note: NaN checks are off"
_IN_A_LIST = re.compile(r"[\[,]\s*-?nan\s*[,\]]", re.IGNORECASE)


def _places_of_nan_and_inf(block: bytes) -> list[int]:
    """Upper or lower case, but not in INFO. numpy finds them several times as fast as a regular expression."""
    text = np.frombuffer(block + b" ", np.uint8) | 0x20
    is_n = text == ord("n")
    nan = is_n[:-3] & (text[1:-2] == ord("a")) & is_n[2:-1]
    inf = (text[:-3] == ord("i")) & is_n[1:-2] & (text[2:-1] == ord("f")) & (text[3:] != ord("o"))
    return np.flatnonzero(nan | inf).tolist()


class StrayNumbers:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options = path, options
        self._lines = 0
        self._losses: dict[str, None] = {}
        self._not_finite: dict[str, str] = {}  # by name, as printed

    def scan(self, block: bytes, records: Container[int]) -> None:
        """`records` has the ends of the block's step lines."""
        places = _places_of_nan_and_inf(block)
        if self._lines < _MOST_LINES:
            places += [match.start() for match in _LOSS_MARK.finditer(block)]
        if not places:
            return
        block, end = block.replace(b"\r", b"\n"), 0
        for place in sorted(places):
            if place >= end and (end := block.find(b"\n", place) + 1 or len(block) + 1) not in records:
                self._lines += 1
                self._line(clean(block[block.rfind(b"\n", 0, place) + 1 : end]))

    def _line(self, line: str) -> None:
        named = False
        for value in _VALUE.finditer(line):
            words = _NAME.search(line[max(0, value.start() - 80) : value.start()])
            name = _PLACE.sub("", words[0]) if words else "a value"
            term, number = term_of(name), float(value[1])
            if term:
                spoilt = math.isnan(number) or (math.isinf(number) and not _A_BOUND.search(term))
            else:
                spoilt = math.isnan(number) and not _A_SENTENCE.match(line, value.end())
            if spoilt and self._add_not_finite(name, value[1]):
                named = True
            elif spoilt or (term and _A_LOSS.search(term)):
                named = named or spoilt
                self._losses[name] = None
        if not named and _IN_A_LIST.search(line) and not self._add_not_finite("a list", "nan"):
            self._losses["a list"] = None

    def _add_not_finite(self, name: str, printed: str) -> bool:
        if self._options.ignores(name, term_of(name) or name, f"{PRINTED}:{name}"):
            return False
        if len(self._not_finite) <= _MOST_NAMES:
            self._not_finite.setdefault(name, printed)
        return True

    def left_out(self) -> Iterator[LeftOut]:
        if self._losses:
            names = ", ".join(list(self._losses)[:_MOST_NAMES])
            yield LeftOut(f"{self._path}: numbers that it prints outside its step lines, such as {names}", False)
        if self._not_finite:
            found = ", ".join(f"{name} is {printed}" for name, printed in self._not_finite.items())
            flags = " ".join(ignore_flag(f"{PRINTED}:{name}") for name in self._not_finite)
            flags = f"--ignore '{PRINTED}:*'" if len(self._not_finite) > _MOST_NAMES else flags
            yield LeftOut(f"{self._path}: outside its step lines, {found}. If that is harmless, pass {flags}", True)
