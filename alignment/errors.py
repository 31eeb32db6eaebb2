"""The one exception that users see as a message, and the exit statuses."""

from __future__ import annotations

import difflib
import enum
from collections.abc import Iterable


class AlignError(Exception):
    """Nothing could be compared. The message names the file and the cause, and needs no traceback."""


class ExitStatus(enum.IntEnum):
    ALIGNED = 0
    DIVERGED = 1
    ERROR = 2


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suffix for an error message about `word`; empty when nothing is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"; did you mean {close[0]!r}?" if close else ""
