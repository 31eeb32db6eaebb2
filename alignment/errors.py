"""The one exception that users see as a message, and the exit statuses."""

from __future__ import annotations

import difflib
import enum
import re
from collections.abc import Iterable


class AlignError(Exception):
    """Nothing could be compared. The message names the file and the cause, and needs no traceback."""


class ExitStatus(enum.IntEnum):
    ALIGNED = 0
    DIVERGED = 1
    ERROR = 2


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of an error message about `word`. It is empty unless `word` could be a misspelling of a known one."""
    plain = _plain(word)
    allowed = 0 if len(plain) < 3 else 1 if len(plain) < 8 else 2
    near = [each for each in known if each != word and abs(len(_plain(each)) - len(plain)) <= allowed]
    spelt_alike = [each for each in near if _within(plain, _plain(each), allowed) and not _other_word(word, each)]
    best = difflib.get_close_matches(word, spelt_alike, n=1, cutoff=0)
    return f"; did you mean {best[0]!r}?" if best else ""


def _plain(word: str) -> str:
    return re.sub(r"[-_. ]", "", word.lower())


def _other_word(a: str, b: str) -> bool:
    """Whether a short part was replaced, as `min` by `max`. Those are two settings, however long the rest is."""
    ours, theirs = (re.split(r"[-_. ]", each.lower()) for each in (a, b))
    parts = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    return any(max(len(x), len(y)) < 9 and not _within(x, y, 1) for x, y in parts)


def _within(a: str, b: str, slips: int) -> bool:
    """A slip adds, drops or replaces a letter, or swaps two neighbours."""
    same = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    if not (a and b and slips):
        return len(a) + len(b) <= slips
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])] + [(a[2:], b[2:])] * (a[:2] == b[:2][::-1])
    return any(_within(*rest, slips - 1) for rest in rests)
