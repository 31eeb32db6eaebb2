"""A few numbers for each step, which is all that loss files and trainers' logs hold."""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.dump.readers.options import ReadOptions
from alignment.errors import AlignError

LOSS, GRAD_NORM = "loss", "grad_norm"
MAX_STEP = 10**9

_LIKELY_DECIMALS = range(4, 11)  # no trainer prints fewer: shorter numbers have lost only trailing zeros
_KINDS = {LOSS: "loss", GRAD_NORM: "optimizer"}


def as_step(value: Any, where: object) -> int:
    step = as_number(value, where)
    if not (step.is_integer() and 1 <= step <= MAX_STEP):
        raise AlignError(f"{where}: a step is a whole number from 1 to {MAX_STEP:,}, found {value!r:.40}")
    return int(step)


def as_number(value: Any, where: object) -> float:
    """JSON has no NaN, so writers put null or a string in its place."""
    try:
        if not isinstance(value, bool):
            return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise AlignError(f"{where}: expected a number, found {value!r:.40}")


def _all_float32(values: list[float]) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.array_equal(np.asarray(values, np.float32), values, equal_nan=True))


def decimal_resolution(values: list[float]) -> float:
    """For numbers that may have been rounded: they were, if all are short decimals and some are no float32."""
    if _all_float32(values):
        return 0.0
    finite = [value for value in values if math.isfinite(value)]
    return next((10.0**-n for n in _LIKELY_DECIMALS if all(round(value, n) == value for value in finite)), 0.0)


class Series:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.planned: int | None = None  # the run's last step, where the file says
        self._numbers: dict[Key, tuple[float, float]] = {}

    def add(self, step: int, name: str, value: float, resolution: float, where: object) -> None:
        """Several ranks may report a step, but they must agree."""
        known, _ = self._numbers.setdefault(Key(step, None, _KINDS[name], name), (value, resolution))
        if repr(known) != repr(value):
            raise AlignError(f"{where}: step {step} appears twice, with {name} {known} and {value}; is this two runs?")

    def dump(self, options: ReadOptions, *, expected: range | None = None, may_skip: bool = False) -> Dump:
        """`expected` is the steps that the file promises. One that `may_skip` can have a logging interval."""
        steps = sorted(key.step for key in self._numbers if key.name == LOSS)
        if not steps:
            raise AlignError(f"{self.path}: holds no training loss")
        notes = []
        if expected is None:
            interval = self._interval(steps) if may_skip else 1
            expected = range(interval, steps[-1] + 1, interval)
        if expected.step > 1:
            notes.append(f"{self.path} has a loss only every {expected.step} steps")
        present = set(steps)
        if missing := next((step for step in expected if step not in present), None):
            raise AlignError(f"{self.path}: step {missing} is missing")
        if self.planned and steps[-1] < self.planned and not options.steps:
            raise AlignError(
                f"{self.path}: truncated: it ends at step {steps[-1]} of {self.planned};"
                f" if the run was meant to stop there, pass --steps {steps[-1]}"
            )
        # Text has no dtype, and the dtype sets the limit. Rounded digits cannot show more than float32 would.
        single = _all_float32([value for value, resolution in self._numbers.values() if not resolution])
        with np.errstate(over="ignore"):
            tensors = {
                key: Tensor.of(key, np.asarray(value, "f4" if single else "f8"), native=key.name, resolution=resolution)
                for key, (value, resolution) in sorted(self._numbers.items())
            }
        return Dump(self.path, tensors, info={"evidence": "numbers", "notes": notes})

    def _interval(self, steps: list[int]) -> int:
        """Trainers log the first and last steps whatever the interval. A single gap is a lost line, not a pattern."""
        regular = [step for step in steps if step != 1]
        if len(regular) > 2 and regular[-1] == self.planned:
            regular.pop()
        gaps = sum(after - before - 1 for before, after in itertools.pairwise([0, *steps]))
        return regular[0] if len(regular) > 1 and gaps > 1 and not any(s % regular[0] for s in regular) else 1
