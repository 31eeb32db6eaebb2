"""The copy of a recipe that is run, and the list of what was changed in it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alignment.errors import AlignError, did_you_mean
from alignment.files import write_atomic

FILE = "recipe.json"

LIFT = "for the float64 run"
PRECISION = "for the case's precision"
SHORT_RUN = "for a short run that writes only to its own folder"
OVERRULED = "as the library itself sets it in bf16"
CPU = "for a CPU"
LAYOUT = "for the ranks that it ran on"
RESUME = "for train.resume_after"
SAME_BATCH = "for the same batch on both sides"


def defaults_of(*classes: Any) -> dict[str, Any]:
    """The keys that the installed library accepts. Forks and releases differ."""
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for each in classes
        for field in dataclasses.fields(each)
    }


class Copy:
    def __init__(self, keys: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.keys, self._defaults = dict(keys), defaults
        self.changes: list[dict[str, Any]] = []

    def require_known_keys(self, library: str, file: str) -> None:
        for key in self.keys:
            if key not in self._defaults:
                problem = f"the installed {library} has no key {key}{did_you_mean(key, self._defaults)}"
                raise AlignError(f"{file}: {problem}" if file else problem)

    def get(self, key: str) -> Any:
        value = self.keys.get(key, self._defaults.get(key))
        return None if value is dataclasses.MISSING else getattr(value, "value", value)  # a default may be an enum

    def set(self, reason: str, **values: Any) -> None:
        """A key that the library lacks is passed over. None removes a key, which leaves it at its default."""
        for key, value in values.items():
            was = self.get(key)
            if key not in self._defaults or (key not in self.keys if value is None else _same(was, value)):
                continue
            self.keys = {name: each for name, each in self.keys.items() if name != key}
            self.keys |= {} if value is None else {key: value}
            self.note(reason, key, was, value)

    def note(self, reason: str, key: str, was: Any, now: Any) -> None:
        self.changes.append({"key": key, "was": was, "now": now, "reason": reason})

    def write(self, folder: Path) -> Path:
        write_atomic(folder / FILE, json.dumps(self.keys, indent=1, ensure_ascii=False))
        return folder / FILE


def _same(a: Any, b: Any) -> bool:
    """Both libraries take numbers and booleans in quotes."""
    return str(a).lower() == str(b).lower()
