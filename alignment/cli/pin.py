"""align pin"""

from __future__ import annotations

import argparse
from pathlib import Path

from alignment.errors import ExitStatus
from alignment.launch.pins.components import COMPONENTS
from alignment.launch.pins.prepare import prepare
from alignment.launch.pins.receipt import Receipt
from alignment.launch.pins.request import read_request
from alignment.launch.setup import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="NAME=[REPOSITORY@]COMMIT",
        help=f"NAME is one of {', '.join(COMPONENTS)}. In mode develop: a branch, or NAME alone for the default one",
    )
    parser.add_argument("--file", help="a pin file, which the other arguments override")
    parser.add_argument("--mode", help="released, develop or pinned (default: pinned if there are pins, else released)")
    parser.add_argument(
        "--wheel",
        action="append",
        default=[],
        metavar="NAME=URL#sha256=HEX",
        help="install this wheel instead of building one",
    )
    parser.add_argument("--receipt", type=Path, metavar="FILE", help="also write the receipt here")
    parser.add_argument("--json", action="store_true", help="print the receipt")


def execute(args: argparse.Namespace) -> int:
    receipt = prepare(
        lambda: read_request(Path(args.file) if args.file else None, args.mode or None, args.sources, args.wheel),
        [args.receipt] if args.receipt else [],
    )
    if receipt.status != "prepared":
        say(f"align: {receipt.error}")
    print(receipt.model_dump_json() if args.json else _summary(receipt, args.receipt or Receipt.path()))
    return ExitStatus.ALIGNED if receipt.status == "prepared" else ExitStatus.ERROR


def _summary(receipt: Receipt, path: Path) -> str:
    if receipt.status != "prepared":
        return f"REFUSED at the {receipt.stage} stage; receipt: {path}"
    lines = [
        f"{name:<16} {entry.version}  commit {entry.checked_out_commit or 'unknown'}  pairing {entry.pairing}"
        for name, entry in receipt.components.items()
    ]
    return "\n".join([*lines, *receipt.notes, f"prepared in mode {receipt.mode}; receipt: {path}"])
