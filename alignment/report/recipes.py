"""The words for what a run of two recipes adds to a result: keys to change, and the keys that were changed."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from alignment.result import Finding, RecipeKey, Result


def details(finding: Finding) -> Iterator[tuple[str, str]]:
    """A label and a line, for each side's text and key."""
    width = max(map(len, [*finding.text, *finding.recipe]), default=0) + 1
    for side, text in finding.text.items():
        yield "text", f"{side + ':':{width}} {text}"
    before = None
    for side, key in finding.recipe.items():
        yield "recipe", f"{side + ':':{width}} {_advice(key, before)}"
        before = key


def changes(result: Result) -> Iterator[str]:
    """One line for each side and reason."""
    for name, side in result.sides.items():
        by_reason: dict[str, list[str]] = {}
        for change in side.changes:
            what = f"{change.key} removed" if change.now is None else f"{change.key}={_value(change.now)}"
            by_reason.setdefault(change.reason, []).append(what)
        yield from (f"{name}, {reason}: {', '.join(keys)}" for reason, keys in by_reason.items())


def _advice(key: RecipeKey, before: RecipeKey | None) -> str:
    """`before` is the other side's key, if its line comes first."""
    now = f"{key.key} is {'not set' if key.value is None else _value(key.value)}"
    now += " (the default)" if key.default and key.value is not None else ""
    if key.aligned is None:
        return now
    lead = "to align,"
    if before and before.aligned is not None:
        lead = "or instead" if before.aligned == key.value else "also"
    also = (f"remove {name}" if value is None else f"set {name} to {_value(value)}" for name, value in key.also.items())
    return " and ".join([f"{now}; {lead} set it to {_value(key.aligned)}", *also])


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
