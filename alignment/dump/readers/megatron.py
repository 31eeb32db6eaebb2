"""Megatron-LM's training log, and the golden values of its functional tests."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

from alignment.dump.model import Dump
from alignment.dump.readers.logs import NUMBER, last_digit, lines_of, log_files, mentions, text_head_of
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import GRAD_NORM, LOSS, Series, as_number, as_step
from alignment.errors import AlignError
from alignment.files import read_json_object

_ITERATION = re.compile(r"iteration\s+(\d+)\s*/\s*(\d+)\s*\|")
# The closing bar shows that the number was not cut short.
_FIELDS = {
    LOSS: re.compile(rf"(?:^|\|)\s*lm loss:\s*({NUMBER})\s*\|", re.ASCII),
    GRAD_NORM: re.compile(rf"(?:^|\|)\s*grad norm:\s*({NUMBER})\s*\|", re.ASCII),
}
_GOLDEN_NAMES = {"lm loss": LOSS, "grad-norm": GRAD_NORM}
_GOLDEN_RESOLUTION = 1e-5


def recognise_log(path: Path) -> bool:
    return mentions(path, _ITERATION)


def read_log(path: Path, options: ReadOptions) -> Dump:
    series = Series(path)
    for file in log_files(path):
        for number, line in lines_of(file):
            parts, where = _ITERATION.split(line)[1:], f"{file}, line {number}"
            for step, planned, fields in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
                series.planned = as_step(planned, where)
                _add_fields(series, as_step(step, where), fields, where)
    return series.dump(options, may_skip=True)


def _add_fields(series: Series, step: int, fields: str, where: str) -> None:
    found = {name: match[1] for name, pattern in _FIELDS.items() if (match := pattern.search(fields))}
    if LOSS not in found and ("lm loss" in fields or not fields.rstrip().endswith("|")):
        raise AlignError(f"{where}: the line of iteration {step} is truncated or garbled")
    # Megatron leaves the loss out of the line when it is NaN.
    for name, printed in ({LOSS: "nan"} | found).items():
        value = float(printed)
        series.add(step, name, value, last_digit(printed) if math.isfinite(value) else 0.0, where)


def recognise_golden(path: Path) -> bool:
    head = text_head_of(path)
    return head.startswith("{") and bool(re.search(r'"lm loss"\s*:\s*\{', head))


def read_golden(path: Path, options: ReadOptions) -> Dump:
    data, series = read_json_object(path), Series(path)
    for metric, name in _GOLDEN_NAMES.items():
        entry = data.get(metric, {"values": {}})
        if not isinstance(entry, dict) or not isinstance(entry.get("values"), dict):
            raise AlignError(f"{path}: {metric!r} must hold `values`, an object from step to number")
        for step, value in entry["values"].items():
            where = f"{path}: {metric}, step {step:.20}"
            series.add(as_step(step, where), name, as_number(value, where), _GOLDEN_RESOLUTION, where)
    return series.dump(options, expected=_promised_steps(data.get("lm loss", {}), path), may_skip=True)


def _promised_steps(entry: dict[str, Any], path: Path) -> range | None:
    """The first step, and then the multiples of the interval."""
    if not {"start_step", "end_step", "step_interval"} <= entry.keys():
        return None
    start, end, interval = (as_step(entry[key] or 1, path) for key in ("start_step", "end_step", "step_interval"))
    return range(start + -start % interval, end + 1, interval)
