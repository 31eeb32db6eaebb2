"""One recipe file: its keys with the trainer's defaults filled in, and a record of which were looked at."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any, Literal, NamedTuple

from alignment.errors import AlignError
from alignment.files import parse_json
from alignment.yamlio import read_yaml_mapping

Stack = Literal["paddle", "swift"]

TRAINERS = {"paddle": "PaddleFormers", "swift": "ms-swift"}
EXTRA = "megatron_extra_kwargs"

_MAX_COUNT = 10**12
_FORK_DEFAULTS = {"deterministic_mode": False, "use_accuracy_compatible": False}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Value(NamedTuple):
    value: Any  # None: only a run can tell
    source: str  # the keys that it comes from


Settings = dict[str, Value]


@functools.cache
def defaults() -> dict[str, dict[str, Any]]:
    return read_yaml_mapping(Path(__file__).with_name("defaults.yaml"))


class Recipe:
    def __init__(self, path: Path, stack: Stack) -> None:
        self.path, self.stack = path, stack
        self.given = {str(key): value for key, value in read_yaml_mapping(path).items() if value is not None}
        self.defaults = _FORK_DEFAULTS | defaults()[stack] | defaults()[f"{stack}_model"]
        self.read: set[str] = set()
        self._check_vocabulary()
        self._spelling = self._merge_extra() if stack == "swift" else {}

    def _check_vocabulary(self) -> None:
        other: Stack = "swift" if self.stack == "paddle" else "paddle"
        own = self.given.keys() & (defaults()[self.stack].keys() - defaults()[other].keys())
        foreign = self.given.keys() & (defaults()[other].keys() - self.defaults.keys())
        if len(foreign) > len(own):
            raise AlignError(
                f"{self.path}: has {TRAINERS[other]}'s keys, such as {min(foreign)}; give Paddle's recipe first"
            )
        if not self.given.keys() & self.defaults.keys():
            raise AlignError(f"{self.path}: has none of the training keys of {TRAINERS[self.stack]}")

    def _merge_extra(self) -> dict[str, str]:
        """ms-swift hands these straight to Megatron's config, over its own arguments."""
        extra = self.given.pop(EXTRA, {})
        extra = parse_json(extra, f"{self.path}: {EXTRA}") if isinstance(extra, str) else extra
        if not isinstance(extra, dict):
            raise AlignError(f"{self.path}: {EXTRA} must be a mapping")
        self.given |= {str(key): value for key, value in extra.items() if value is not None}
        return {str(key): f"{EXTRA}.{key}" for key in extra}

    def spelling(self, key: str) -> str:
        return self._spelling.get(key, key)

    def source(self, *keys: str) -> str:
        return ", ".join(self.spelling(key) if key in self.given else f"default {key}" for key in keys)

    def get(self, key: str, kind: type) -> Any:
        """The value as a `kind`, or None. Both trainers accept numbers and booleans in quotes."""
        self.read.add(key)
        raw = self.given.get(key, self.defaults[key])
        if raw is None:
            return None
        value = _convert(raw[0] if isinstance(raw, list) and len(raw) == 1 else raw, kind)
        if value is None:
            wanted = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}[kind]
            raise AlignError(f"{self.path}: {self.spelling(key)} must be {wanted}, found {raw!r:.60}")
        return value

    def value(self, key: str, kind: type) -> Value:
        return Value(self.get(key, kind), self.source(key))

    def count(self, key: str) -> int:
        if (value := self.get(key, int)) < 1:
            raise AlignError(f"{self.path}: {key} must be at least 1, found {value}")
        return int(value)


def _convert(raw: Any, kind: type) -> Any:
    if not isinstance(raw, str | int | float):
        return None
    if kind is bool:
        return _TRUTH.get(str(raw).lower())
    if kind is str:
        return raw if isinstance(raw, str) else None
    try:
        number = math.nan if isinstance(raw, bool) else float(raw)
    except (ValueError, OverflowError):
        return None
    if kind is int:
        return int(number) if number.is_integer() and abs(number) <= _MAX_COUNT else None
    return number if math.isfinite(number) else None
