"""One dump from those of two processes, the second of which resumed the first's run."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from alignment.dump import layout
from alignment.dump.reader import open_dump
from alignment.dump.writer import seal
from alignment.errors import AlignError
from alignment.files import read_json_object, write_atomic

_LISTS = ("notes", "patches", "changes", "processes")  # of `info`, to which both processes add


def prepend(earlier: Path, later: Path) -> None:
    """Move all that `earlier` holds into `later`. If this is cut off, neither is a complete dump."""
    first, second = open_dump(earlier), open_dump(later)
    if first.steps[-1] + 1 != second.steps[0]:
        raise AlignError(f"{later}: starts at step {second.steps[0]}, and {earlier} ends at step {first.steps[-1]}")
    if unequal := first.parameters.keys() ^ second.parameters.keys():
        raise AlignError(f"{later}: the model has {min(unequal)} only before or only after the resume")
    try:
        ranks = range(read_json_object(later / layout.manifest_name(0))["world_size"])
        names = [layout.manifest_name(rank) for rank in ranks]
        pairs = [(read_json_object(earlier / name), read_json_object(later / name)) for name in names]
        for dump in (earlier, later):
            (dump / names[0]).unlink()
        for trace in earlier.glob("operations.rank*.npz"):
            trace.rename(later / f"{trace.stem}.earlier.npz")
        if (earlier / layout.SAVED).exists():
            (earlier / layout.SAVED).rename(later / layout.SAVED)
        for name, pair in reversed(list(zip(names, pairs, strict=True))):  # rank 0's completes the dump
            write_atomic(later / name, json.dumps(_join_rank(earlier, later, *pair), indent=1, ensure_ascii=False))
    except OSError as error:
        raise AlignError(f"{error.filename or later}: {error.strerror}") from None


def _join_rank(earlier: Path, later: Path, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest. The earlier records go first, and their tensor files last."""
    rank, files = second["rank"], list(second["files"])
    for item in first["files"]:
        files.append(seal((earlier / item["name"]).rename(later / layout.tensor_file_name(rank, len(files)))))
    index, lines = layout.index_name(rank), []
    for record in map(json.loads, (earlier / index).read_bytes().splitlines()):
        if "file" in (stored := record.get("sketch", record)):
            stored["file"] += len(second["files"])
        lines.append(json.dumps(record, separators=(",", ":")).encode() + b"\n")
    write_atomic(later / index, text := b"".join(lines) + (later / index).read_bytes())
    info = second["info"] | first["info"]
    for name in info.keys() & _LISTS:
        known = first["info"].get(name, [])
        info[name] = [*known, *(each for each in second["info"].get(name, []) if each not in known)]
    return second | {
        "records": first["records"] + second["records"],
        "index_sha256": hashlib.sha256(text).hexdigest(),
        "files": files,
        "info": info,
        "settings": second["settings"] | first["settings"],
    }
