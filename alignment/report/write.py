"""The four files of a report."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from alignment.folders.earlier import report_files, set_aside
from alignment.report.history import Entry, Night
from alignment.report.linked_pages import write_linked_pages
from alignment.report.markdown import render_markdown
from alignment.report.overview import Overview
from alignment.report.page import write_page, write_text
from alignment.report.plots import sparkline
from alignment.report.run_page import write_run_report
from alignment.report.runs import Run
from alignment.report.tables import render_csv
from alignment.report.trends import NEWS, analyse
from alignment.result import REPORT_FILE, Result


def _remove_earlier(out: Path) -> None:
    """A kill must not leave some files of this report beside some of the last."""
    for path in reversed(report_files(out)):
        path.unlink()


def _write_data(overview: Overview, out: Path) -> None:
    write_text(out / "report.md", render_markdown(overview))
    write_text(out / "report.json", overview.model_dump_json(indent=1) + "\n")
    write_text(out / "report.csv", render_csv(overview))


def report_run(run: Run, out: Path) -> Overview:
    overview = Overview(runs=[Entry.of(run)], result=run.result)
    _remove_earlier(out)
    write_run_report(run.result, run.directory, out / REPORT_FILE)
    _write_data(overview, out)
    return overview


def report_failure(result: Result, out: Path) -> None:
    """If `out` holds an earlier report, set it aside, and write one that says why there is no new one."""
    if earlier := report_files(out):
        set_aside(out, earlier)
        report_run(Run(out, result, ""), out)


def report_many(runs: Sequence[Run], nights: Sequence[Night], out: Path) -> Overview:
    """A history if there are `nights`, else an overview of `runs`. Each run that it shows also gets a page."""
    if nights:
        overview = Overview(runs=nights[-1].runs, history=analyse(nights))
    else:
        overview = Overview(runs=[Entry.of(run) for run in runs])
    _remove_earlier(out)
    pages = write_linked_pages(overview, runs, out)
    write_page(out / REPORT_FILE, "overview.html", overview=overview, pages=pages, news=NEWS, sparkline=sparkline)
    _write_data(overview, out)
    return overview
