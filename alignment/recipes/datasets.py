"""The data files that two recipes name. A run reads only their first rows, so the rest is compared here."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from alignment.errors import AlignError
from alignment.recipes.batches import NAME
from alignment.recipes.recipe import Recipe
from alignment.result import Finding, RecipeKey

_KEY = {"swift": "dataset", "paddle": "train_dataset_path"}
_FILE = re.compile(r"^[./~]|\.(jsonl?|csv|txt|parquet)(#\d+)?$")
# The keys of a sample that hold its text, in both libraries' formats.
_TEXT_KEYS = {"messages", "content", "src", "tgt", "system", "query", "response", "text", "instruction", "output"}
_SHOWN = 100


def entries(recipe: Recipe) -> list[str]:
    given = recipe.given.get(_KEY[recipe.stack], [])
    names = str(given).split(",") if recipe.stack == "paddle" and given else given
    return [str(name).strip() for name in (names if isinstance(names, list) else [names])]


def require_files(recipe: Recipe) -> None:
    """ms-swift takes a file that is not there for a name on a hub, and fails much later."""
    for name in entries(recipe):
        if _FILE.search(name) and not Path(_split(name)[0]).exists():
            raise AlignError(f"{recipe.path}: {_KEY[recipe.stack]}: {name}: no such file, here or beside the recipe")


class Files(NamedTuple):
    """What reading both sides' files showed."""

    finding: Finding | None = None  # about the first sample whose text differs
    number: int = 0  # of that sample
    gap: str = ""  # what to say if the files decide nothing

    def beyond(self, equal_rows: int) -> tuple[list[Finding], list[str]]:
        """The finding, or else what could not be compared.

        The first `equal_rows` rows were equal on both sides. A difference among those is only one of file format.
        """
        if self.finding and self.number > equal_rows:
            return [self.finding], []
        return [], [self.gap] * bool(self.gap)


def compare_files(recipes: Mapping[str, Recipe]) -> Files:
    ours, theirs = names = [entries(recipe) for recipe in recipes.values()]
    if ours == theirs:
        return Files()
    gap = (
        f"the sides read different data ({', '.join(ours)}; {', '.join(theirs)}), and only the first rows were compared"
    )
    try:
        pairs = itertools.zip_longest(*map(_samples, names))
        number, pair = next(((n, pair) for n, pair in enumerate(pairs, 1) if pair[0] != pair[1]), (0, ()))
    except (OSError, ValueError, RecursionError):
        return Files(gap=gap)
    if not number:
        return Files()
    cause = f"the data files differ from sample {number:,}"
    finding = Finding(step=1, phase="load", name=NAME, cause=cause, cause_kind="dataset")
    for (side, recipe), own, sample in zip(recipes.items(), names, pair, strict=True):
        finding.text[side] = json.dumps(sample, ensure_ascii=False)[:_SHOWN] if sample else "(the data ends)"
        finding.recipe[side] = RecipeKey(key=_KEY[recipe.stack], value=", ".join(own))
    return Files(finding, number, gap)


def _split(name: str) -> tuple[str, int | None]:
    file, _, count = name.rpartition("#")
    return (file, int(count)) if file and count.isdecimal() else (name, None)


def _samples(names: Sequence[str]) -> Iterator[list[str]]:
    """Each sample's texts, in an order that no format changes. Raises ValueError for what is not JSON lines of text."""
    for file, count in map(_split, names):
        with Path(file).open(encoding="utf-8-sig") as lines:
            for line in itertools.islice(filter(str.strip, lines), count):
                if not (texts := sorted(filter(None, _texts(json.loads(line))))):
                    raise ValueError(file)
                yield texts


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (text for each in value for text in _texts(each))
    elif isinstance(value, dict):
        yield from (text for key, each in value.items() if key in _TEXT_KEYS for text in _texts(each))
