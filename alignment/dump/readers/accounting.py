"""What two inputs have in common, and a list of everything that only one has."""

from __future__ import annotations

import filecmp
from pathlib import Path

import numpy as np

from alignment.dump.model import LeftOut
from alignment.dump.readers import anchors
from alignment.dump.readers.history import name_in
from alignment.dump.readers.inputs import Input
from alignment.dump.readers.options import ignore_flag
from alignment.errors import AlignError

RUN, LAYERS, ANCHORS = "a whole run's tensors", "layers' outputs under PaDiff's names", "hashes of microbatches' losses"
LOSSES, ARRAYS = "each step's loss", "named arrays"


def contents(side: Input) -> dict[str, str]:
    """What it holds, and in which format."""
    held = {
        RUN: side.run and "dump",
        LAYERS: side.layers and "PaDiff dump",
        ANCHORS: side.anchors and "anchor log",
        LOSSES: ", ".join(dict.fromkeys(series.format for series in side.series)),
        ARRAYS: side.arrays and side.array_format,
    }
    return {content: name for content, name in held.items() if isinstance(name, str) and name}


def shared_contents(a: Input, b: Input) -> set[str]:
    ours, theirs = contents(a), contents(b)
    shared = ours.keys() & theirs.keys()
    if RUN in shared:
        shared -= {LOSSES}  # the dumps hold losses of the same names
    elif (a.run or a.series) and (b.run or b.series):
        shared |= {LOSSES}
    if not shared:
        one, other = (
            f"{side.path} ({', '.join(held.values())}) holds {' and '.join(held)}"
            for side, held in ((a, ours), (b, theirs))
        )
        doubts = [part.text for side in (a, b) for part in side.left_out if part.matters]
        raise AlignError("\n".join([f"nothing in common to compare: {one}, and {other}", *doubts[:8]]))
    return shared


def leave_out_unshared(side: Input, other: Input, shared: set[str]) -> None:
    """Anchors and logged losses record the same losses, so it is enough to compare one of the two."""
    for content, name in contents(side).items():
        if (content in shared and not (content == LOSSES and side.run)) or (content == RUN and LOSSES in shared):
            continue
        files = {ANCHORS: list(side.anchors), LOSSES: [each.path for each in side.series], ARRAYS: side.array_files}
        why = f"holds {content}, which {other.path} cannot be compared with"
        if content in (RUN, LAYERS):
            side.left_out.append(LeftOut(f"{side.path}: {why}; name the files to compare", True))
            continue
        covered = content != ARRAYS and bool(shared & {ANCHORS, LOSSES}) and not side.run
        for file in files[content]:
            if _has_nan(side, content, file):
                side.leave_out(file, f"{why}, and has a NaN or Inf")
            elif covered or not other.path.is_dir():
                side.left_out.append(LeftOut(f"{file}: {why}", False))
            else:
                side.leave_out(file, why)
        side.notes.append(f"{side.path} also holds what the other side does not; not compared: {name}")


def _has_nan(side: Input, content: str, file: Path) -> bool:
    if content == ANCHORS:
        return anchors.has_nan(side.anchors[file])
    series = [each for each in side.series if each.path == file and content == LOSSES]
    return not all(np.isfinite(column.values).all() for each in series for _, column in each.columns())


def leave_out_unknown(a: Input, b: Input) -> None:
    """A file that align cannot read hides no difference if the other side has the same bytes."""
    names = a.unknown.keys() & b.unknown.keys()
    same = sorted(name for name in names if filecmp.cmp(a.unknown[name], b.unknown[name], shallow=False))
    if same:
        a.left_out.append(
            LeftOut(f"in no format that align reads, but the same on both sides: {', '.join(same)}", False)
        )
    for side in (a, b):
        for name in sorted(side.unknown.keys() - same):
            side.leave_out(side.unknown[name], "is in no format that align reads, and may hold a difference")


def refuse_shared_files(a: Input, b: Input) -> None:
    """Refuse a file that both sides read, under any name: it would always agree with itself."""
    if a.path.samefile(b.path):
        what = "directory" if a.path.is_dir() else "file"
        raise AlignError(f"{a.path} and {b.path} are the same {what}, so agreement would prove nothing")
    ours = {file.stat()[1:3]: file for file in (*a.files, *a.run_files)}  # by inode and device
    for file in (*b.files, *b.run_files):
        if twin := ours.get(file.stat()[1:3]):
            optional = file in (*b.array_files, *b.anchors, *(each.path for each in b.series)) and len(b.files) > 1
            names = dict.fromkeys([name_in(a.path, twin), name_in(b.path, file)])
            advice = f". To compare the rest, pass {' '.join(map(ignore_flag, names))}" if optional else ""
            raise AlignError(f"{twin} and {file} are the same file, so agreement would prove nothing{advice}")
