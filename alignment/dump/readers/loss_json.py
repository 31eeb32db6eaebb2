"""loss.json: `steps` and their unrounded `losses`."""

from __future__ import annotations

import re
from pathlib import Path

from alignment.dump.model import Dump
from alignment.dump.readers.logs import text_head_of
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import LOSS, Series, as_number, as_step, decimal_resolution
from alignment.errors import AlignError
from alignment.files import read_json_object

SCHEMA = "glm52-machine-loss/v1"


def recognise(path: Path) -> bool:
    head = text_head_of(path)
    return head.startswith("{") and bool(re.search(r'"losses"\s*:\s*\[|-machine-loss/', head))


def read(path: Path, options: ReadOptions) -> Dump:
    data = read_json_object(path)
    if data.get("schema", SCHEMA) != SCHEMA:
        raise AlignError(f"{path}: schema is {data['schema']!r:.60}; this release reads {SCHEMA!r}")
    if data.get("owning_cli_exit_code"):
        raise AlignError(f"{path}: its trainer failed, with exit status {data['owning_cli_exit_code']!r:.20}")
    if not str(data.get("stage") or "complete").endswith("complete") or "incomplete" in str(data.get("stage")):
        raise AlignError(f"{path}: written before training was complete: its stage is {data['stage']!r:.60}")
    steps, losses = data.get("steps"), data.get("losses")
    if not isinstance(steps, list) or not isinstance(losses, list) or len(steps) != len(losses):
        raise AlignError(f"{path}: `steps` and `losses` must be lists of one length")
    values = [as_number(loss, f"{path}: losses") for loss in losses]
    resolution = 0.0 if "schema" in data and data.get("raw", True) else decimal_resolution(values)
    series = Series(path)
    for step, value in zip(steps, values, strict=True):
        series.add(as_step(step, f"{path}: steps"), LOSS, value, resolution, path)
    return series.dump(options)
