"""`align freeze CASE...`."""

from __future__ import annotations

import argparse
import sys

from alignment.case.load import load_case
from alignment.cli.launch_flags import add_launch_arguments, launch_choices
from alignment.cli.output import add_verbose_argument, print_result
from alignment.errors import AlignError, ExitStatus
from alignment.launch.parents import warm_parents
from alignment.run.case_run import RunOptions, run_case
from alignment.run.freeze import freeze


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="+", metavar="CASE", help="a name in configs/, or a path")
    parser.add_argument(
        "--native", action="store_true", help="also save the exact bits of a float32 or bfloat16 case, for this device"
    )
    parser.add_argument("--tensors", action="store_true", help="also keep the full tensors, outside git")
    parser.add_argument("--backend", help="the backend of a side that names none")
    add_verbose_argument(parser)
    add_launch_arguments(parser)


@warm_parents()
def execute(args: argparse.Namespace) -> int:
    cases = [load_case(name, backend=args.backend) for name in args.cases]
    for loaded in cases:
        if args.native and loaded.case.precision == "lifted":
            raise AlignError(f"{loaded.path}: --native needs a case in float32 or bfloat16, and this one is lifted")
    worst = ExitStatus.ALIGNED
    for loaded in cases:
        outcome = run_case(loaded, RunOptions(baseline=False, freezing=True, launch=launch_choices(args)))
        print_result(outcome.result, verbose=args.verbose)
        worst = max(worst, outcome.result.exit_status)
        if not outcome.result.passed:
            print(f"align: {loaded.name} got no baseline, because it does not pass", file=sys.stderr)
            continue
        for path in freeze(outcome, native=args.native, tensors=args.tensors):
            print(f"frozen    {path}")
    return worst
