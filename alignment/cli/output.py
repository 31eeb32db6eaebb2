"""Printing results and messages, in any locale."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import io
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from alignment.report.styling import wants_colour

if TYPE_CHECKING:
    from alignment.result import Result

_HANDLERS = {"strict": "align-escape", "surrogateescape": "align-escape-or-bytes"}


def add_verbose_argument(parser: argparse.ArgumentParser) -> None:
    text = "also print the routine notes, the recipe keys that align changed, and the source check"
    parser.add_argument("-v", "--verbose", action="store_true", help=text)


def print_result(result: Result, *, as_json: bool = False, verbose: bool = False) -> None:
    """An error goes to standard error as text, also beside the JSON."""
    from alignment.report.terminal import render  # `align --help` starts faster without this

    if as_json:
        print(result.model_dump_json())
    if result.error or not as_json:
        stream = sys.stderr if result.error else sys.stdout
        print(render(result, verbose=verbose, colour=wants_colour(stream)), file=stream)


def _escape(error: UnicodeError) -> tuple[str, int]:
    """JSON's escapes, so that `--json` stays valid and keeps its values."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start])[1:-1], error.start + 1


def _escape_or_bytes(error: UnicodeError) -> tuple[str | bytes, int]:
    """A file name that the locale could not decode is printed as it was typed."""
    assert isinstance(error, UnicodeEncodeError)
    if "\udc80" <= (character := error.object[error.start]) <= "\udcff":
        return character.encode(errors="surrogateescape"), error.start + 1
    return _escape(error)


@contextlib.contextmanager
def escaping_output() -> Iterator[None]:
    """Standard output escapes each character that its encoding lacks. Standard error always does."""
    codecs.register_error(_HANDLERS["strict"], _escape)
    codecs.register_error(_HANDLERS["surrogateescape"], _escape_or_bytes)
    stream = sys.stdout
    if not isinstance(stream, io.TextIOWrapper):
        yield
        return
    before = stream.errors
    stream.reconfigure(errors=_HANDLERS.get(before or "", _HANDLERS["strict"]))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # it flushes, and the command has already reported that failure
            stream.reconfigure(errors=before)
