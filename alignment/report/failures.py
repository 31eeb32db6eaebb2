"""The different ways in which a case failed during one stretch of nights, so that none hides behind another."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pydantic import BaseModel

from alignment.report.changes import Change, changes_between
from alignment.report.history import Entry
from alignment.report.wording import blamed
from alignment.result import Finding

Ran = tuple[str, Entry]  # a night's label, and the case's run in it

# What differs between two runs that fail alike: folders, dates, times, addresses, and process and port numbers.
_INCIDENTAL = re.compile(
    r"(?<![\w.])/(?:[^\s/]+/)+|\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d[.,\d]*|0x[0-9a-f]+|\b(?:pid|port)\W{0,3}\d+",
    re.IGNORECASE,
)
_DECIMAL = re.compile(r"(?<![\w.])\d+\.\d+(?:e[+-]?\d+)?(?!\.?\d)")


class Failure(BaseModel):
    """Nights in a row on which a case failed in the same way."""

    first_night: str
    last_night: str
    run: Entry  # of the last of those nights
    since: str | None  # the night on which the case ran before the first of them
    changes: list[Change]  # from that night to the first
    new_findings: list[int] = []  # the places in `run.findings` of those that the failure before did not have

    @property
    def nights(self) -> str:
        same = self.first_night == self.last_night
        return f"on {self.last_night}" if same else f"from {self.first_night} to {self.last_night}"


def changes(before: Entry, after: Entry) -> list[Change]:
    if not before.facts or not after.facts:
        return []
    return changes_between(before.facts, after.facts, crashed="error" in (before.outcome, after.outcome))


def _essence(text: str) -> str:
    """Measured numbers vary in their last digits from one machine to the next, so two digits are kept."""
    return _DECIMAL.sub(lambda number: f"{float(number[0]):.1e}", _INCIDENTAL.sub("", text))


def _identity(finding: Finding) -> tuple[str | None, ...]:
    code = (places[0].code for places in finding.source.values() if places)
    what = finding.audit, finding.phase, finding.name, finding.cause_kind, _essence(finding.cause)
    return *what, *blamed(finding), *code


def _fail_alike(before: Entry, after: Entry) -> bool:
    if before.outcome != after.outcome:
        return False
    if (after.outcome == "error" or not after.findings) and _essence(before.summary) != _essence(after.summary):
        return False
    if before.finding_count is None:  # release 0.1.0 kept ten findings, and did not count the rest
        return list(map(_identity, before.findings)) == list(map(_identity, after.findings[:10]))
    same_count = before.finding_count == after.finding_count
    return same_count and set(map(_identity, before.findings)) == set(map(_identity, after.findings))


def _new_findings(run: Entry, earlier: Sequence[Failure]) -> list[int]:
    """Against the last failure that compared the sides: a crash says nothing about what it would have found."""
    compared = [failure.run for failure in earlier if failure.run.outcome == "failed"]
    if not compared:
        return []
    known = set(map(_identity, compared[-1].findings))
    return [place for place, finding in enumerate(run.findings) if _identity(finding) not in known]


def tell_apart(green: Ran | None, red: Sequence[Ran]) -> list[Failure]:
    """The failures of the nights `red`, the oldest first. `green` is the pass before them."""
    failures: list[Failure] = []
    for before, (night, run) in zip([green, *red], red, strict=False):
        if failures and _fail_alike(failures[-1].run, run):
            failures[-1].last_night, failures[-1].run = night, run
        else:
            since, changed = (before[0], changes(before[1], run)) if before else (None, [])
            failures.append(Failure(first_night=night, last_night=night, run=run, since=since, changes=changed))
    for place, failure in enumerate(failures):
        failure.new_findings = _new_findings(failure.run, failures[:place])
    return failures
