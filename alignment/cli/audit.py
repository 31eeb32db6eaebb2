"""`align audit CASE`, and `align audit SWIFT.yaml PADDLE.yaml`."""

from __future__ import annotations

import argparse

from alignment.audit.case_audit import CHECKS, audit_case
from alignment.cli.output import print_result
from alignment.cli.run import add_case_arguments, case_and_options
from alignment.launch.parents import warm_parents


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--side", action="append", default=[], metavar="NAME", help="only this side (default: both)")
    text = f"only this check (default: all of {', '.join(CHECKS)}); may be repeated"
    parser.add_argument("--check", action="append", default=[], choices=CHECKS, metavar="NAME", help=text)
    add_case_arguments(parser)


@warm_parents()
def execute(args: argparse.Namespace) -> int:
    flags = [word for flag in ("side", "check") for name in getattr(args, flag) for word in (f"--{flag}", name)]
    result = audit_case(*case_and_options(args, flags), sides=args.side, checks=args.check)
    print_result(result, as_json=args.json, verbose=args.verbose)
    return result.exit_status
