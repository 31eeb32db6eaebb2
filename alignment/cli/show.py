"""`align show PATH [NAME]`"""

from __future__ import annotations

import argparse
import fnmatch
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from alignment.cli.read_flags import add_read_arguments, positive, read_options
from alignment.dump.keys import PHASE_OF_KIND
from alignment.dump.model import Dump, Shape, Slab, Tensor
from alignment.dump.readers import open_any
from alignment.dump.sketch.merge import merged_sketch
from alignment.dump.statistics import statistics_of
from alignment.errors import AlignError, did_you_mean

MAX_VALUES = 1_000_000
_WHOLE_UP_TO = 128
_CORNER = (4, 6)  # of the last two axes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=Path, help="a dump, or anything else that `align diff` reads")
    parser.add_argument("name", metavar="NAME", nargs="?", help="a tensor to print, or a pattern like '*.mlp' to list")
    parser.add_argument("--step", type=positive, metavar="N", help="only this step")
    parser.add_argument("--micro", type=int, metavar="N", help="only this microbatch, counted from 0")
    parser.add_argument("--kind", choices=PHASE_OF_KIND, metavar="KIND", help=f"only one of {', '.join(PHASE_OF_KIND)}")
    parser.add_argument("--at", metavar="INDEX", help="the values to print, like 0,17,:8 (default: the first few)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_read_arguments(parser, pair=False)


def execute(args: argparse.Namespace) -> int:
    dump = open_any(args.path, read_options(args))
    named = [
        tensor for tensor in dump.tensors.values() if args.name in (tensor.key.name, tensor.native or tensor.key.name)
    ]
    if args.at and not named:
        raise AlignError("--at needs the exact NAME of a tensor")
    tensors = _filter(named or _matching(dump, args.name or "*"), args)
    entries = [_details(tensor, args.at) if named else _entry(tensor) for tensor in tensors]
    if args.json:
        about = {"path": str(dump.path), "format": dump.format, "steps": dump.steps, "info": dump.info}
        about |= {"files": list(map(str, dump.files)), "left_out": [part.text for part in dump.left_out]}
        print(json.dumps(_plain({**about, "tensors": entries})))
    else:
        print("\n\n".join(map(_render_details, entries)) if named else _render_list(dump, entries))
    return 0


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


def _entry(tensor: Tensor) -> dict[str, Any]:
    entry = {**tensor.key._asdict(), "phase": tensor.key.phase, "native": tensor.native, "dtype": tensor.dtype}
    entry |= {"shape": list(tensor.shape), "digest": tensor.digest, "has_values": tensor.has_values}
    if tensor.is_sketched and (sketch := merged_sketch(tensor)):
        entry["sketch"] = {"norm": sketch.whole.norm, "outliers": sketch.outliers}
    if tensor.resolution:
        entry["resolution"] = tensor.resolution
    if tensor.has_values and not tensor.shape:
        entry["value"] = tensor.read()[()]
    return entry


def _details(tensor: Tensor, at: str | None) -> dict[str, Any]:
    entry = _entry(tensor) | {"ranks": sorted({piece.rank for piece in tensor.pieces})}
    if tensor.has_values:
        box = _box(at, tensor.shape) if at else _corner(tensor.shape)
        entry["statistics"] = statistics_of(tensor)
        entry["at"] = ", ".join(f"{axis.start}:{axis.stop}" for axis in box)
        entry["values"] = tensor.read(box)
    return entry


def _corner(shape: Shape) -> Slab:
    limits = shape if math.prod(shape) <= _WHOLE_UP_TO else ((1,) * len(shape) + _CORNER)[-len(shape) :]
    return tuple(slice(0, min(size, limit)) for size, limit in zip(shape, limits, strict=True))


def _box(text: str, shape: Shape) -> Slab:
    parts = text.replace(" ", "").strip("[]").split(",")
    if len(parts) > len(shape) or not all(re.fullmatch(r"-?[0-9]+|(-?[0-9]+)?:(-?[0-9]+)?", part) for part in parts):
        raise AlignError(
            f"--at {text}: expected at most {len(shape)} numbers or ranges like 0,2:5, for the shape {list(shape)}"
        )
    box = []
    for part, size in zip(parts + [":"] * (len(shape) - len(parts)), shape, strict=True):
        bounds = [int(bound) if bound else None for bound in part.split(":")]
        span = range(size)[slice(*bounds) if ":" in part else slice(int(part), int(part) + 1 or None)]
        if not span:
            raise AlignError(f"--at {text}: {part} selects nothing of an axis of {size}")
        box.append(slice(span.start, span.stop))
    if math.prod(axis.stop - axis.start for axis in box) > MAX_VALUES:
        raise AlignError(f"--at {text}: selects more than the limit of {MAX_VALUES:,} values")
    return tuple(box)


def _plain(value: Any) -> Any:
    """For JSON, which has neither arrays nor NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _sketch(entry: dict[str, Any]) -> str:
    if not (sketch := entry.get("sketch")):
        return ""
    apart = f", {sketch['outliers']:,} masks or outliers apart" if sketch["outliers"] else ""
    return f"a sketch (norm {sketch['norm']:.6g}{apart})"


def _render_list(dump: Dump, entries: list[dict[str, Any]]) -> str:
    rows = [["step", "micro", "kind", "name", "dtype", "shape", ""]]
    for entry in entries:
        cells = [entry[field] for field in ("step", "micro", "kind", "name", "dtype", "shape")]
        cells.append(entry.get("value") if entry["has_values"] else _sketch(entry) or entry["digest"])
        rows.append(["" if cell is None else _printable(str(cell)) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    steps = f"steps {dump.steps[0]} to {dump.steps[-1]}" if len(dump.steps) > 1 else f"step {dump.steps[0]}"
    title = f"{dump.path}: {dump.format}, {steps}; {len(entries):,} of {len(dump.tensors):,} tensors"
    table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    remarks = [f"note: {note}" for note in dump.info["notes"]] + [f"left out: {part.text}" for part in dump.left_out]
    return "\n".join([title, *map(_printable, remarks), "", *table])


def _render_details(entry: dict[str, Any]) -> str:
    micro = "" if entry["micro"] is None else f", microbatch {entry['micro']}"
    lines = [
        f"{_printable(entry['name'])} ({entry['kind']}, step {entry['step']}{micro})  {entry['dtype']} {entry['shape']}"
    ]
    facts = {"native": entry["native"] != entry["name"] and _printable(entry["native"]), "digest": entry["digest"]}
    facts |= {"ranks": entry["ranks"] != [0] and entry["ranks"], "rounded": entry.get("resolution")}
    lines += [f"  {label:8}{fact}" for label, fact in facts.items() if fact]
    if not entry["has_values"]:
        return "\n".join([*lines, f"  only {_sketch(entry) or 'the digest'} was kept"])
    if not entry["shape"]:
        return "\n".join([*lines, f"  value   {entry['value']!s}"])
    numbers = {label: number for label, number in entry["statistics"].items() if number is not None}
    lines.append(
        "  " + "  ".join(f"{label} {n:.6g}" if isinstance(n, float) else f"{label} {n}" for label, n in numbers.items())
    )
    values = np.array2string(entry["values"], 120, threshold=MAX_VALUES, floatmode="unique", prefix="  ")
    return "\n".join([*lines, f"  at [{entry['at']}]", f"  {values}"])
