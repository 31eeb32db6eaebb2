"""`align check PADDLE.yaml SWIFT.yaml`"""

from __future__ import annotations

import argparse
import dataclasses
import json
import shlex
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignment.cli.read_flags import positive
from alignment.errors import ExitStatus
from alignment.recipes.check import check_recipes
from alignment.recipes.report import Difference, Report
from alignment.report.styling import Line, Styled, join_blocks, labelled, printable, wants_colour


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paddle", metavar="PADDLE.yaml", type=Path, help="a recipe for PaddleFormers")
    parser.add_argument("swift", metavar="SWIFT.yaml", type=Path, help="a recipe for ms-swift's `megatron sft`")
    parser.add_argument(
        "--world-size",
        type=positive,
        metavar="N",
        help="ranks on each side (default: the fewest that the layouts need)",
    )
    parser.add_argument(
        "--config", type=Path, metavar="PATH", help="the model's config.json, if the recipe's model folder is not here"
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="accept a difference in this key or setting: it is listed, and does not fail the check; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def execute(args: argparse.Namespace) -> int:
    report = check_recipes(
        args.paddle, args.swift, world_size=args.world_size, config=args.config, set_aside=args.ignore
    )
    print(json.dumps(_record(report), default=str) if args.json else _render(report, args))
    if report.findings:
        return ExitStatus.DIVERGED
    if report.open:
        print(printable(f"align: {args.paddle} and {args.swift}: {_why_open(report)}"), file=sys.stderr)
    return ExitStatus.ERROR if report.open else ExitStatus.ALIGNED


def _why_open(report: Report) -> str:
    flags = shlex.join(f"--ignore={name}" for name in report.open)
    return (
        f"could not compare {', '.join(report.open)}, which may change the numbers. "
        f"If you have checked that the sides agree there, add: {flags}"
    )


def _record(report: Report) -> dict[str, Any]:
    findings = [
        vars(finding) | {"values": {side: value._asdict() for side, value in finding.values.items()}}
        for finding in report.findings
    ]
    head = {"verdict": "different" if findings else "equal", "compared": len(report.equal) + len(findings)}
    if report.open and not findings:
        head |= {"verdict": "error", "error": _why_open(report)}
    return head | dataclasses.asdict(report) | {"findings": findings}


def _render(report: Report, args: argparse.Namespace) -> str:
    counts = f"{len(report.findings)} differ, {len(report.equal)} are equal, {len(report.not_compared)} not compared"
    word = "DIFFERENT" if report.findings else "INCOMPLETE" if report.open else "EQUAL"
    headline = Styled("good" if word == "EQUAL" else "bad", word, f"  settings: {counts}")
    blocks: list[list[Line]] = [[headline], *map(_render_finding, report.findings)]
    for title, items in (("warnings", report.warnings), ("not compared", report.not_compared)):
        if items:
            blocks.append([Styled("warning", title), *(line for item in items for line in _wrap("  - ", item))])
    return join_blocks([*blocks, _next(report, args)], colour=wants_colour(sys.stdout))


def _next(report: Report, args: argparse.Namespace) -> Iterator[Line]:
    if report.findings:
        yield labelled("accept", "if a difference is intended, add its name to the command, such as:", "strong")
        yield f"{'':8}    {shlex.quote(f'--ignore={report.findings[0].name}')}"
    yield labelled("run", "this check only read the settings; to compare the data and the training too:", "strong")
    ranks = ["--set", f"world_size={args.world_size}"] if args.world_size else []
    yield f"{'':8}    {shlex.join(['align', 'run', str(args.swift), str(args.paddle), *ranks])}"


def _render_finding(finding: Difference) -> list[Line]:
    rows = {side: f"{value.value}  ({value.source})" for side, value in finding.values.items()} | {
        "effect": finding.cause
    }
    width = max(map(len, rows))
    lines = (line for label, text in rows.items() for line in _wrap(f"  {label:{width}}  ", text))
    return [Styled("strong", f"step {finding.step}  {finding.phase}  {finding.name}"), *lines]


def _wrap(lead: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        120,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
