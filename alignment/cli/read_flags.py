"""The flags of the commands that read other tools' files."""

from __future__ import annotations

import argparse
import dataclasses
import re

from alignment.dump.readers.options import MAIN, ReadOptions


def positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, found {text!r}")
    return int(text)


def _order(text: str) -> tuple[str, ...]:
    losses = tuple(loss.strip() for loss in text.split(","))
    if MAIN not in losses or len(set(losses)) < len(losses) or not all(re.fullmatch(r"\w+", loss) for loss in losses):
        raise argparse.ArgumentTypeError(f"expected distinct names, one of them {MAIN}, as in mtp,main; found {text!r}")
    return losses


def add_read_arguments(parser: argparse.ArgumentParser, *, pair: bool = True) -> None:
    """Without `pair`, the command reads one input."""
    group = parser.add_argument_group("reading")
    group.add_argument("--steps", type=positive, metavar="N", help="refuse an input that does not reach step N")
    group.add_argument(
        "--common-steps", action="store_true", help="of logged losses, compare only the steps that both sides logged"
    )
    group.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out a file of a directory, an array or a loss term (a glob); may be repeated",
    )
    group.add_argument(
        "--uint16", choices=("bfloat16", "integer"), help="what uint16 arrays hold: Paddle saves bfloat16 as uint16"
    )
    group.add_argument(
        "-m",
        "--microbatches",
        type=positive,
        default=1,
        metavar="N",
        help="that a rank of an anchor log runs in a step",
    )
    flags = {"--order-a": ("order_a", "A"), "--order-b": ("order_b", "B")} if pair else {"--order": ("order_a", "PATH")}
    parser.set_defaults(order_a=(MAIN,), order_b=(MAIN,))
    for flag, (dest, which) in flags.items():
        group.add_argument(
            flag,
            dest=dest,
            type=_order,
            metavar="LOSSES",
            help=f"what a microbatch prints in the anchor log {which}: main (default), main,mtp (Paddle) or mtp,main",
        )
    group.add_argument("--verify", action="store_true", help="hash a dump's files again, even if they look untouched")
    group.add_argument("--allow-pickle", action="store_true", help="load the pickled arrays of reprod_log")


def read_options(args: argparse.Namespace) -> ReadOptions:
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(ReadOptions)}
    return dataclasses.replace(ReadOptions(**values), ignore=tuple(args.ignore))
