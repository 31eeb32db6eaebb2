"""One recipe file: its keys with the trainer's defaults filled in, and a record of which were looked at."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from alignment.errors import AlignError
from alignment.files import parse_json
from alignment.recipes.paths import anchored
from alignment.yamlio import read_yaml_mapping

Stack = Literal["paddle", "swift"]

TRAINERS = {"paddle": "PaddleFormers", "swift": "ms-swift"}
EXTRA = "megatron_extra_kwargs"

_MAX_COUNT = 10**12
_FORK_DEFAULTS = {"deterministic_mode": False, "use_accuracy_compatible": False}
# What paddleformers-cli always does. It has no keys for these, but a fork may, and would spell them as ms-swift does.
_PADDLE_FIXED = {"lora_dropout": 0.0, "target_modules": ["all-linear"]}
# A key that both trainers have, with the same meaning.
_SHARED_KEYS = ("moe_router_load_balancing_type", "enable_thinking")
_WANTED = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text", list: "a list of names"}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Value(NamedTuple):
    value: Any  # None: only a run can tell
    source: str  # the keys that it comes from


Settings = dict[str, Value]

# Values of a run whose length is given in epochs, and so depends on its data.
WHOLE_RUN = "the whole run"
NO_EPOCHS = "not used"


def share_of_run(fraction: float) -> str | int:
    return f"{fraction:g} of the run" if fraction else 0


@functools.cache
def defaults() -> dict[str, dict[str, Any]]:
    return read_yaml_mapping(Path(__file__).with_name("defaults.yaml"))


def stack_of(keys: Collection[str], path: Path) -> Stack:
    """The trainer whose own keys a recipe has more of."""
    paddle, swift = (defaults()[stack].keys() for stack in TRAINERS)
    counts = len((paddle - swift).intersection(keys)), len((swift - paddle).intersection(keys))
    if counts[0] == counts[1]:
        raise AlignError(f"{path}: is not a recipe for `megatron sft` or for `paddleformers-cli train`")
    return "paddle" if counts[0] > counts[1] else "swift"


def _overridden(keys: Mapping[Any, Any], options: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A mapping is merged into the recipe's own, and null removes a key."""
    merged = {str(key): value for key, value in keys.items()}
    for key, value in options.items():
        own = merged.get(key)
        own = parse_json(own, f"{path}: {key}") if key == EXTRA and isinstance(own, str) else own
        merged[key] = own | value if isinstance(own, dict) and isinstance(value, dict) else value
    return {key: value for key, value in merged.items() if value is not None}


class Recipe:
    def __init__(
        self, path: Path, stack: Stack | None = None, options: Mapping[str, Any] = {}, folders: Sequence[Path] = ()
    ) -> None:
        """Without a `stack`, the keys decide it.

        `options` override keys, and relative paths are looked up in `folders`.
        """
        self.path, self.raw = path, anchored(_overridden(read_yaml_mapping(path), options, path), folders)
        self.stack = stack = stack or stack_of(self.raw, path)
        self.given, self._options, self._folders = dict(self.raw), options, folders
        self.defaults = _FORK_DEFAULTS | defaults()[stack] | defaults()[f"{stack}_model"]
        self.read: set[str] = set()
        self.unused: set[str] = set()  # keys that have no effect, given the others
        self._check_vocabulary()
        self.defaults |= defaults()[f"{stack}_other"] | (_PADDLE_FIXED if stack == "paddle" else {})
        self.shared_defaults = self.defaults.keys() & _SHARED_KEYS
        self._spelling = self._merge_extra() if stack == "swift" else {}
        if stack == "swift" and isinstance(self.given.get("ENV"), dict):
            self.given |= {f"ENV.{name}": value for name, value in self.given.pop("ENV").items()}

    def with_keys(self, options: Mapping[str, Any]) -> Recipe:
        return Recipe(self.path, self.stack, {**self._options, **options}, self._folders)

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

    def mark_unused(self, *patterns: str) -> None:
        self.unused.update(key for key in self.given if any(fnmatchcase(key, pattern) for pattern in patterns))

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
        value = _names(raw) if kind is list else _convert(_unwrapped(raw), kind)
        if value is None:
            raise AlignError(f"{self.path}: {self.spelling(key)} must be {_WANTED[kind]}, found {raw!r:.60}")
        return value

    def value(self, key: str, kind: type) -> Value:
        return Value(self.get(key, kind), self.source(key))

    def or_config(self, key: str, kind: type, config: dict[str, Any], config_key: str) -> Value:
        own = self.value(key, kind)
        if key not in self.given and isinstance(config.get(config_key), int | float):
            return Value(config[config_key], f"{config_key} in config.json")
        return own

    def or_else(self, key: str, kind: type, absent: Any) -> Value:
        return Value(self.get(key, kind) or absent, self.source(key))

    def count(self, key: str) -> int:
        if (value := self.get(key, int)) < 1:
            raise AlignError(f"{self.path}: {key} must be at least 1, found {value}")
        return int(value)


def same(a: Any, b: Any) -> bool:
    """Whether two raw values are equal, however they are spelt."""
    a, b = _unwrapped(a), _unwrapped(b)
    for kind in (float, bool):
        ours, theirs = _convert(a, kind), _convert(b, kind)
        if ours is not None and theirs is not None:
            return bool(ours == theirs)
    return bool(a == b)


def _unwrapped(raw: Any) -> Any:
    return raw[0] if isinstance(raw, list) and len(raw) == 1 else raw


def _names(raw: Any) -> list[str] | None:
    names = raw.split() if isinstance(raw, str) else raw
    return sorted(set(names)) if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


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
