"""YAML without PyYAML's traps: `1e-6` is a number, a repeated key is an error, and aliases cannot blow up."""

from __future__ import annotations

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from alignment.errors import AlignError
from alignment.files import MAX_NESTING, check_nesting, read_text

MAX_YAML_BYTES = 1 << 20
MAX_YAML_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"key {key.value!r} appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def _check_size(text: str, where: object) -> None:
    """Count values as they would be with every alias expanded, from the event stream and before building any."""
    total = 0
    anchors: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            anchors[event.anchor] = MAX_YAML_VALUES + 1  # an alias inside its own anchor never ends
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchors[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            total += anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        if len(open_collections) > MAX_NESTING:
            raise AlignError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels")
        if total > MAX_YAML_VALUES:
            raise AlignError(f"{where}: expands to more than the limit of {MAX_YAML_VALUES:,} values")


def parse_yaml(text: str, where: object) -> Any:
    try:
        _check_size(text, where)
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AlignError(f"{where}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError, RecursionError) as error:
        # PyYAML's scalar constructors let Python's own errors out, as for `2026-13-45` or `!!bool maybe`.
        raise AlignError(f"{where}: not valid YAML: {' '.join(str(error).split())}") from None
    check_nesting(value, where)  # aliases can nest deeper than the text does
    return value


def read_yaml_mapping(path: Path) -> dict[str, Any]:
    value = parse_yaml(read_text(path, MAX_YAML_BYTES), path)
    if not isinstance(value, dict):
        found = "nothing" if value is None else type(value).__name__
        raise AlignError(f"{path}: expected a YAML mapping of keys to values, found {found}")
    return value
