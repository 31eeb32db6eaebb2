"""When a command fails before it starts, the result of an earlier command must not be taken for its own.

The command line may itself be what is wrong, so it is read here word by word, and never refused.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from alignment.files import encodable
from alignment.folders.directory import (
    DEFAULT_ROOT,
    LATEST,
    DirectoryInUseError,
    failure,
    record_failure,
    result_directory,
)
from alignment.folders.earlier import holds_result
from alignment.launch.agents.redact import Redactor
from alignment.locations import AUDIT_SUFFIX, RECIPES
from alignment.result import RESULT_FILE, RUN_MARK

# Every NAME=VALUE in a word, also inside `--env=NAME=VALUE`. A message may quote it, and is saved.
_ASSIGNMENT = re.compile(r"(\w+)=(?=(.*))", re.DOTALL)


class Attempt:
    """One call of a command that leaves a result or a report, and the places where it would leave it."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._command = argv[0]
        self._redact = Redactor(os.environ, *(dict(_ASSIGNMENT.findall(word)) for word in argv))
        self._typed = encodable(shlex.join(["align", *map(self._redact, argv)]))
        parser = argparse.ArgumentParser()
        importlib.import_module(f"alignment.cli.{self._command}").add_arguments(parser)
        words, flags = _read(argv[1:], parser)
        self._out: Path | None = Path(flags["--out"]) if flags.get("--out") else parser.get_default("out")
        cases = [] if self._command in ("diff", "report") else list(map(_case_name, words))
        cases = [RECIPES] if self._command in ("run", "audit") and len(cases) == 2 else cases
        cases = [case + AUDIT_SUFFIX for case in cases] if self._command == "audit" else cases
        places = {DEFAULT_ROOT / case / LATEST: case for case in cases if case not in ("", "..")}
        if self._out:
            places = {self._out: next(iter(cases), "")}
        self._places = {} if "--dry-run" in flags else places
        self._before = {place: _state(place) for place in self._places}

    def record_failure(self, message: str) -> None:
        """Put an error in the place of each earlier result. A run that has started since speaks for itself."""
        for place, case in self._places.items():
            if self._command == "report" or _state(place) == self._before[place]:
                with contextlib.suppress(DirectoryInUseError):
                    self._replace_result(place, case, self._redact(message))

    def _replace_result(self, place: Path, case: str, message: str) -> None:
        if self._command == "report":
            from alignment.report.write import report_failure  # `align diff` starts faster without this

            report_failure(failure("align report", message), place)
        elif self._command == "diff":
            if holds_result(place):
                with result_directory(place):
                    failure("", message, place, rerun=self._typed).save(place)
        elif holds_result(place) or (place / RUN_MARK).exists() or (not self._out and _has_runs(place.parent)):
            record_failure(case, message, self._out, rerun=self._typed)


def _read(argv: Sequence[str], parser: argparse.ArgumentParser) -> tuple[list[str], dict[str, str]]:
    """The positional words, and the last value of each flag that `parser` knows."""
    takes_value = {flag: action.nargs != 0 for action in parser._actions for flag in action.option_strings}
    words: list[str] = []
    flags: dict[str, str] = {}
    waiting = None
    for word in argv:
        if word.startswith("--"):
            given, equals, value = word.partition("=")
            meant = [given] if given in takes_value else [flag for flag in takes_value if flag.startswith(given)]
            waiting = None
            if len(meant) == 1:
                flags[meant[0]] = value
                waiting = meant[0] if takes_value[meant[0]] and not equals else None
        elif waiting:
            flags[waiting], waiting = word, None
        else:
            words.append(word)
    return words, flags


def _case_name(word: str) -> str:
    is_path = os.sep in word or word.endswith((".yaml", ".yml")) or os.path.isfile(word)  # noqa: PTH113 (never raises)
    return Path(word).stem if is_path else word


def _has_runs(folder: Path) -> bool:
    return any(map(holds_result, folder.glob("*")))


def _state(place: Path) -> list[tuple[int, int] | None]:
    """Changes whenever a command takes the place, since that replaces one of these files."""
    states: list[tuple[int, int] | None] = []
    for name in (RUN_MARK, RESULT_FILE):
        try:
            stat = (place / name).stat()
            states.append((stat.st_ino, stat.st_mtime_ns))
        except (OSError, ValueError):
            states.append(None)
    return states
