"""The text that `align show` prints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alignment.cli.show_values import MAX_VALUES
from alignment.dump.model import Dump
from alignment.pairing.listing import Listing, Match, Single


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _sketch(entry: dict[str, Any]) -> str:
    if not (sketch := entry.get("sketch")):
        return ""
    apart = f", {sketch['outliers']:,} masks or outliers kept separately" if sketch["outliers"] else ""
    return f"a sketch (norm {sketch['norm']:.6g}{apart})"


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [["" if cell is None else _printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _own_name(entry: dict[str, Any]) -> str:
    return entry["native"] if entry["native"] != entry["name"] else ""


def render_list(dump: Dump, entries: list[dict[str, Any]]) -> str:
    fields = ["step", "micro", "kind", "name", "dtype", "shape"]
    rows: list[list[object]] = [[*fields, "", "the framework's name" * any(map(_own_name, entries))]]
    for entry in entries:
        value = entry.get("value") if entry["has_values"] else _sketch(entry) or entry["digest"]
        rows.append([*(entry[field] for field in fields), value, _own_name(entry)])
    steps = f"steps {dump.steps[0]} to {dump.steps[-1]}" if len(dump.steps) > 1 else f"step {dump.steps[0]}"
    title = f"{dump.path}: {dump.format}, {steps}; {len(entries):,} of {len(dump.tensors):,} tensors"
    remarks = [f"note: {note}" for note in dump.info["notes"]] + [f"left out: {part.text}" for part in dump.left_out]
    return "\n".join([title, *map(_printable, remarks), "", *_table(rows)])


def render_details(entry: dict[str, Any]) -> str:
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


def render_pairs(listing: Listing, path: Path, against: Path | None) -> str:
    ours, theirs = str(path), str(against or "its name in the dump")
    sections = {
        "parameters": [[ours, theirs, "how"]]
        + [[m.native, ", ".join(m.paired_with), m.how] for m in listing.parameters],
        "taps": [["kind", ours, theirs, "how"]]
        + [[m.kind, _tap(m), ", ".join(m.paired_with), m.how] for m in listing.taps],
        "unpaired": [["only in", "kind", "name"]] + [[each.dump, each.kind, _tap(each)] for each in listing.unpaired],
    }
    return "\n\n".join(
        "\n".join([f"{title} ({len(rows) - 1:,})", *_table(rows)]) for title, rows in sections.items() if len(rows) > 1
    )


def _tap(tap: Match | Single) -> str:
    """One module of the framework may have several taps, or be called several times."""
    return tap.native if tap.native == tap.name else f"{tap.native} ({tap.name})"
