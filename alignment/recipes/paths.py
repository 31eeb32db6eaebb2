"""The files that a recipe names. A side runs in a folder of its own, so relative paths have to become absolute."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PATH_KEY = re.compile(
    r"(^|_)(model|path|dataset|dataset_info|adapters?|plugins|checkpoint|system|input_dir|new_special_tokens)$"
)
_SAMPLE_COUNT = re.compile(r"#\d+$")  # ms-swift's way to take a part of a data set


def anchored(keys: Mapping[str, Any], folders: Sequence[Path]) -> dict[str, Any]:
    """Each path is looked for in the folders, in order. One that is in none of them may be a name on a hub."""
    return {key: _anchored(value, folders) if _PATH_KEY.search(key) else value for key, value in keys.items()}


def _anchored(value: Any, folders: Sequence[Path]) -> Any:
    if isinstance(value, list):
        return [_anchored(each, folders) for each in value]
    if not isinstance(value, str) or not value.strip():
        return value
    if found := _find(value, folders):
        return found
    parts = [_find(part.strip(), folders) for part in value.split(",")]  # PaddleFormers' way to name several
    return ",".join(map(str, parts)) if all(parts) else value


def _find(name: str, folders: Sequence[Path]) -> str | None:
    file = _SAMPLE_COUNT.sub("", name)
    for folder in folders if file else ():
        path = os.path.abspath(folder / os.path.expanduser(file))  # noqa: PTH100, PTH111 (links stay; never raises)
        if os.path.exists(path):  # noqa: PTH110 (never raises)
            return path + name.removeprefix(file)
    return None
