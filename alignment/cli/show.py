"""`align show PATH [NAME]`"""

from __future__ import annotations

import argparse
import fnmatch
import json
from pathlib import Path
from typing import Any

from alignment.cli.read_flags import add_read_arguments, positive, read_options
from alignment.cli.show_text import render_details, render_list, render_pairs
from alignment.cli.show_values import details, plain, summary
from alignment.dump.keys import PHASE_OF_KIND
from alignment.dump.model import Dump, Tensor
from alignment.dump.readers import open_any, own
from alignment.errors import AlignError, did_you_mean
from alignment.folders.directory import side_folders
from alignment.pairing.dumps import is_of_trainer
from alignment.pairing.listing import Listing, pairs_between, recorded_pairs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=Path, help="a dump, or anything else that `align diff` reads")
    parser.add_argument("name", metavar="NAME", nargs="?", help="a tensor to print, or a pattern like '*.mlp' to list")
    parser.add_argument("--step", type=positive, metavar="N", help="only this step")
    parser.add_argument("--micro", type=int, metavar="N", help="only this microbatch, counted from 0")
    parser.add_argument("--kind", choices=PHASE_OF_KIND, metavar="KIND", help=f"only one of {', '.join(PHASE_OF_KIND)}")
    parser.add_argument("--at", metavar="INDEX", help="the values to print, like 0,17,:8 (default: the first few)")
    parser.add_argument("--against", type=Path, metavar="A", help="list how its tensors pair with those of this dump")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_read_arguments(parser, pair=False)


def execute(args: argparse.Namespace) -> int:
    dump = open_any(args.path, read_options(args))
    narrowed = any(each is not None for each in (args.name, args.step, args.micro, args.kind, args.at))
    if args.against and narrowed:
        raise AlignError("--against prints every pair, and takes no NAME, --step, --micro, --kind or --at")
    about: dict[str, Any] = {"path": str(dump.path), "format": dump.format, "steps": dump.steps, "info": dump.info}
    about |= {"files": list(map(str, dump.files)), "left_out": [part.text for part in dump.left_out]}
    parts: list[str] = []
    if not args.against:
        named = [each for each in dump.tensors.values() if args.name in (each.key.name, each.native or each.key.name)]
        if args.at and not named:
            raise AlignError("--at needs the exact NAME of a tensor")
        tensors = _filter(named or _matching(dump, args.name or "*"), args)
        about["tensors"] = entries = [details(tensor, args.at) if named else summary(tensor) for tensor in tensors]
        if not args.json:
            parts += map(render_details, entries) if named else [render_list(dump, entries)]
    if not narrowed:
        against, listing = _pairs(dump, args)
        about["pairs"] = {title: [each._asdict() for each in records] for title, records in listing._asdict().items()}
        about["against"] = against and str(against)
        parts.append(render_pairs(listing, args.path, against))
    print(json.dumps(plain(about)) if args.json else "\n\n".join(filter(None, parts)))
    return 0


def _pairs(dump: Dump, args: argparse.Namespace) -> tuple[Path | None, Listing]:
    if args.against:
        other = open_any(args.against, read_options(args))
        if stranger := next((each for each in (dump, other) if not is_of_trainer(each)), None):
            raise AlignError(f"{stranger.path}: --against needs two dumps of trainers, and this is not one")
        return args.against, pairs_between(other, dump)
    if is_of_trainer(dump) and (side := _other_side(args.path, dump)):
        return side[0], pairs_between(side[1], dump)
    return None, recorded_pairs(dump)


def _other_side(path: Path, dump: Dump) -> tuple[Path, Dump] | None:
    """Of the run that `path` is a side folder of. A side's further runs have longer names than its first."""
    folders = side_folders(path.resolve().parent) if own.is_side_folder(path) else []
    for folder in sorted(folders, key=lambda folder: (len(folder.name), folder.name)):
        if folder != path.resolve() and own.recognise(folder):
            try:
                other = open_any(folder)
            except AlignError:  # that side crashed, which is no reason not to show this one
                continue
            if is_of_trainer(other) and other.info.get("side") != dump.info.get("side"):
                return folder, other
    return None


def _matching(dump: Dump, pattern: str) -> list[Tensor]:
    found = [tensor for key, tensor in dump.tensors.items() if fnmatch.fnmatchcase(key.name, pattern)]
    if not found:
        raise AlignError(
            f"{dump.path}: no tensor is named {pattern!r}{did_you_mean(pattern, {k.name for k in dump.tensors})}"
        )
    return found


def _filter(tensors: list[Tensor], args: argparse.Namespace) -> list[Tensor]:
    for field in ("step", "kind", "micro"):
        if (wanted := getattr(args, field)) is not None:
            present = dict.fromkeys(getattr(tensor.key, field) for tensor in tensors)
            if wanted not in present:
                raise AlignError(f"{args.path}: nothing has --{field} {wanted}; there is {list(present)!s:.200}")
            tensors = [tensor for tensor in tensors if getattr(tensor.key, field) == wanted]
    return tensors
