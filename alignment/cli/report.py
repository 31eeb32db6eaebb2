"""`align report`: render a run, a folder of runs or a history."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from alignment.errors import AlignError
from alignment.report.history import add_night, night_files, read_history
from alignment.report.overview import Overview
from alignment.report.runs import Run, find_runs, read_run
from alignment.report.styling import Styled, join_blocks, wants_colour
from alignment.report.wording import count
from alignment.report.write import report_many, report_run
from alignment.result import REPORT_FILE, RESULT_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", type=Path, help="a run, a folder of runs, or a history")
    parser.add_argument("--out", metavar="DIR", type=Path, default=Path("report"), help="default: report")
    parser.add_argument("--history", metavar="DIR", type=Path, help="add the runs to it as one night, and render it")
    parser.add_argument("--label", metavar="TEXT", help="the name of that night; default: today's date in UTC")
    parser.add_argument(
        "--retire", metavar="CASE", action="append", default=[], help="stop expecting a case from that night on"
    )
    parser.epilog = "Exit status: 0 all passed, 1 a case diverged, 2 a case is in error or missing, or bad input."


def _folder(path: Path) -> Path:
    if path.is_file() and path.name != RESULT_FILE:
        raise AlignError(f"{path}: expected a run, a folder of runs or a history")
    return (path.parent if path.is_file() else path).resolve()


def _gather(folders: Sequence[Path], *, required: bool) -> list[Run]:
    runs: dict[str, Run] = {}
    for folder in folders:
        found = find_runs(folder) if folder.exists() else []
        if not found:
            problem = f"{folder}: {f'holds no {RESULT_FILE}' if folder.exists() else 'no such folder'}"
            if required:
                raise AlignError(f"{problem}, so there is nothing to report")
            print(f"align: {problem}", file=sys.stderr)
        runs |= {run.id: run for run in found}
    return sorted(runs.values(), key=lambda run: (run.result.case, run.result.started))


def _report_night(folders: Sequence[Path], args: argparse.Namespace) -> Overview:
    # Once a history knows which cases to expect, a night on which nothing ran is worth recording.
    runs = _gather(folders, required=not night_files(args.history))
    if stale := len(runs) - len(add_night(args.history, runs, args.label, args.retire)):
        print(f"align: {count(stale, 'run')} not added: {args.history} holds the same or a later one", file=sys.stderr)
        print(f"align: to render a history without adding a night, run `align report {args.history}`", file=sys.stderr)
    return report_many(runs, read_history(args.history), args.out)


def _report(args: argparse.Namespace) -> Overview:
    folders = [_folder(path) for path in args.paths]
    if not args.history and (args.label or args.retire):
        raise AlignError("--label and --retire describe the night that --history adds")
    if histories := [folder for folder in folders if night_files(folder)]:
        if len(folders) > 1 or args.history:
            raise AlignError(f"{histories[0]}: is a history; give it alone, or add runs to it with --history")
        return report_many([], read_history(histories[0]), args.out)
    if args.history:
        return _report_night(folders, args)
    if len(folders) == 1 and (folders[0] / RESULT_FILE).exists():
        return report_run(read_run(folders[0]), args.out)
    return report_many(_gather(folders, required=True), [], args.out)


def execute(args: argparse.Namespace) -> int:
    overview = _report(args)
    verdict = Styled("bad" if overview.exit_status else "good", overview.verdict, f": {overview.headline}")
    written = f"{args.out / REPORT_FILE} (also .md, .json and .csv)"
    print(join_blocks([[verdict, written]], colour=wants_colour(sys.stdout)))
    return overview.exit_status
