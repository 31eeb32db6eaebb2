"""The record behind `align report`: some runs and, for a history, what its nights say."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Literal

from pydantic import BaseModel, computed_field

from alignment.errors import ExitStatus
from alignment.report.history import Entry
from alignment.report.titles import variants
from alignment.report.trends import Trends
from alignment.report.wording import Outcome, count
from alignment.result import Result

VERSION = 1


class Overview(BaseModel):
    format: Literal["align-report"] = "align-report"
    version: int = VERSION
    runs: list[Entry]  # of a history: its last night
    result: Result | None = None  # of one run: its whole record
    history: Trends | None = None

    @property
    def tally(self) -> Counter[str]:
        missing = self.history.in_state("missing") if self.history else []
        return Counter([*(entry.outcome for entry in self.runs), *("missing" for _ in missing)])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exit_status(self) -> ExitStatus:
        tally = self.tally
        if tally["error"] or tally["missing"] or not self.runs:
            return ExitStatus.ERROR
        return ExitStatus.DIVERGED if tally["failed"] else ExitStatus.ALIGNED

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.exit_status == ExitStatus.ALIGNED

    @property
    def outcome(self) -> Outcome:
        return "passed" if self.passed else "failed" if self.tally["failed"] else "error"

    @property
    def verdict(self) -> str:
        """An audit compares no two sides, so audits alone make nothing aligned or diverged."""
        if self.outcome == "error":
            return "Incomplete"
        compared = any(entry.command == "run" and entry.outcome == self.outcome for entry in self.runs)
        if self.passed:
            return "Aligned" if compared else "Passed"
        return "Diverged" if compared else "Failed"

    @property
    def subject(self) -> str:
        return self.history.nights[-1] if self.history else count(len(self.runs), "run")

    @property
    def headline(self) -> str:
        endings = [entry.ending for entry in self.worst_first if entry.outcome != "passed"]
        endings += ["missing"] * self.tally["missing"]
        endings += sorted(entry.ending for entry in self.runs if entry.outcome == "passed")
        counts = ", ".join(f"{number} {ending}" for ending, number in Counter(endings).items())
        return f"{counts or 'Nothing ran'}."

    @property
    def worst_first(self) -> list[Entry]:
        return sorted(self.runs, key=lambda entry: ("failed", "error", "passed").index(entry.outcome))

    @property
    def other_failures(self) -> list[Entry]:
        """The failing runs that no regression shows. There, only a night's worst run stands for its case."""
        shown = {item.latest.id for item in self.history.regressions} if self.history else set()
        return [entry for entry in self.worst_first if entry.outcome != "passed" and entry.id not in shown]

    @functools.cached_property
    def variants(self) -> dict[str, str]:
        return variants(self.runs)

    def title(self, entry: Entry) -> str:
        variant = self.variants.get(entry.id)
        return f"{entry.case} ({variant})" if variant else entry.case

    @property
    def untested(self) -> dict[str, str]:
        """Each gap, and the cases that have it."""
        gaps: dict[str, list[str]] = {}
        for entry in self.runs:
            for gap in entry.untested:
                gaps.setdefault(gap, []).append(self.title(entry))
        return {gap: ", ".join(cases) for gap, cases in gaps.items()}
