"""`align cut CHECKPOINT OUT`"""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
from pathlib import Path

from alignment.case.model_source import find_checkpoint
from alignment.cutting.checkpoint import SHARD_BYTES, Summary, cut_checkpoint
from alignment.errors import AlignError

_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a Hugging Face folder, or a hub name")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder")
    for what in ("layers", "experts"):
        parser.add_argument(
            f"--{what}", type=_numbers, metavar="WHICH", help=f"N keeps the first N {what}; 0-2,6 keeps those"
        )
    parser.add_argument(
        "--shard-size", type=_size, default=SHARD_BYTES, metavar="SIZE", help="the largest output file (default: 5GB)"
    )
    parser.add_argument("--json", action="store_true", help="print what was done as one JSON object")


def execute(args: argparse.Namespace) -> int:
    if args.layers is None and args.experts is None:
        raise AlignError("say what to keep, with --layers or --experts")
    source = find_checkpoint(args.checkpoint, "CHECKPOINT")
    summary = cut_checkpoint(source, args.out, args.layers, args.experts, args.shard_size)
    print(
        json.dumps({"out": str(args.out), **dataclasses.asdict(summary)}) if args.json else _render(summary, args.out)
    )
    return 0


def _render(summary: Summary, out: Path) -> str:
    cut = summary.cut
    experts = "" if cut.experts is None else f", {len(cut.experts)} experts"
    size = f"{summary.tensors:,} tensors, {summary.nbytes / 1e6:,.1f} MB"
    lines = [f"{out}: {len(cut.layers)} layers, {len(cut.mtp)} MTP{experts}; {size}"]
    for key, (before, after) in summary.changed.items():
        lines.append(f"  {key}: " + ("rewritten" if isinstance(after, list | dict) else f"{before} -> {after}"))
    return "\n".join([*lines, *(f"note: {note}" for note in summary.notes)])


def _numbers(text: str) -> list[int]:
    if re.fullmatch(r"[0-9]{1,5}", text):
        return list(range(int(text)))
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span or (numbers and span[0] <= numbers[-1]):
            raise argparse.ArgumentTypeError(
                f"expected a count, or rising numbers and ranges like 0-2,6; found {text!r}"
            )
        numbers += span
    return numbers


def _size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,14})\s*([KMG]B|)", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size like 500MB or 5GB, found {text!r}")
    return int(match[1]) * _UNITS[match[2]]
