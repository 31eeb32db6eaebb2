"""Lines of text for a terminal. Only this module writes escape codes, and it removes those in a user's text first."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, TextIO

Style = Literal["good", "bad", "warning", "strong", "faint"]

_CODES: dict[Style, str] = {"good": "1;32", "bad": "1;31", "warning": "33", "strong": "1", "faint": "2"}
# Control characters, and the Unicode marks that break a line or reverse its direction.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_CONTINUED = "\n" + " " * 10


class Styled(NamedTuple):
    """A line, of which one part has a style."""

    style: Style
    part: str
    after: str = ""
    before: str = ""


Line = str | Styled


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def labelled(label: str, text: str, style: Style = "faint") -> Styled:
    return Styled(style, label, f"{' ' * (8 - len(label))}  {text}")


def join_blocks(blocks: Iterable[Iterable[Line]], *, colour: bool = False) -> str:
    """The blocks, with an empty line between them."""
    texts = ("\n".join(_text(line, colour) for line in block) for block in blocks)
    return "\n\n".join(filter(None, texts))


def _text(line: Line, colour: bool) -> str:
    if isinstance(line, str):
        return _clean(line)
    before, part, after = map(_clean, (line.before, line.part, line.after))
    return f"{before}\x1b[{_CODES[line.style]}m{part}\x1b[0m{after}" if colour else before + part + after


def _clean(text: str) -> str:
    """What follows a line break is indented, so that a name with a line break cannot look like a verdict."""
    return printable(text).replace("\n", _CONTINUED)
