"""Finding the case files in folders and their subfolders, and giving each a name of its own.

`moe/small.yaml` is the case `moe.small` in test ids, under `runs/` and in a history, and its baseline is
`moe/baselines/small.tsv`. The same name in two given folders gains the folders that tell them apart. Two cases that
would still share a name or a baseline both fail. A case that does not load fails, and its latest run becomes an error.

A file is a case if it has `sides` or a baseline, is empty, or has mostly a case's keys. The summary names other YAML
files, and pytest's `--ignore` leaves one out. Hidden folders, `runs`, `--align-out`, run directories, virtual
environments and `node_modules` are not searched.
"""

from __future__ import annotations

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from alignment.baseline.store import Store
from alignment.case.schema import Case
from alignment.errors import AlignError
from alignment.files import read_text
from alignment.result import RUN_MARK
from alignment.yamlio import MAX_YAML_BYTES, parse_yaml

_NEVER_SEARCHED = ("runs", "node_modules")
_MARKS_OF_OTHER_FOLDERS = (RUN_MARK, "pyvenv.cfg")
_TOP_LEVEL_KEY = re.compile(r"""^["']?(\w+)["']?\s*:""", re.MULTILINE)


@dataclass
class Found:
    names: dict[Path, str] = field(default_factory=dict)  # of each case file
    others: list[Path] = field(default_factory=list)  # YAML files that are not cases

    def clash(self, path: Path) -> str | None:
        """Why this case cannot run beside the others, if it would share its runs or its baseline with one."""
        for other, name in self.names.items():
            if other != path and Store.beside(other) == Store.beside(path):
                return f"{path} and {other} would share the baseline {Store.beside(path).lifted}; rename one"
            if other != path and name == self.names[path]:
                return f"{path} and {other} would both be named {name}; rename one"
        return None


def find_cases(folders: Sequence[Path], runs: Path) -> Found:
    """A case is named by its path in its folder, with dots for slashes. `runs` is not searched."""
    found = Found()
    for folder in sorted(set(folders), key=lambda folder: len(folder.parts), reverse=True):
        files = {path: _is_case(path) for path in _yaml_files(folder, {runs.resolve()})}
        if not any(files.values()):
            others = f"; these have no `sides`: {', '.join(path.name for path in files)}" if files else ""
            raise AlignError(f"{folder}: no case files there{others}")
        for path, is_case in files.items():
            if is_case:
                found.names.setdefault(path.parent.resolve() / path.name, _dotted(path.relative_to(folder)))
            elif path not in found.others:
                found.others.append(path)
    for name, count in Counter(found.names.values()).items():
        if count > 1:
            alike = [path for path in found.names if found.names[path] == name]
            found.names |= {path: _dotted(path.relative_to(os.path.commonpath(alike))) for path in alike}
    return found


def _dotted(path: Path) -> str:
    return ".".join(path.with_suffix("").parts)


def _yaml_files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    try:
        children = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise AlignError(f"{folder}: no case files there: {error.strerror}") from None
    for path in children:
        if not path.is_dir():
            yield from [path] if path.suffix in (".yaml", ".yml") else []
        elif path.name not in _NEVER_SEARCHED and path.resolve() not in seen:
            is_other = any((path / mark).exists() for mark in _MARKS_OF_OTHER_FOLDERS)
            yield from [] if is_other else _yaml_files(path, seen)


def _is_case(path: Path) -> bool:
    """Also true for a case that is broken, so that it fails and is not passed over."""
    try:
        text = read_text(path, MAX_YAML_BYTES)
    except AlignError:
        return True
    try:
        content = parse_yaml(text, path)
    except AlignError:
        content = dict.fromkeys(_TOP_LEVEL_KEY.findall(text))
    if not content or Store.beside(path).lifted.exists():
        return True
    keys = list(map(str, content)) if isinstance(content, dict) else []
    like_ours = [key for key in keys if difflib.get_close_matches(key, Case.model_fields, cutoff=0.8)]
    return "sides" in keys or len(like_ours) > len(keys) / 2
