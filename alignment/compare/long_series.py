"""Logs of very many steps. All numbers are sorted at once, and only those that can decide the verdict get a row."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from alignment.compare.limits import Limit
from alignment.dump.dtypes import roundoff
from alignment.dump.model import Dump
from alignment.dump.scalars import Scalars, ScalarTensors
from alignment.result import Result

ROWS_KEPT = 200  # of each term: the first so many of each status, and the worst so many
_BITWISE, _ROUNDING, _DIVERGED = range(3)


@dataclass
class Shortened:
    a: Dump
    b: Dump
    omitted: dict[str, list[int]]  # by term, how many numbers of each status have no row
    losses: list[dict[int, float]]  # of each side, whole

    def complete(self, result: Result, waived: list[str]) -> None:
        """Add the values that got no row to the result's counts. Each status of a term keeps at least one row."""
        if not (total := sum(map(sum, self.omitted.values()))):
            return
        result.compared += total
        result.differing += sum(counts[_DIVERGED] for counts in self.omitted.values())
        for name, counts in self.omitted.items():
            if result.accepted and any(fnmatchcase(name, pattern) for pattern in waived):
                result.accepted_tensors += counts[_ROUNDING]
        for side, losses in zip(result.sides.values(), self.losses, strict=False):
            side.losses = losses
        result.notes.append(
            f"all {result.compared:,} values were compared, but the table of tensors lists only {len(result.rows):,},"
            " among them the first and the worst"
        )


def shorten(a: Dump, b: Dump, limit: Limit) -> Shortened:
    """Keep only the logged numbers that can decide the verdict. Other dumps are returned as they are.

    The reader of anchors has already left out identical lines.
    """
    ours, theirs = a.tensors, b.tensors
    if not (isinstance(ours, ScalarTensors) and isinstance(theirs, ScalarTensors)):
        identical = a.info.get("identical_without_rows", 0) if a.format.startswith("anchor log") else 0
        return Shortened(a, b, {"anchors": [identical, 0, 0]}, [])
    kept, omitted = [dict(ours.columns), dict(theirs.columns)], {}
    for name, one in ours.columns.items():
        if (other := theirs.columns.get(name)) and np.array_equal(one.steps, other.steps):
            key = next(one.keys())
            chosen, omitted[name] = _choose(one, other, limit(ours[key], theirs[key]))
            kept[0][name], kept[1][name] = one.take(chosen), other.take(chosen)
    first, second = (dict(ScalarTensors(list(columns.values()))) for columns in kept)
    return Shortened(replace(a, tensors=first), replace(b, tensors=second), omitted, [_losses(ours), _losses(theirs)])


def _losses(tensors: ScalarTensors) -> dict[int, float]:
    if not (column := tensors.columns.get("loss")):
        return {}
    return dict(zip(column.steps[column.logged].tolist(), column.values[column.logged].tolist(), strict=True))


def _choose(a: Scalars, b: Scalars, limit: float) -> tuple[np.ndarray, list[int]]:
    """The rules of `values.judge_values` for single numbers. They choose and count rows; it still gives the verdict."""
    x, y = a.values, b.values
    printed = (a.resolution > 0) | (b.resolution > 0)
    spoilt = ~(np.isfinite(x) & np.isfinite(y) & a.logged & b.logged)
    with np.errstate(all="ignore"):
        gap, scale = np.abs(x - y), np.abs(x)
        parsing = 2 * max(roundoff(a.dtype), roundoff(b.dtype)) * (scale + gap)
        slack = np.where(printed, (a.resolution + b.resolution) / 2 + parsing, 0)
        error, excess = (np.where(spoilt | (gap == 0), -np.inf, each / scale) for each in (gap, gap - slack))
    identical = (x.view(np.int64) == y.view(np.int64)) & ~printed & (a.dtype == b.dtype)
    status = np.where(spoilt | (excess > limit), _DIVERGED, np.where(identical, _BITWISE, _ROUNDING))
    chosen = np.zeros(len(x), bool)
    for group in (spoilt, printed, *(status == each for each in (_BITWISE, _ROUNDING, _DIVERGED))):
        chosen[np.flatnonzero(group)[:ROWS_KEPT]] = True
    for size in (error, excess):
        chosen[np.argsort(size)[-ROWS_KEPT:]] = True
    return chosen, np.bincount(status[~chosen], minlength=3).tolist()
