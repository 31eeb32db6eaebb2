"""Each hypothesis registers where it is defined, in a group and with a rank. The lowest rank is tried first."""

from __future__ import annotations

import enum
from collections.abc import Callable

from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair
from alignment.ranked import Ranked

Hypothesis = Callable[[Pair], Cause | None]


class Group(enum.Enum):
    CHOICES = "a top-k chose other entries"
    LOST_PRECISION = "one side is far from its own float64 result"
    VALUES = "any other difference; a specific hypothesis ranks before a general one that would fit as well"
    PARTS = "where a difference lies, or a fit of many numbers; it holds only for the window that it saw"


_REGISTERED = {group: Ranked[Hypothesis](__package__) for group in Group}


def hypothesis(group: Group, *, rank: int) -> Callable[[Hypothesis], Hypothesis]:
    def register(function: Hypothesis) -> Hypothesis:
        _REGISTERED[group].add(rank, function.__name__, function)
        return function

    return register


def hypotheses(group: Group) -> list[Hypothesis]:
    return list(_REGISTERED[group])
