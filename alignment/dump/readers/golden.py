"""The golden values of Megatron-LM's functional tests."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import BadRecord, Series, as_number, as_step
from alignment.dump.readers.terms import term_of

_RESOLUTION = 1e-5
_RANGE = ("start_step", "end_step", "step_interval")


def recognise(data: dict[str, Any]) -> bool:
    return any(term_of(metric) and isinstance(entry, dict) for metric, entry in data.items())


def read(path: Path, data: dict[str, Any], options: ReadOptions) -> Series:
    series = Series(path, "golden values", options)
    series.means = False
    for metric in sorted(filter(series.wants, data), key=lambda name: name == "lm loss"):  # whose range counts
        entry = data[metric]
        if not isinstance(entry, dict) or not isinstance(entry.get("values"), dict | list):
            raise BadRecord(f"{metric!r} must hold `values`: an object from step to number, or a list")
        for step, value in _by_step(series, entry):
            if value == "nan":  # a real NaN may be written so, and a step that was not logged is
                series.blank[metric].append(step)
            else:
                series.add(step, metric, as_number(value, metric, step), _RESOLUTION)
    for metric, entry in data.items():
        if not term_of(metric) and isinstance(entry, dict) and isinstance(values := entry.get("values"), dict | list):
            numbers = values.values() if isinstance(values, dict) else values
            series.check(None, metric, [each for each in numbers if each != "nan"])  # as the first timing always is
    return series


def _by_step(series: Series, entry: dict[str, Any]) -> list[tuple[int, Any]]:
    values = entry["values"]
    if not set(_RANGE) <= entry.keys():
        if isinstance(values, list):
            raise BadRecord(f"a list of `values` needs {', '.join(_RANGE)}")
    else:
        start, end, interval = (as_step(entry[key] or 0) for key in _RANGE)
        interval, series.planned = interval or 1, end
        if isinstance(values, list):  # every few of all logged values; `start_step` counts from 0
            series.promised = steps = range(start + 1, end + 1, interval)
            if len(values) != len(steps):
                raise BadRecord(f"it has {len(values)} values, and its steps and interval describe {len(steps)}")
            return list(zip(steps, values, strict=True))
        start = start or 1  # the first step is logged, and then the multiples of the interval
        series.promised = range(start + -start % interval, end + 1, interval)
    return [(as_step(step), value) for step, value in values.items()]
