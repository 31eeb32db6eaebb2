"""One run as one self-contained HTML file."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from pathlib import Path
from typing import Any

from alignment.dump.keys import PHASE_OF_KIND
from alignment.files import encodable
from alignment.folders.directory import logs_in
from alignment.report import plots
from alignment.report.heat import draw_heat
from alignment.report.next_steps import next_steps
from alignment.report.page import write_page
from alignment.report.timeline import draw_timeline
from alignment.report.wording import figure
from alignment.result import Result, Row

MAX_TABLE_ROWS = 200_000  # about 12 MB of page


def _remark(row: Row) -> str:
    worst = f"worst at {list(row.worst_index)}" if row.worst_index and row.status != "rounding" else ""
    return "; ".join(filter(None, (row.problem, row.detail, worst)))


def _texts(row: Row, names: str) -> tuple[str, ...]:
    """The figures are worded here, so that the table rounds them exactly as the findings do."""
    unmeasured = row.error == 0 and math.isnan(plots.height_of(row))
    errors = ("" if unmeasured else figure(value) for value in (row.rel_l2, row.rel_max))
    limit = figure(row.limit) if row.limit else ""
    return row.key.kind, row.key.name, names, row.status, *errors, limit, _remark(row)


def _table(result: Result) -> dict[str, Any]:
    """The data for table.js. Each distinct text is stored once, and rows refer to it by its place."""
    rows = result.rows
    if len(rows) > MAX_TABLE_ROWS:
        kept = heapq.nsmallest(MAX_TABLE_ROWS, range(len(rows)), key=lambda n: -plots.SEVERITY[rows[n].status])
        rows = [rows[place] for place in sorted(kept)]
    names = {name: ", ".join(others) for name, others in result.native_names.items()}
    texts: dict[str, int] = {}
    packed = [
        [
            row.key.step,
            row.key.micro,
            *[texts.setdefault(text, len(texts)) for text in _texts(row, names.get(row.key.name, ""))],
        ]
        for row in rows
    ]
    return {"phases": PHASE_OF_KIND, "severity": plots.SEVERITY, "texts": list(texts), "rows": packed}


def write_run_report(result: Result, run_dir: Path, out: Path, *, variant: str = "", back: str = "") -> None:
    """Write the page `out`. Traces and logs are sought in `run_dir`. `back` names the page that links to this one."""
    statuses = Counter(row.status for row in result.rows)
    of_losses = () if result.command == "audit" else (plots.loss_curves(result), plots.loss_difference(result))
    step_plots = (*of_losses, plots.step_errors(result))
    write_page(
        out,
        "run.html",
        result=result,
        variant=variant,
        back=back,
        directory=encodable(run_dir.absolute()) if result.directory else "",
        logs=logs_in(run_dir) if result.verdict == "error" else [],
        steps=[step for step in next_steps(result) if step.text != result.rerun],
        draw_heat=draw_heat,
        statuses=sorted(statuses.items(), key=lambda item: -plots.SEVERITY[item[0]]),
        modules=plots.module_errors(result),
        step_plots=[plot for plot in step_plots if plot],
        timelines=[draw_timeline(name, run_dir / side.trace) for name, side in result.sides.items() if side.trace],
        table=_table(result),
    )
