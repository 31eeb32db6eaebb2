"""align setup"""

from __future__ import annotations

import argparse

from alignment.errors import ExitStatus
from alignment.launch.setup import FRAMEWORKS, Environment, exclusive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=FRAMEWORKS, help="create this environment and not the other")


def execute(args: argparse.Namespace) -> int:
    with exclusive():
        for framework in [args.only] if args.only else FRAMEWORKS:
            Environment(framework).set_up()
    return ExitStatus.ALIGNED
