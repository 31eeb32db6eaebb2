"""The summaries that Transformers' and PaddleFormers' trainers write at the end, such as eval_results.json."""

from __future__ import annotations

import re
from pathlib import Path

from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import INEXACT, BadRecord, Series, as_number
from alignment.dump.readers.terms import TRAIN_LOSS, is_occasional, term_of
from alignment.errors import AlignError
from alignment.files import parse_json, read_text

_NAME = re.compile(r"(all|train|eval)_results\.json")


def recognise(file: Path) -> bool:
    return bool(_NAME.fullmatch(file.name))


def read(file: Path, logs: list[Series], options: ReadOptions) -> Series:
    """A summary has no step, so its numbers are placed at the last step of the training losses in `logs`."""
    data = parse_json(read_text(file), file)
    if not isinstance(data, dict):
        raise AlignError(f"{file}: expected a JSON object")
    steps = [each for log in logs for key, each in log.steps_by_key().items() if not is_occasional(log.term_of(key))]
    series = Series(file, logs[0].format if logs else "", options)
    for key, value in data.items():
        if not (term := term_of(key)):
            series.check(None, key, value)
        elif not options.ignores(key, term) and series.wants(name := f"final {key}"):
            try:
                number = as_number(value)
            except BadRecord as error:
                raise AlignError(f"{file}: {key}: {error}") from None
            if steps:
                series.add(max(int(each.max()) for each in steps), name, number, INEXACT)
            elif term == TRAIN_LOSS:  # the mean of the losses whose anchors were read
                series.check(None, key, number)
            else:
                raise AlignError(f"{file}: holds {key}, but no log gives the step at which to compare it")
    return series
