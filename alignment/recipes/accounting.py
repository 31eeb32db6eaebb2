"""The keys that no setting reads. Each has no effect, cannot change the answer, or makes the check incomplete."""

from __future__ import annotations

import difflib
import functools
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from alignment.errors import did_you_mean
from alignment.recipes.recipe import Recipe, Value, same
from alignment.recipes.report import Difference, Report
from alignment.yamlio import read_yaml_mapping

_REASONS = {
    "rounding": "it changes only the rounding",
    "inputs": "only a run shows which batches and weights it leads to",
}
_UNKNOWN_EFFECT = "the recipes give it different values; what it does, and from which step, is not known to this check"
_SECRET = re.compile(r"(token|key|secret|password)$", re.IGNORECASE)
_MAX_SHOWN = 200


@functools.cache
def _patterns() -> dict[str, dict[str, str]]:
    return read_yaml_mapping(Path(__file__).with_name("keys.yaml"))


def _group(recipe: Recipe, key: str) -> str | None:
    for group, lists in _patterns().items():
        if any(fnmatchcase(key, pattern) for pattern in f"{lists['both']} {lists[recipe.stack]}".split()):
            return group
    return None


def _shown(key: str, value: Any) -> str:
    if _SECRET.search(key):
        return "<redacted>"
    try:
        text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    except TypeError:  # YAML allows a date as a key
        text = str(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def account_for_keys(recipes: tuple[Recipe, Recipe], report: Report) -> None:
    disputed = _disputed_templates(*recipes)
    for recipe, other in (recipes, recipes[::-1]):
        for key, value in recipe.given.items():
            label, group = f"{recipe.stack}: {recipe.spelling(key)}", _group(recipe, key)
            line = f"{label} = {_shown(key, value)}"
            if key in disputed:
                report.leave_open(key, f"{line}; the other recipe asks for another template")
            elif group == "no_effect" or key in recipe.unused:
                report.ignored.append(label)
            elif key in recipe.read and group != "inputs":
                continue
            elif group:
                report.not_compared.append(f"{line}; {_REASONS[group]}")
            else:
                _account_for_unknown(key, line, recipe, other, report)


def _account_for_unknown(key: str, line: str, recipe: Recipe, other: Recipe, report: Report) -> None:
    value = recipe.given[key]
    both_give = key in other.given and key not in other.read | other.unused and not _group(other, key)
    if both_give and not same(value, other.given[key]):
        if recipe.stack == "paddle":
            values = {
                str(each.stack): Value(_shown(key, each.given[key]), each.spelling(key)) for each in (recipe, other)
            }
            report.add(Difference(1, "load", key, _UNKNOWN_EFFECT, values))
    elif both_give or (key not in other.given and key in other.shared_defaults and same(value, other.defaults[key])):
        report.not_compared.append(f"{line}; the other side has the same value")
    elif key in recipe.defaults and same(value, recipe.defaults[key]):
        report.not_compared.append(f"{line}; this is its default")
    else:
        # Most unknown keys are real ones, so only a very near miss is called a slip.
        absent = () if key in recipe.defaults else recipe.defaults.keys() - recipe.given.keys()
        near = difflib.get_close_matches(key, absent, cutoff=0.9)
        report.leave_open(key, f"{line}; it may change the numbers{did_you_mean(key, near)}", recipe.spelling(key))


def _disputed_templates(paddle: Recipe, swift: Recipe) -> set[str]:
    """The trainers call one template by different names, such as glm4_moe and glm4_5, but those start alike."""
    disputed = set()
    names = [str(recipe.given.get("template", "")).lower() for recipe in (paddle, swift)]
    if all(names) and len({re.split(r"[^a-z]", name)[0] for name in names}) > 1:
        disputed |= {"template"}
    switches = paddle.given.get("use_template"), swift.given.get("use_chat_template")
    if None not in switches and not same(*switches):
        disputed |= {"use_template", "use_chat_template"}
    return disputed
