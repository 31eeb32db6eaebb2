"""One JSON object a step: raw_loss.jsonl, and ms-swift's logging.jsonl."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignment.dump.model import Dump
from alignment.dump.readers.logs import lines_of, text_head_of
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import GRAD_NORM, LOSS, Series, as_number, as_step, decimal_resolution
from alignment.errors import AlignError
from alignment.files import parse_json

_SWIFT_RESOLUTION = 1e-8
_SWIFT_PROGRESS = ("iteration", "global_step/max_steps")  # "3/100", from `megatron sft` and from `swift sft`


def _starts_with_records(path: Path, keys: str) -> bool:
    head = text_head_of(path)
    return head.startswith("{") and bool(re.search(rf'^[ \t]*\{{(?=.*"loss"\s*:)(?=.*{keys})', head, re.MULTILINE))


def recognise_swift(path: Path) -> bool:
    return _starts_with_records(path, rf'"({"|".join(_SWIFT_PROGRESS)})"\s*:\s*"')


def recognise_raw(path: Path) -> bool:
    return _starts_with_records(path, r'"step"\s*:') and not recognise_swift(path)


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The lines that report a training loss. Others hold evaluations and summaries."""
    for number, line in lines_of(path):
        if line.strip():
            where = f"{path}, line {number}"
            record = parse_json(line, where if line.endswith("\n") else f"{where}: truncated")
            if not isinstance(record, dict):
                raise AlignError(f"{where}: expected a JSON object")
            if LOSS in record:
                yield where, record


def read_swift(path: Path, options: ReadOptions) -> Dump:
    series = Series(path)
    for where, record in _records(path):
        progress = next((record[key] for key in _SWIFT_PROGRESS if key in record), "")
        step, _, planned = str(progress).partition("/")
        series.planned = as_step(planned, where)
        for name in (LOSS, GRAD_NORM):
            if name in record:
                series.add(as_step(step, where), name, as_number(record[name], where), _SWIFT_RESOLUTION, where)
    return series.dump(options, may_skip=True)


def read_raw(path: Path, options: ReadOptions) -> Dump:
    rows = [(as_step(row.get("step"), where), as_number(row[LOSS], where), where) for where, row in _records(path)]
    # Trainers' rounded histories have the same two keys, so only the name promises raw numbers.
    resolution = 0.0 if path.name.startswith("raw_loss") else decimal_resolution([value for _, value, _ in rows])
    series = Series(path)
    for step, value, where in rows:
        series.add(step, LOSS, value, resolution, where)
    return series.dump(options)
