"""`align diff A B`"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import math
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from alignment.cli.output import add_verbose_argument
from alignment.cli.read_flags import add_read_arguments, read_options
from alignment.compare.diff import diff_dumps
from alignment.dump.readers import open_pair
from alignment.errors import AlignError
from alignment.files import encodable
from alignment.folders.directory import result_directory, working_folder
from alignment.report.styling import wants_colour
from alignment.report.terminal import render
from alignment.result import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=Path, help="the reference: a dump, a log or tensor files")
    parser.add_argument("b", metavar="B", type=Path, help="what to judge against it")
    parser.add_argument(
        "--gate", choices=("rounding", "bitwise"), default="rounding", help="what passes (default: rounding)"
    )
    parser.add_argument(
        "--limit", type=_limit, metavar="X", help="the largest relative error that is rounding (default: by dtype)"
    )
    parser.add_argument(
        "--waive",
        type=_waiver,
        action="append",
        default=[],
        metavar="'NAME: REASON'",
        help="under --gate bitwise, let these tensors (a glob) differ by rounding; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--out", type=Path, metavar="DIR", help="save the result there, for `align report`")
    add_verbose_argument(parser)
    add_read_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    with result_directory(args.out) if args.out else contextlib.nullcontext():
        return _compare(args)


def _compare(args: argparse.Namespace) -> int:
    started, clock = datetime.datetime.now(datetime.timezone.utc), time.monotonic()
    _save(Result(verdict="error", error="the comparison did not finish"), args)  # in case of a kill
    try:
        a, b = open_pair(args.a, args.b, read_options(args))
        result = diff_dumps(a, b, args.gate, args.limit, dict(args.waive))
    except AlignError as error:
        _save(Result(verdict="error", error=str(error)), args)
        raise
    result.started, result.seconds = started.isoformat(timespec="seconds"), time.monotonic() - clock
    _save(result, args)
    colour = wants_colour(sys.stdout)
    print(result.model_dump_json() if args.json else render(result, verbose=args.verbose, colour=colour))
    return result.exit_status


def _save(result: Result, args: argparse.Namespace) -> None:
    if args.out:
        result.directory = str(args.out.resolve())
        result.rerun, result.cwd = _rerun(args.argv), working_folder()
        result.save(args.out)


def _rerun(argv: Sequence[str]) -> str:
    """The command as it was typed, without the flags that say where its result goes."""
    output = argparse.ArgumentParser(add_help=False)
    output.add_argument("--out")
    output.add_argument("--json", action="store_true")
    return encodable(shlex.join(["align", *output.parse_known_args(argv)[1]]))


def _waiver(text: str) -> tuple[str, str]:
    pattern, _, reason = (part.strip() for part in text.partition(":"))
    if not pattern or not reason:
        raise argparse.ArgumentTypeError(f"expected 'NAME: REASON', found {text!r}")
    return pattern, reason


def _limit(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1:  # at 1, a tensor of zeros would pass against anything
        raise argparse.ArgumentTypeError(f"expected a number from 0 up to but not including 1, found {text!r}")
    return value
