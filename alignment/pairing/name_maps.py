"""Name maps: JSON files that turn a model's own names and layouts into a checkpoint's. See docs/capture.md."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from alignment.errors import AlignError, did_you_mean
from alignment.files import read_json_object

FORMAT, VERSION = "align-names", 1
BUNDLED = ("paddlefleet", "paddleformers", "megatron", "huggingface")
_FOLDER = Path(__file__).with_name("names")
_PATTERNS = ("transposed", "inputs", "outputs")
_KEYS = ("format", "version", "about", "rename", "fused", "fused_by_group", "sequence_first", *_PATTERNS)


class Rename(NamedTuple):
    pattern: str
    replacement: str
    condition: str = ""  # if given, some name in the model must match it


@dataclass(frozen=True)
class NameMap:
    rename: tuple[Rename, ...] = ()
    fused: dict[str, list[str]] = field(default_factory=dict)
    fused_by_group: dict[str, list[str]] = field(default_factory=dict)
    transposed: str | None = None
    inputs: str | None = None
    outputs: str | None = None
    sequence_first: bool | None = None

    def then(self, other: NameMap) -> NameMap:
        """This map, followed by another whose settings win."""
        settings = {name: value for name, value in vars(other).items() if value is not None}
        settings["rename"], settings["fused"] = self.rename + other.rename, self.fused | other.fused
        settings["fused_by_group"] = self.fused_by_group | other.fused_by_group
        return replace(self, **settings)

    def renames_for(self, names: Collection[str]) -> list[tuple[str, str]]:
        """The patterns and replacements that apply to a model with these names."""
        return [
            (pattern, replacement)
            for pattern, replacement, condition in self.rename
            if not condition or any(re.search(condition, name) for name in names)
        ]


def map_for(own: str, chosen: Sequence[str]) -> NameMap:
    """The stack's `own` bundled map, if it has one and no other is chosen; then the chosen maps in their order."""
    result = NameMap()
    for name in chosen if not own or set(BUNDLED) & set(chosen) else [own, *chosen]:
        result = result.then(load_map(name))
    return result


def load_map(name: str) -> NameMap:
    """A bundled map by its name, or a file."""
    path = _FOLDER / f"{name}.json" if name in BUNDLED else Path(name)
    data = read_json_object(path)
    if (data.get("format"), data.get("version")) != (FORMAT, VERSION):
        raise AlignError(f'{path}: a name map starts with "format": "{FORMAT}", "version": {VERSION}')
    for key in data:
        if key not in _KEYS:
            raise AlignError(f"{path}: unknown key {key!r}{did_you_mean(key, _KEYS)}")
    if not isinstance(data.get("sequence_first", False), bool):
        raise AlignError(f"{path}: sequence_first must be true or false")
    if not isinstance(rules := data.get("rename", []), list):
        raise AlignError(f"{path}: rename must be a list")
    return NameMap(
        tuple(_rename(rule, path) for rule in rules),
        _fusions(data.get("fused", {}), None, f"{path}: fused"),
        _fusions(data.get("fused_by_group", {}), 3, f"{path}: fused_by_group"),
        sequence_first=data.get("sequence_first"),
        **{key: _pattern(data[key], f"{path}: {key}") for key in _PATTERNS if key in data},
    )


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def _pattern(pattern: Any, where: str, replacement: str = "") -> str:
    try:
        re.sub(pattern, replacement, "")
    except (re.error, TypeError, IndexError, OverflowError, RecursionError) as error:
        raise AlignError(f"{where}: cannot use {pattern!r} as a regular expression: {error}") from None
    return pattern


def _rename(rule: Any, path: Path) -> Rename:
    if not _is_texts(rule) or len(rule) not in (2, 3):
        raise AlignError(f"{path}: rename: expected [PATTERN, REPLACEMENT] and perhaps a condition, found {rule!r}")
    rename = Rename(*rule)
    _pattern(rename.pattern, f"{path}: rename", rename.replacement)
    _pattern(rename.condition, f"{path}: rename")
    return rename


def _fusions(table: Any, count: int | None, where: str) -> dict[str, list[str]]:
    if not isinstance(table, dict) or not all(_is_texts(v) and count in (None, len(v)) for v in table.values()):
        raise AlignError(f"{where} must map each fused name to a list of {count or 'its'} parts, found {table!r}")
    return table
