"""Each module's class and where it is defined, by the framework's own name of the module. A dump may hold these."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from alignment.errors import AlignError
from alignment.files import read_json_object, write_atomic

MODEL, OPTIMIZER = "", "(optimizer)"


class Definition(NamedTuple):
    name: str
    file: str
    line: int  # of its `forward` or `step`; 0 if that is not Python


def _file(dump: Path, rank: int) -> Path:
    return dump / f"classes.rank{rank}.json"


def write_classes(dump: Path, rank: int, classes: Mapping[str, Definition]) -> None:
    write_atomic(_file(dump, rank), json.dumps(classes))


def read_classes(dump: Path, rank: int) -> dict[str, Definition]:
    """Empty for a dump of an earlier release, or of another tool."""
    try:
        listed = read_json_object(_file(dump, rank)).items()
        return {native: Definition(str(name), str(file), int(line)) for native, (name, file, line) in listed}
    except (AlignError, ValueError, TypeError, OverflowError):
        return {}
