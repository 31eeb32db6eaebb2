"""The page of each run that an overview or a history links to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from alignment.errors import AlignError
from alignment.report.history import Entry
from alignment.report.overview import Overview
from alignment.report.page import write_page
from alignment.report.run_page import write_run_report
from alignment.report.runs import Run, read_run


def _shown(overview: Overview) -> Iterator[Entry]:
    yield from overview.runs
    if history := overview.history:
        yield from (cell.run for case in history.cases for cell in case.cells[history.shown] if cell.run)
        yield from (failure.run for item in history.regressions if not item.fixed for failure in item.failures)


def _still_there(entry: Entry) -> Run | None:
    """Its directory may be gone, or may hold a later run by now."""
    with contextlib.suppress(AlignError, OSError):
        if entry.directory and (run := read_run(Path(entry.directory))).id == entry.id:
            return run
    return None


def write_linked_pages(overview: Overview, runs: Sequence[Run], out: Path) -> dict[str, str]:
    """Returns each page's address in `out`, by its run's id.

    A run of an earlier night keeps the page that it has. With neither a page nor its directory, it gets a short page
    of what the history holds.
    """
    at_hand, pages = {run.id: run for run in runs}, {}
    back = "the history" if overview.history else "all runs"
    for entry in {entry.id: entry for entry in _shown(overview)}.values():
        page, variant = f"runs/{entry.id}.html", overview.variants.get(entry.id, "")
        written = (out / page).exists()
        if run := at_hand.get(entry.id) or (None if written else _still_there(entry)):
            write_run_report(run.result, run.directory, out / page, variant=variant, back=back)
        elif not written:
            page = f"runs/{entry.id}-summary.html"
            write_page(out / page, "summary.html", run=entry, variant=variant, back=back)
        pages[entry.id] = page
    return pages
