"""Each hypothesis registers where it is defined, in a group and with a rank. The lowest rank is tried first."""

from __future__ import annotations

import bisect
import enum
import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path

from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair

Hypothesis = Callable[[Pair], Cause | None]


class Group(enum.Enum):
    CHOICES = "a top-k chose other entries"
    LOST_PRECISION = "one side is far from its lifted truth"
    VALUES = "any other difference; a specific hypothesis ranks before a general one that would fit as well"
    PARTS = "where a difference lies, or a fit of many numbers; it holds only for the window that it saw"


_REGISTERED: dict[Group, list[tuple[int, Hypothesis]]] = {group: [] for group in Group}


def hypothesis(group: Group, *, rank: int) -> Callable[[Hypothesis], Hypothesis]:
    def register(function: Hypothesis) -> Hypothesis:
        if taken := next((other for place, other in _REGISTERED[group] if place == rank), None):
            raise ValueError(f"{function.__name__} cannot have rank {rank} in {group.name}: {taken.__name__} has it")
        bisect.insort(_REGISTERED[group], (rank, function))
        return function

    return register


def hypotheses(group: Group) -> list[Hypothesis]:
    _import_all()
    return [function for _, function in _REGISTERED[group]]


@functools.cache
def _import_all() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
