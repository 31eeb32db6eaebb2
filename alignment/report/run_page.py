"""One run as one self-contained HTML file."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alignment.dump.keys import PHASE_OF_KIND
from alignment.report import plots
from alignment.report.heat import draw_heat
from alignment.report.page import write_page
from alignment.report.timeline import draw_timeline
from alignment.result import Result, Row

MAX_TABLE_ROWS = 200_000  # about 12 MB of page


def _short(value: float) -> float | str:
    """As JavaScript's Number() reads it."""
    if math.isnan(value):
        return "NaN"
    rounded = float(f"{value:.2e}")
    return (rounded or 0) if math.isfinite(rounded) else "Infinity"


def _remark(row: Row) -> str:
    worst = f"worst at {list(row.worst_index)}" if row.worst_index and row.status != "rounding" else ""
    return "; ".join(filter(None, (row.problem, row.detail, worst)))


def _table(rows: Sequence[Row]) -> dict[str, Any]:
    """The data for table.js. Each distinct text is stored once, and rows refer to it by its place."""
    if len(rows) > MAX_TABLE_ROWS:
        kept = heapq.nsmallest(MAX_TABLE_ROWS, range(len(rows)), key=lambda n: -plots.SEVERITY[rows[n].status])
        rows = [rows[place] for place in sorted(kept)]
    texts: dict[str, int] = {}
    packed = [
        [
            row.key.step,
            row.key.micro,
            *[texts.setdefault(text, len(texts)) for text in (row.key.kind, row.key.name, row.status, _remark(row))],
            *map(_short, (row.rel_l2, row.rel_max, row.limit)),
        ]
        for row in rows
    ]
    return {"phases": PHASE_OF_KIND, "texts": list(texts), "rows": packed}


def write_run_report(result: Result, run_dir: Path, out: Path) -> None:
    """Write the page `out`. The sides' traces are read from `run_dir`."""
    statuses = Counter(row.status for row in result.rows)
    step_plots = (plots.loss_curves(result), plots.loss_difference(result), plots.step_errors(result))
    write_page(
        out,
        "run.html",
        result=result,
        draw_heat=draw_heat,
        statuses=sorted(statuses.items(), key=lambda item: -plots.SEVERITY[item[0]]),
        modules=plots.module_errors(result),
        step_plots=[plot for plot in step_plots if plot],
        timelines=[draw_timeline(name, run_dir / side.trace) for name, side in result.sides.items() if side.trace],
        table=_table(result.rows),
    )
