"""report.csv: a run's tensors, a folder's runs, or a history's cases by night."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence

from alignment.report.history import Entry
from alignment.report.overview import Overview
from alignment.report.trends import Trends
from alignment.result import Row

Line = Sequence[object]
_MEASURES = ("rel_l2", "rel_max", "limit")
_RUN_COLUMNS = ("compared", "max_error", "module", "cause", "summary", "gate_state", "started", "seconds", "rerun")


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, quoted or not. An apostrophe keeps it text."""
    risky = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
    return f"'{value}" if risky else value


def _tensors(rows: Sequence[Row]) -> Iterator[Line]:
    yield "step", "micro", "phase", "kind", "name", "status", *_MEASURES, "worst_index", "problem", "detail"
    for row in rows:
        step, micro, kind, name = row.key
        worst = None if row.worst_index is None else list(row.worst_index)
        sizes = (getattr(row, measure) for measure in _MEASURES)
        yield step, micro, row.key.phase, kind, name, row.status, *sizes, worst, row.problem, row.detail


def _run(run: Entry | None) -> Line:
    if run is None:
        return [None] * len(_RUN_COLUMNS)
    module, cause = (run.findings[0].name, run.findings[0].cause) if run.findings else (None, None)
    return run.compared, run.max_error, module, cause, run.summary, run.gate_state, run.started, run.seconds, run.rerun


def _runs(runs: Sequence[Entry]) -> Iterator[Line]:
    yield "case", "outcome", *_RUN_COLUMNS
    for run in runs:
        yield run.case, run.outcome, *_run(run)


def _nights(trends: Trends) -> Iterator[Line]:
    yield "night", "case", "outcome", *_RUN_COLUMNS
    for place, night in enumerate(trends.nights):
        for case in sorted(trends.cases, key=lambda case: case.case):
            if (cell := case.cells[place]).outcome != "absent":
                yield night, case.case, cell.outcome, *_run(cell.run)


def render_csv(overview: Overview) -> str:
    if overview.history:
        lines = _nights(overview.history)
    else:
        lines = _tensors(overview.result.rows) if overview.result else _runs(overview.runs)
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, line) for line in lines)
    return text.getvalue()
