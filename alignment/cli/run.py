"""`align run CASE`, and `align run SWIFT.yaml PADDLE.yaml`."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from alignment.case.load import LoadedCase, load_case, load_pair
from alignment.cli.launch_flags import add_launch_arguments, launch_choices
from alignment.cli.output import add_verbose_argument, print_result
from alignment.errors import AlignError
from alignment.launch.parents import warm_parents
from alignment.run.case_run import RunOptions, run_case


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `align audit` has too."""
    parser.add_argument("case", metavar="CASE", help="a name in configs/, or a path; or a trainer's own recipe")
    parser.add_argument("other", nargs="?", metavar="RECIPE", help="the other trainer's recipe, if the first is one")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the case")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run directory (default: runs/CASE/STAMP)")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--backend", help="the backend of a side that names none")
    parser.add_argument("--fresh", action="store_true", help="train again even if an earlier dump could be reused")
    add_verbose_argument(parser)
    add_launch_arguments(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gate", choices=("rounding", "bitwise"), default="rounding", help="what it takes to pass")
    parser.add_argument("--no-baseline", action="store_true", help="compare the sides only with each other")
    add_case_arguments(parser)


def case_and_options(args: argparse.Namespace, flags: Sequence[str] = ()) -> tuple[LoadedCase, RunOptions]:
    """`flags` are the command's own, for the rerun line."""
    choices = launch_choices(args)
    if args.other and args.backend:
        raise AlignError("--backend has no effect on two recipes, which name their own trainers")
    loaded = load_pair(args.case, args.other, args.set) if args.other else load_case(args.case, args.set, args.backend)
    return loaded, RunOptions(out=args.out, fresh=args.fresh, launch=choices, flags=tuple(flags))


@warm_parents()
def execute(args: argparse.Namespace) -> int:
    loaded, options = case_and_options(args)
    options = dataclasses.replace(options, gate=args.gate, baseline=not (args.no_baseline or args.other))
    result = run_case(loaded, options).result
    print_result(result, as_json=args.json, verbose=args.verbose)
    return result.exit_status
