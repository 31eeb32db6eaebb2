"""A history on disk: one small JSON file for each night, written once and never changed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field

from alignment.errors import AlignError, did_you_mean
from alignment.files import encodable, read_json_object, write_atomic
from alignment.folders.directory import logs_in
from alignment.report import wording
from alignment.report.changes import Facts, facts_of
from alignment.report.runs import Run
from alignment.result import Command, Finding, Number
from alignment.validation import validate

VERSION = 1
MAX_FINDINGS = 50
MAX_MESSAGE = 2000
_NIGHT_FILE = re.compile(r"night-(\d+)\.json")
_ENDINGS = {
    "run": {"passed": "passed", "failed": "diverged", "error": "could not be compared"},
    "audit": {"passed": "passed an audit", "failed": "failed an audit", "error": "could not be audited"},
}


class Entry(BaseModel):
    """What a history keeps of one run."""

    id: str = Field(pattern=r"^[\w:.-]*$")  # it names the run's page
    case: str
    command: Command = "run"
    outcome: wording.Outcome
    verdict: str  # as the report words it
    summary: str
    compared: int = 0
    max_error: Number | None = None
    findings: list[Finding] = []  # the first few, without heat maps and excerpts
    finding_count: int | None = None  # of all; release 0.1.0 did not record it, nor `cwd`, `directory` and `logs`
    untested: list[str] = []
    gate_state: str = "probe"
    started: str = ""
    seconds: float = 0.0
    rerun: str = ""
    cwd: str = ""
    directory: str = ""  # where the run was when it was added
    logs: list[str] = []  # of a run in error, within its directory
    facts: Facts = {}

    @property
    def figures(self) -> tuple[str, str, str]:
        """For a table: compared, largest error, seconds."""
        error = "" if self.max_error is None else wording.figure(self.max_error)
        return f"{self.compared:,}", error, f"{self.seconds:.0f}"

    @property
    def ending(self) -> str:
        """What became of it, in words that can follow a number or a case's name."""
        if self.verdict == wording.RUNNING:
            return self.verdict.lower()
        return _ENDINGS[self.command][self.outcome]

    @property
    def findings_left_out(self) -> int:
        return (self.finding_count or len(self.findings)) - len(self.findings)

    @classmethod
    def of(cls, run: Run) -> Entry:
        result = run.result
        details = (check.detail for check in wording.checks_to_name(result) if not check.passed)
        failed = ["Failed: " + detail.replace("\n", ". ") + "." for detail in details if detail]
        return cls(
            id=run.id,
            case=result.case,
            command=result.command,
            outcome=wording.outcome(result),
            verdict=wording.verdict_word(result),
            summary=" ".join([wording.clip(result.error or wording.headline(result), MAX_MESSAGE), *failed]),
            compared=result.compared,
            max_error=result.max_error,
            findings=[
                finding.model_copy(update={"heat_map": None, "excerpts": {}})
                for finding in result.findings[:MAX_FINDINGS]
            ],
            finding_count=len(result.findings),
            untested=result.untested,
            gate_state=result.gate_state.state,
            started=result.started,
            seconds=result.seconds,
            rerun=result.rerun,
            cwd=result.cwd,
            directory=encodable(run.directory.absolute()),
            logs=logs_in(run.directory) if result.verdict == "error" else [],
            facts=facts_of(result),
        )


class Night(BaseModel):
    format: Literal["align-night"] = "align-night"
    version: int = VERSION
    label: str
    added: str  # ISO 8601, UTC
    retired: list[str] = []  # cases that are no longer expected, from this night on
    runs: list[Entry]


def night_files(folder: Path) -> dict[int, Path]:
    matches = ((_NIGHT_FILE.fullmatch(path.name), path) for path in folder.glob("night-*.json"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _read_night(path: Path) -> Night:
    data = read_json_object(path)
    if data.get("format") != "align-night" or data.get("version") != VERSION:
        raise AlignError(f"{path}: not a night of format version {VERSION}")
    return validate(Night, data, path)


def read_history(folder: Path) -> list[Night]:
    return [_read_night(path) for path in night_files(folder).values()]


def _check_retired(retired: Sequence[str], nights: Sequence[Night], tonight: Sequence[Entry]) -> None:
    known = {entry.case for night in nights for entry in night.runs}
    for case in retired:
        if case not in known:
            raise AlignError(f"--retire {case}: the history has no such case{did_you_mean(case, known)}")
        if any(entry.case == case for entry in tonight):
            raise AlignError(f"--retire {case}: the case is among the runs being added")


def _unseen(runs: Sequence[Run], nights: Sequence[Night]) -> list[Entry]:
    """Last night's pass says nothing about tonight, so a run counts only if it is new and none newer is on record."""
    entries = [entry for night in nights for entry in night.runs]
    recorded = {entry.id for entry in entries}
    newest = {entry.case: entry.started for entry in entries}
    unseen = (Entry.of(run) for run in runs if run.id not in recorded)
    return [entry for entry in unseen if entry.outcome != "passed" or entry.started >= newest.get(entry.case, "")]


def add_night(folder: Path, runs: Sequence[Run], label: str | None = None, retired: Sequence[str] = ()) -> list[Entry]:
    """Record `runs` as the next night, and return those that counted. With nothing new, every case is missing."""
    now = datetime.now(timezone.utc)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        nights = read_history(folder)
        night = Night(
            label=label or now.date().isoformat(),
            added=now.isoformat(timespec="seconds"),
            retired=list(retired),
            runs=_unseen(runs, nights),
        )
        _check_retired(retired, nights, night.runs)
        number = max(night_files(folder), default=0) + 1
        write_atomic(folder / f"night-{number:05}.json", night.model_dump_json(indent=1, exclude_none=True) + "\n")
    return night.runs
