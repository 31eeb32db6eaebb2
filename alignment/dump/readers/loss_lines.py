"""One JSON object a step: raw_loss.jsonl, ms-swift's logging.jsonl, and others like them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from alignment.dump.readers.formats import LOSSES
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import EIGHT_DECIMALS, UNKNOWN, BadRecord, Series, as_number, as_step
from alignment.dump.readers.terms import COUNTS, STEP_NAMES, is_loss, term_of
from alignment.dump.readers.text import lines_of
from alignment.errors import AlignError
from alignment.files import parse_json

_SWIFT_STEPS = ("global_step/max_steps", "global_step")
_RECORD = re.compile(
    rf'^[ \t]*\{{(?=.*"[^"\n]*[lL]oss[^"\n]*"\s*:)(?=.*"(?:{"|".join(STEP_NAMES)})"\s*:)', re.MULTILINE
)


def recognise(head: str) -> bool:
    return head.startswith("{") and bool(_RECORD.search(head))


def add_record(series: Series, record: Any, resolution: float) -> None:
    if not isinstance(record, dict):
        raise BadRecord("expected a JSON object")
    name = next((name for name in STEP_NAMES if name in record), None)
    if name is None:
        for key, value in record.items():  # a first record may hold settings, and a last one a summary
            if (term := term_of(key)) and term not in COUNTS and (is_loss(term) or isinstance(value, float)):
                raise BadRecord(f"it has {key}, but no step")
            series.check(None, key, value)
        return
    progress = record[name]
    if isinstance(progress, str) and "/" in progress:  # "3/100"
        progress, _, planned = progress.partition("/")
        series.planned = as_step(planned)
    step, pending = as_step(progress), list(record.items())
    for key, value in pending:
        if isinstance(value, dict):
            pending += [(f"{key}/{inner}", item) for inner, item in value.items()]
        elif key == name:
            continue
        elif series.wants(key):
            series.add(step, key, as_number(value, key, step), resolution)
        else:
            series.check(step, key, value)


def _is_swift(record: Any) -> bool:
    return isinstance(record, dict) and (
        isinstance(record.get("iteration"), str) or any(name in record for name in _SWIFT_STEPS)
    )


@LOSSES.format("JSON lines", rank=30, recognise=lambda head: recognise(head.text))
def read(path: Path, options: ReadOptions) -> Series:
    series = Series(path, "raw_loss.jsonl", options)
    # Trainers' rounded histories have the same keys, so only the name promises raw numbers.
    raw = path.name.startswith("raw_loss")
    resolution = 0.0 if raw else UNKNOWN
    for number, line in enumerate(lines_of(path), 1):
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):  # again, for the message
            record = parse_json(line, f"{path}, line {number}" + ("" if line.endswith("\n") else ": truncated"))
        if not raw and not series.means and _is_swift(record):
            series.format, series.means, resolution = "logging.jsonl", True, EIGHT_DECIMALS
            series.eight_decimals = True
        try:
            add_record(series, record, resolution)
        except BadRecord as error:
            raise AlignError(f"{path}, line {number}: {error}") from None
    return series
