"""`align prune [DIR]`."""

from __future__ import annotations

import argparse
from pathlib import Path

from alignment.errors import AlignError
from alignment.folders.directory import DEFAULT_ROOT, prune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", nargs="?", type=Path, default=DEFAULT_ROOT, metavar="DIR", help="default: runs")
    parser.add_argument("--keep", type=int, default=3, metavar="N", help="runs to keep of each case (default: 3)")
    parser.add_argument(
        "--dumps-only", action="store_true", help="delete only older runs' dumps, not their results or logs"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and delete nothing")


def execute(args: argparse.Namespace) -> int:
    if args.keep < 0:
        raise AlignError(f"--keep {args.keep}: must be 0 or more")
    for directory in prune(args.root, args.keep, dumps_only=args.dumps_only, dry_run=args.dry_run):
        print(f"{'would prune' if args.dry_run else 'pruned'} {directory}")
    return 0
