"""Where one side's computation starts to differ from the other's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from alignment.descent.kinds import MOVES, PLAIN
from alignment.descent.sharing import Sharing


class Parting:
    """Found by walking back from the tensor that differs, until each path meets a value that both sides have.

    So two ways of computing one value, such as a fused kernel and its steps, are not reported.
    """

    def __init__(self, sharing: Sharing, *, backward: bool = False) -> None:
        self.sharing, self.side = sharing, sharing.ours
        self.in_question = self._of_backward() if backward else set(self.side.operations)
        self._is_own = functools.cache(self._is_own_value)
        starts = [each for end in self.side.ends for each in (end, *self.chosen_from([end], also_alike=True))]
        # The values that only this side has, in the order of execution.
        self.own = list(filter(self._is_own, self.walk(starts, lambda n: self._is_own(n) or self._is_unlike(n))))
        self.first = [each for each in self.own if not any(map(self._is_own, self._sources(each)))]
        self.first.sort(key=self.is_doubtful)

    def _of_backward(self) -> set[int]:
        """The operations that can be at fault in a backward pass.

        The forward pass was right, so the tensors that it saved are left out. Scalar factors stay in.
        """
        side, found = self.side, set(self.side.gradients)
        factors: set[int] = set()
        for number, each in side.operations.items():
            if is_factor := not each.shape and factors.issuperset(each.operands):
                factors.add(number)
            is_computed = each.scale and (side.kind(number) not in MOVES or found.intersection(each.operands))
            if is_factor or (is_computed and each.lines):
                found.add(number)
        return found if side.gradients else set(side.operations)

    def _is_own_value(self, number: int) -> bool:
        side = self.side
        is_made = bool(side[number].lines or side[number].operands)
        return (
            is_made and number in self.in_question and not (side.is_discrete(number) or self.sharing.is_shared(number))
        )

    def is_doubtful(self, number: int) -> bool:
        """Whether the operation may be harmless: it only moves data, or applies a factor before the other side."""
        side, operation = self.side, self.side[number]
        if not operation.lines or (side.kind(number) in MOVES and side.moves(number)):
            return True
        return not operation.constants and self.sharing.is_proportional(number)

    def walk(self, starts: Iterable[int], passes: Callable[[int], bool]) -> list[int]:
        seen: set[int] = set()
        pending = list(starts)
        while pending:
            if (number := pending.pop()) not in seen and passes(number):
                seen.add(number)
                pending += self.side[number].operands
        return sorted(seen)

    def _is_unlike(self, number: int) -> bool:
        """Whether it is a mask, or indices, that the other side lacks."""
        return self.side.is_discrete(number) and not self.sharing.is_arranged_alike(number)

    def chosen_from(self, choices: Iterable[int], *, also_alike: bool = False) -> list[int]:
        """The values from which the masks and indices were computed.

        Without `also_alike`, only for the masks and indices that the other side lacks.
        """
        side = self.side
        discrete = self.walk(choices, side.is_discrete if also_alike else self._is_unlike)
        return [each for number in discrete for each in side[number].operands if not side.is_discrete(each)]

    def _sources(self, number: int) -> list[int]:
        operands = self.side[number].operands
        return [*operands, *self.chosen_from(operands)]

    def operands(self, number: int) -> list[int]:
        """Those that hold numbers."""
        return [each for each in self.side[number].operands if not self.side.is_discrete(each)]

    def after(self, number: int) -> list[int]:
        """The next operations that compute something from this one's result."""
        reached, found = {number}, []
        for each in self.own:
            if each > number and reached.intersection(self.side[each].operands):
                if self.side.moves(each) and not len(self.side.dropped(each)):
                    reached.add(each)
                else:
                    found.append(each)
        return found

    @property
    def edge(self) -> list[int]:
        """The operands of the first differing operations. If there are none, only the order of the numbers differs."""
        return [each for number in self.first for each in self.side[number].operands] or self.side.ends

    @functools.cached_property
    def last_shared(self) -> int | None:
        """The operation that computed it, and not one that only moved it."""
        side, given = self.side, self.side[self.first[0]].operands if self.first else self.side.ends
        number = max((each for each in given if self.sharing.is_shared(each)), key=self._recency, default=None)
        while number is not None and side.moves(number) and not len(side.dropped(number)):
            number = max(self.operands(number), key=self._recency)
        return number

    def _recency(self, number: int) -> tuple[bool, int]:
        """A weight enters the trace when it is used, but it is older than any activation."""
        sources = self.walk([number], lambda each: each == number or self.side.kind(each) in PLAIN)
        oldest = [self.side[each] for each in (*sources, *self.side[sources[0]].operands)]
        return all(each.name for each in oldest), number
