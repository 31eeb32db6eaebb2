"""Losses in one JSON document: loss.json, trainer_state.json, golden values, or a list of records."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from alignment.dump.readers import golden, loss_lines
from alignment.dump.readers.formats import LOSSES, Head
from alignment.dump.readers.loss_lines import add_record
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import INEXACT, UNKNOWN, BadRecord, Series, as_number, as_step
from alignment.dump.readers.terms import LOSS
from alignment.errors import AlignError
from alignment.files import parse_json, read_text

SCHEMA = "glm52-machine-loss/v1"
COMPLETE_STAGES = ("complete", "completed", "training_complete", "training_callback_complete")

_KEYS = re.compile(
    r'"(?:losses|events|log_history)"\s*:\s*\[|-machine-loss/|"[\w -]*loss"\s*:\s*\{\s*"(?:start_|values)'
)
_RECORDS = re.compile(r'\[\s*\{\s*"(?=.*loss)(?=.*(?:step|iteration)"\s*:)', re.DOTALL)


def recognise(head: str) -> bool:
    return bool(_KEYS.search(head) if head.startswith("{") else _RECORDS.match(head))


def _is_document(head: Head) -> bool:
    """A line of a document may look like a record, and ms-swift's last record holds a whole history."""
    return recognise(head.text) and (recognise(head.text.partition("\n")[0]) or not loss_lines.recognise(head.text))


@LOSSES.format("JSON", rank=20, recognise=_is_document)
def read(path: Path, options: ReadOptions) -> Series | None:
    """None for a document that turns out to hold no losses."""
    data = parse_json(read_text(path), path)
    try:
        if isinstance(data, list):
            return _records(Series(path, "JSON records", options), data, UNKNOWN)
        if "losses" in data or "-machine-loss/" in str(data.get("schema")):
            return _loss_json(path, data, options)
        if "log_history" in data:
            return _trainer_state(path, data, options)
        return golden.read(path, data, options) if golden.recognise(data) else None
    except BadRecord as error:
        raise AlignError(f"{path}: {error}") from None


def _records(series: Series, records: Any, resolution: float) -> Series:
    if not isinstance(records, list):
        raise BadRecord(f"expected a list of records, found {records!r:.40}")
    for record in records:
        add_record(series, record, resolution)
    return series


def _loss_json(path: Path, data: dict[str, Any], options: ReadOptions) -> Series:
    if data.get("schema", SCHEMA) != SCHEMA:
        raise BadRecord(f"schema is {data['schema']!r:.60}; this release reads {SCHEMA!r}")
    if data.get("owning_cli_exit_code"):
        raise BadRecord(f"its trainer failed, with exit status {data['owning_cli_exit_code']!r:.20}")
    if "stage" in data and data["stage"] not in COMPLETE_STAGES:
        raise BadRecord(
            f"it may have been written before training was complete: its stage is {data['stage']!r:.60},"
            f" and none of {', '.join(COMPLETE_STAGES)}"
        )
    steps, losses = data.get("steps"), data.get("losses")
    if not isinstance(steps, list) or not isinstance(losses, list) or len(steps) != len(losses):
        raise BadRecord("`steps` and `losses` must be lists of one length")
    if not steps:
        raise BadRecord("holds no training loss")
    series, declared = Series(path, "loss.json", options), "schema" in data
    resolution = 0.0 if declared and data.get("raw", True) else UNKNOWN
    steps = [as_step(step, first=int(declared)) for step in steps]
    if declared:
        series.promised = range(1, max(steps) + 1)
    for key, values in data.items():  # `events` has each step's other terms, and some writers add lists
        name = LOSS if key == "losses" else re.sub(r"(?<=loss)es$|(?<=norm)s$", "", key)
        if key not in ("steps", "events") and isinstance(values, list) and series.wants(name):
            if len(values) != len(steps):
                raise BadRecord(f"`steps` and `{key}` must be lists of one length")
            for step, value in zip(steps, values, strict=True):
                series.add(step, name, as_number(value, key, step), resolution)
        elif key != "events" and isinstance(values, list | float):
            series.check(None, name, values)
    return _records(series, data.get("events") or [], resolution)


def _trainer_state(path: Path, data: dict[str, Any], options: ReadOptions) -> Series:
    series = Series(path, "trainer_state.json", options)
    series.means, series.planned = True, as_step(data.get("max_steps") or 0) or None
    return _records(series, data["log_history"] or [], INEXACT)
