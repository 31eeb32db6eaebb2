"""The numbers that one file logs for each step, kept as columns: a run may have a million steps.

The formats, and how exact their numbers are:

- `loss.json` (`steps`, `losses`, `events`) and `raw_loss.jsonl`: exact.
- Other JSON lines or lists, with `step`, `global_step` or `iteration` and a loss: exact, unless all are short decimals.
- ms-swift's `logging.jsonl`, and PaddleFormers' log: 8 decimals.
- ms-swift's console: 8 decimals unless more are printed, and 4 digits if they are quoted.
- Megatron's log: as printed. Its golden values: 5 decimals.
- `trainer_state.json`, TensorBoard events, and CSV with a step column and a loss column: rounded. CSV may have commas,
  semicolons or tabs, and decimal commas.
"""

from __future__ import annotations

import functools
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.terms import COUNTS, LOSS, LR, MAIN_LOSSES, is_perplexity, term_of

MAX_STEP = 10**9
EIGHT_DECIMALS = 1e-8
# In place of a resolution, where the format does not tell: the numbers are exact unless they look rounded,
UNKNOWN = -1.0
# or they went through float32 or a spreadsheet, and are never exact.
INEXACT = -2.0

_LIKELY_DECIMALS = range(4, 11)  # no trainer prints fewer: shorter numbers have lost only trailing zeros
_NOT_FINITE = frozenset(sign + word for sign in ("", "+", "-") for word in ("nan", "inf", "infinity"))


class BadRecord(ValueError):
    """The caller adds the file and the line."""


def as_number(value: Any, key: str = "", step: int = 0) -> float:
    """JSON has no NaN, so writers put null or a string in its place."""
    try:
        if not isinstance(value, bool):
            return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRecord((f"{key.strip():.60}, step {step}: " if key else "") + f"expected a number, found {value!r:.40}")


def as_step(value: Any, first: int = 0) -> int:
    step = as_number(value)
    if not (step.is_integer() and first <= step <= MAX_STEP):
        raise BadRecord(f"a step is a whole number from {first} to {MAX_STEP:,}, found {value!r:.40}")
    return int(step)


def last_digit(printed: str) -> float:
    """One unit in the last digit of a printed number."""
    digits, _, exponent = printed.lower().partition("e")
    return _unit(exponent, len(digits.partition(".")[2]))


@functools.lru_cache(maxsize=1024)
def _unit(exponent: str, decimals: int) -> float:
    return float(f"1e{int(exponent or 0) - decimals}")


def significant(value: float, digits: int) -> float:
    """The resolution of a number that was rounded to so many significant digits."""
    return 10.0 ** (math.floor(math.log10(abs(value))) + 1 - digits) if value and math.isfinite(value) else 1e-30


def as_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def all_float32(values: np.ndarray) -> bool:
    return bool(np.array_equal(as_float32(values), values, equal_nan=True))


class Column(NamedTuple):
    native: str  # the file's own name for it
    steps: np.ndarray
    values: np.ndarray  # float64
    resolution: np.ndarray  # one unit in the last printed digit; zero for an exact number
    dtype: str = ""  # where the source has one

    def take(self, chosen: np.ndarray) -> Column:
        return self._replace(steps=self.steps[chosen], values=self.values[chosen], resolution=self.resolution[chosen])


class Series:
    def __init__(self, path: Path, format: str, options: ReadOptions) -> None:
        self.path, self.format = path, format
        self.planned: int | None = None  # the run's last step, where the file says
        self.promised: range | None = None  # the steps that the file says it holds
        self.means: bool | None = None  # whether a loss is the mean since the record before it; None if unknown
        self.blank: dict[str, list[int]] = defaultdict(list)  # by key, steps that are either NaN or not logged
        self.doubts: dict[str, str] = {}  # by key, why its agreement would not be enough
        self.not_finite: dict[str, str] = {}  # by key, the first NaN or Inf in a field that is not compared
        self.eight_decimals = False  # whether resolutions include EIGHT_DECIMALS on the format's word alone
        self.notes: list[str] = []
        self.other_fields: list[str] = []
        self.ignored: list[str] = []
        self._options = options
        self._records: dict[str, array[float] | None] = {}  # step, value and resolution, one after the other

    def wants(self, key: str) -> bool:
        """Whether `key` is compared. Those that are not are remembered, to be listed."""
        if key not in self._records:
            term = term_of(key)
            names = (key.strip(), term or "", *([LOSS] if term in MAIN_LOSSES[:2] else []))
            ignored = term is not None and self._options.ignores(*names)
            self._records[key] = array("d") if term and not ignored else None
            if self._records[key] is None:
                (self.ignored if ignored else self.other_fields).append(key.strip())
        return self._records[key] is not None

    def add(self, step: int, key: str, value: float, resolution: float) -> None:
        if (records := self._records.get(key)) is not None:
            records.fromlist([step, value, resolution])
        elif self.wants(key):
            self.add(step, key, value, resolution)

    def check(self, step: int | None, key: str, value: Any) -> None:
        """Remember a NaN or Inf in a field that is not compared. `value` is printed text, or any JSON value."""
        if isinstance(value, str):
            if value.strip(" '}\n").lower() not in _NOT_FINITE:
                return
        elif not isinstance(value, float) or math.isfinite(value):
            pending = [value] if isinstance(value, list | dict) else []
            for each in pending:
                for item in each.values() if isinstance(each, dict) else each:
                    pending.append(item) if isinstance(item, list | dict) else self.check(step, key, item)
            return
        if not self._options.ignores(key := key.strip(), term_of(key) or key):
            self.not_finite.setdefault(key, f"{key} is NaN or Inf" + ("" if step is None else f" at step {step}"))

    def __bool__(self) -> bool:
        return any(self._records.values()) or bool(self.blank or self.ignored)

    def steps_by_key(self) -> dict[str, np.ndarray]:
        return {key: np.array(records[::3], np.int64) for key, records in self._records.items() if records}

    def term_of(self, key: str) -> str:
        """As `terms.term_of`, but the file's main loss is `loss`."""
        held = {term_of(each) for each, records in self._records.items() if records or each in self.blank}
        main = next((term for term in MAIN_LOSSES if term in held), LOSS)
        return LOSS if (term := term_of(key)) == main else term or key

    def columns(self) -> list[tuple[str, Column]]:
        """By term, in the order of the file. Two keys may be the same term."""
        columns = []
        for key, records in self._records.items():
            if records:
                steps, values, resolution = np.array(records).reshape(-1, 3).T
                term = self.term_of(key)
                if term in COUNTS:
                    resolution[:] = 0
                elif self.eight_decimals:
                    _allow_more_decimals(values, resolution)
                for marker in (UNKNOWN, INEXACT):
                    if (open_ := resolution == marker).any():
                        resolution[open_] = _guess_resolution(term, values[open_], exact=marker == UNKNOWN)
                if is_perplexity(key):
                    _take_logarithm(values, resolution)
                columns.append((term, Column(key.strip(), steps.astype(np.int64), values, resolution)))
        return columns


def _allow_more_decimals(values: np.ndarray, resolution: np.ndarray) -> None:
    """If any number has more than 8 decimals, the trainer does not round this term to 8."""
    finite = values[np.abs(values) < 1e7]
    if (np.round(finite, 8) != finite).any():
        assumed = resolution >= EIGHT_DECIMALS
        resolution[assumed] -= EIGHT_DECIMALS
        resolution[assumed] += np.fmin(EIGHT_DECIMALS, np.abs(values[assumed]) * 2.0**-23 + 1e-45)


def _take_logarithm(values: np.ndarray, resolution: np.ndarray) -> None:
    """The perplexity may have been a float32 number, so its logarithm is not exact."""
    positive = values > 0
    resolution[positive] = resolution[positive] / values[positive] + 2.0**-23
    values[positive] = np.log(values[positive])


def _guess_resolution(term: str, values: np.ndarray, *, exact: bool) -> float | np.ndarray:
    """Numbers were rounded if all are short decimals. A learning rate is a short decimal without any rounding."""
    if exact and (term == LR or all_float32(values)):
        return 0.0
    finite = values[np.isfinite(values) & (np.abs(values) < 1e15)]
    least = 0.0 if exact else np.nan_to_num(np.abs(values), nan=0, posinf=0) * 2.0**-23 + 1e-45
    for decimals in _LIKELY_DECIMALS if term != LR else [8]:  # ms-swift rounds even the rate to 8 decimals
        short = np.round(finite, decimals)
        if ((short == finite) if exact else (short == finite) | (as_float32(short) == finite)).all():
            # A small term such as 1e-05 is short by itself, and must not pass against 2e-05.
            most = math.inf if term == LOSS else 1e-3 * np.abs(finite).max(initial=0)
            return np.maximum(min(10.0**-decimals, most), least)
    return least
