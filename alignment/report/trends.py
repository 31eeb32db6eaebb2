"""What a history says: the state of each case, its regressions, and drift that still passes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import pandas as pd
from pydantic import BaseModel, Field

from alignment.report.changes import Change
from alignment.report.failures import Failure, Ran, changes, tell_apart
from alignment.report.history import Entry, Night
from alignment.report.wording import count, figure
from alignment.result import Number

State = Literal["new failure", "still failing", "missing", "fixed", "passing", "retired"]
STATES: tuple[State, ...] = ("new failure", "still failing", "missing", "fixed", "passing", "retired")
NEWS = {  # what the head of a report lists, with what each means
    "new failure": "passed when it last ran, or is new",
    "different failure": "failed when it last ran, and now fails in another way",
    "still failing": "fails as when it last ran",
    "missing": "did not run; run it, or stop expecting it with --retire",
    "fixed": "failed when it last ran, and passes now",
}

SHOWN_NIGHTS = 30  # in the page's grid
DRIFT_WINDOW = 30  # green nights
JUMP = 3.0  # times the median of the window
CREEP_NIGHTS, CREEP = 3, 1.5  # a rise on each of so many nights, by this factor in all


class Cell(BaseModel):
    night: str
    # `absent`: before the case's first night, or after it was retired.
    outcome: Literal["passed", "failed", "error", "missing", "absent"]
    max_error: Number | None = None
    run: Entry | None = Field(default=None, exclude=True)

    @property
    def green_error(self) -> float | None:
        return self.max_error if self.outcome == "passed" else None


class Regression(BaseModel):
    """An unbroken stretch of nights without a pass."""

    case: str
    night: str
    last_green: str | None
    fixed: str | None
    nights: int
    first: Entry
    latest: Entry
    changes: list[Change]  # from the last green night to the first red one
    fix: list[Change]  # from the last red night to the one that fixed it
    failures: list[Failure]  # each way in which it failed, the oldest first


class Drift(BaseModel):
    case: str
    since: str
    what: str
    changes: list[Change]


class CaseHistory(BaseModel):
    case: str
    state: State
    last_ran: str
    cells: list[Cell]  # one for each night
    fails_differently: bool = False  # it is still failing, but not as when it last ran

    @property
    def news(self) -> str:
        return "different failure" if self.fails_differently else self.state


class Trends(BaseModel):
    nights: list[str]
    cases: list[CaseHistory]  # the most urgent first
    regressions: list[Regression]  # open ones first, then those with the newest failure
    drift: list[Drift]

    def in_state(self, state: State) -> list[CaseHistory]:
        return [case for case in self.cases if case.state == state]

    @property
    def shown(self) -> slice:
        """The nights that the page's grid has room for."""
        return slice(-SHOWN_NIGHTS, None)

    @property
    def news(self) -> dict[str, list[CaseHistory]]:
        groups = {word: [case for case in self.cases if case.news == word] for word in NEWS}
        return {word: cases for word, cases in groups.items() if cases}


def _distinct(labels: Sequence[str]) -> list[str]:
    uses = Counter(labels)
    return [label if uses[label] == 1 else f"{label} #{number}" for number, label in enumerate(labels, 1)]


def _grid(nights: Sequence[Night]) -> pd.DataFrame:
    """Cases by night. Where a case ran twice in a night, the worse run stands for it."""
    runs = pd.DataFrame(
        [
            (entry.case, number, ("passed", "error", "failed").index(entry.outcome), entry.max_error, entry)
            for number, night in enumerate(nights)
            for entry in night.runs
        ],
        columns=["case", "night", "severity", "max_error", "entry"],
    )
    worst = runs.sort_values(["severity", "max_error"]).drop_duplicates(["case", "night"], keep="last")
    return worst.pivot(index="case", columns="night", values="entry").reindex(columns=range(len(nights)))


def _cells(case: str, row: pd.Series, nights: Sequence[Night], labels: Sequence[str]) -> Iterator[Cell]:
    expected = False
    for held, night, label in zip(row, nights, labels, strict=True):
        if isinstance(held, Entry):
            expected = True
            yield Cell(night=label, outcome=held.outcome, max_error=held.max_error, run=held)
        else:
            expected = expected and case not in night.retired
            yield Cell(night=label, outcome="missing" if expected else "absent")


def _state(cells: Sequence[Cell]) -> State:
    if cells[-1].run is None:
        return "missing" if cells[-1].outcome == "missing" else "retired"
    earlier = [cell.outcome for cell in cells[:-1] if cell.run]
    was_red = bool(earlier) and earlier[-1] != "passed"
    if cells[-1].outcome == "passed":
        return "fixed" if was_red else "passing"
    return "still failing" if was_red else "new failure"


def _regression(green: Ran | None, red: Sequence[Ran], fixed: Ran | None) -> Regression:
    (night, first), (_, latest) = red[0], red[-1]
    failures = tell_apart(green, red)
    return Regression(
        case=first.case,
        night=night,
        last_green=green[0] if green else None,
        fixed=fixed[0] if fixed else None,
        nights=len(red),
        first=first,
        latest=latest,
        changes=failures[0].changes,
        fix=changes(latest, fixed[1]) if fixed else [],
        failures=failures,
    )


def _regressions(ran: Sequence[Ran]) -> Iterator[Regression]:
    green: Ran | None = None
    red: list[Ran] = []
    for item in ran:
        if item[1].outcome != "passed":
            red.append(item)
            continue
        if red:
            yield _regression(green, red, item)
        green, red = item, []
    if red:
        yield _regression(green, red, None)


def _growth_start(errors: pd.Series) -> int | None:
    """The night to hold the last one against, if the error has jumped or keeps creeping up."""
    *_, latest = errors
    earlier, recent = errors.iloc[:-1], errors.iloc[-CREEP_NIGHTS - 1 :]
    usual = earlier.quantile(0.5, interpolation="lower")
    if latest > 0 and latest >= JUMP * usual:
        return int(earlier.index[earlier <= usual][-1])
    rising = len(recent) > CREEP_NIGHTS and (recent.diff().iloc[1:] > 0).all()
    return int(recent.index[0]) if rising and latest >= CREEP * recent.iloc[0] else None


def _drift(ran: Sequence[Ran]) -> Iterator[Drift]:
    green = [item for item in ran if item[1].outcome == "passed"][-DRIFT_WINDOW - 1 :]
    if len(green) < 2:
        return
    latest = green[-1][1]
    errors = pd.Series([math.nan if entry.max_error is None else entry.max_error for _, entry in green])
    if (start := _growth_start(errors)) is not None:
        night, before = green[start]
        what = f"the largest error grew from {figure(before.max_error)} to {figure(latest.max_error)}"
        yield Drift(case=latest.case, since=night, what=what, changes=changes(before, latest))
    night, before = green[-2]
    if latest.compared < before.compared:
        what = f"it compares {count(latest.compared, 'tensor')}, down from {before.compared:,}"
        yield Drift(case=latest.case, since=night, what=what, changes=changes(before, latest))


def analyse(nights: Sequence[Night]) -> Trends:
    trends = Trends(nights=_distinct([night.label for night in nights]), cases=[], regressions=[], drift=[])
    for case, row in _grid(nights).iterrows():
        cells = list(_cells(str(case), row, nights, trends.nights))
        ran = [(cell.night, cell.run) for cell in cells if cell.run]
        state = _state(cells)
        regressions = list(_regressions(ran)) if state != "retired" else []
        history = CaseHistory(case=str(case), state=state, last_ran=ran[-1][0], cells=cells)
        if state == "still failing":
            history.fails_differently = regressions[-1].failures[-1].first_night == history.last_ran
        trends.cases.append(history)
        trends.regressions += regressions
        trends.drift += _drift(ran) if cells[-1].outcome == "passed" else []
    trends.cases.sort(key=lambda case: (STATES.index(case.state), not case.fails_differently))
    trends.regressions.sort(
        key=lambda item: (item.fixed is not None, -trends.nights.index(item.failures[-1].first_night))
    )
    return trends
