"""Which of one side's values the other side has too."""

from __future__ import annotations

import functools
import math
import re
import time
from collections.abc import Iterable, Sequence

import numpy as np

from alignment.descent import numbers
from alignment.descent.kinds import MOVES, kind_of
from alignment.dump.operations import Operation, Trace, thinned

_FEW = 8  # numbers


class Side:
    """The operations that lead to one tensor on one side, with their results as sets of numbers."""

    def __init__(self, name: str, trace: Trace, ends: Sequence[int], deadline: float) -> None:
        """`deadline` is on the clock of this thread's CPU time."""
        self.name, self.ends, self._deadline = name, list(ends), deadline
        self.operations = {number: trace.operations[number] for number in trace.leading_to(ends)}
        self.numbers, self.moves = functools.cache(self._numbers), functools.cache(self._moves)
        self.pattern = functools.cache(lambda number: numbers.pattern(np.asarray(self[number].values)))

    def __getitem__(self, number: int) -> Operation:
        return self.operations[number]

    def kind(self, number: int) -> str:
        return kind_of(self[number].name)

    @functools.cached_property
    def gradients(self) -> set[int]:
        """The values that come from a gradient. A backward pass may also compute its forward's values again."""
        found: set[int] = set()
        for number, each in self.operations.items():
            is_root = not each.operands and math.prod(each.shape) == 1
            starts = each.scale and (is_root or re.search(r"_grad\)|[_a-z][bB]ackward", each.name))
            if (starts or found.intersection(each.operands)) and each.dtype.startswith(("float", "bfloat")):
                found.add(number)
        return found

    def _numbers(self, number: int) -> np.ndarray:
        values, is_gradient = self[number].values, number in self.gradients  # a loss's gradient may well be 2
        return np.empty(0) if values is None else numbers.telling(values, round_too=is_gradient)

    def forms(self, number: int) -> list[np.ndarray]:
        """One trainer backpropagates sums and another means, so a gradient also counts without that scale."""
        if time.thread_time() > self._deadline:  # every search of the other side comes by here
            raise TimeoutError("there are too many operations to pair in the time allowed")
        found, scale = self.numbers(number), self[number].scale
        return [found] if scale in (0, 1) else [found, found / scale]

    def is_discrete(self, number: int) -> bool:
        """A mask, indices, or a round constant."""
        return self[number].values is not None and not len(self.numbers(number))

    def _moves(self, number: int) -> bool:
        """Whether the operation only rearranges or picks numbers, and computes none."""
        operation = self[number]
        if operation.values is None or self.is_discrete(number):
            return self.kind(number) in MOVES
        given = [self.numbers(each) for each in operation.operands]
        return bool(given) and bool(numbers.found_in(self.numbers(number), np.sort(np.concatenate(given)), 0).all())

    def dropped(self, number: int) -> np.ndarray:
        """The numbers that a mask, a ReLU or a clip has replaced, if the operation is one."""
        kept, size = self.numbers(number), math.prod(self[number].shape)
        for operand in self[number].operands if self.kind(number) not in MOVES and len(kept) > _FEW else ():
            given = self.numbers(operand)
            has_fewer = math.prod(self[operand].shape) == size and len(given) > len(kept)
            if has_fewer and np.count_nonzero(~numbers.found_in(kept, given, 0)) <= 2:  # a clip adds its bounds
                return given[~numbers.found_in(given, kept)]
        return np.empty(0)


class Sharing:
    """In float64. A value is shared if the other side computed all its numbers, in any order and in any pieces."""

    tolerance = numbers.TOLERANCE

    def __init__(self, ours: Side, theirs: Side) -> None:
        self.ours, self.theirs = ours, theirs
        self._shared: dict[int, bool] = {}
        self._arranged_alike = functools.cache(self._are_arranged_alike)
        self._thinning = max((each.thinning for each in theirs.operations.values()), default=0)

    @functools.cached_property
    def _pool(self) -> np.ndarray:
        """All numbers that the other side computed, sorted. Operations that only move data add none."""
        theirs = self.theirs
        made = [n for n, each in theirs.operations.items() if not self._only_repeats(n, each)]
        constants = [np.abs(each.constants) for each in theirs.operations.values()]
        return np.sort(np.concatenate([np.empty(0), *constants, *(form for n in made for form in theirs.forms(n))]))

    def _only_repeats(self, number: int, operation: Operation) -> bool:
        given = [self.theirs[each] for each in operation.operands]
        whole = all(each.values is not None and (each.scale, each.thinning) == (operation.scale, 0) for each in given)
        return bool(given) and whole and self.theirs.kind(number) in ("reshape", "transpose", "slice", "repeat")

    def is_shared(self, number: int) -> bool:
        if number not in self._shared:
            self._shared[number] = bool(len(self.ours.numbers(number))) and self._has(number)
        return self._shared[number]

    def _has(self, number: int) -> bool:
        for form in self.ours.forms(number):
            kept = thinned(form, self._thinning)
            if numbers.found_in(kept if len(kept) >= _FEW else form, self._pool, self.tolerance).all():
                return self._drops_alike(number)
        return False

    def _drops_alike(self, number: int) -> bool:
        """Whether the other side masks the same numbers.

        Finding the kept numbers is not enough, since an unmasked tensor has them too.
        """
        dropped, kept = self.ours.dropped(number), self.ours.numbers(number)
        if not len(dropped) or self._thinning:
            return True
        if number in self.ours.gradients:
            dropped, kept = (each / (self.ours[number].scale or 1) for each in (dropped, kept))
        covered = np.zeros(len(kept), bool)
        for theirs in (form for each in self.theirs.operations for form in self.theirs.forms(each)):
            if np.count_nonzero(numbers.found_in(dropped, theirs, self.tolerance)) <= len(dropped) // 1000:
                covered |= numbers.found_in(kept, theirs, self.tolerance)
        return bool(covered.all())

    def are_equal(self, ours: int, theirs: int) -> bool:
        pairs = ((a, b) for a in self.ours.forms(ours) for b in self.theirs.forms(theirs))
        return any(numbers.same_set(a, b, self.tolerance) for a, b in pairs)

    def is_among(self, ours: int, theirs: Sequence[int]) -> bool:
        """Whether those of the other side's values have all the numbers of this one between them."""
        pool = np.sort(np.concatenate([np.empty(0), *(form for each in theirs for form in self.theirs.forms(each))]))
        forms = self.ours.forms(ours)
        return any(len(form) and numbers.found_in(form, pool, self.tolerance).all() for form in forms)

    def partners(self, number: int) -> list[int]:
        return [each for each in self.theirs.operations if self.are_equal(number, each)]

    def is_arranged_alike(self, number: int, among: Iterable[int] | None = None) -> bool:
        """A mask of another size may be the same one broadcast. It counts only if none has the same size."""
        others = list(self.theirs.operations if among is None else among)
        if self.ours.is_discrete(number):
            values, shares = self.ours.pattern(number)
            others = [n for n in others if self.theirs.is_discrete(n) and self.theirs.pattern(n)[1] == shares]
            if not any(self.theirs.pattern(each)[0].size == values.size for each in others):
                return bool(others)
        return any(self._arranged_alike(number, each) for each in others)

    def _are_arranged_alike(self, ours: int, theirs: int) -> bool:
        """Whether the two are one tensor, but for the order of its axes."""
        a, b = self.ours[ours].values, self.theirs[theirs].values
        if a is None or b is None or self.ours.is_discrete(ours) != self.theirs.is_discrete(theirs):
            return False
        if self.ours.is_discrete(ours):
            return numbers.same_arrangement(self.ours.pattern(ours)[0], self.theirs.pattern(theirs)[0])
        if not self.are_equal(ours, theirs):
            return False
        return numbers.same_arrangement(a, b * (self.ours.numbers(ours)[-1] / self.theirs.numbers(theirs)[-1]))

    def is_proportional(self, number: int) -> bool:
        ours = self.ours.numbers(number)
        return any(numbers.proportional(ours, self.theirs.numbers(each)) for each in self.theirs.operations)


class NativeSharing(Sharing):
    """In float32 or narrower, where a large pool has most numbers by chance. Whole tensors are compared instead."""

    def __init__(self, ours: Side, theirs: Side, distance: float) -> None:
        """`distance` is how far apart two tensors may be, relative to their size; 0 asks for equal bits."""
        super().__init__(ours, theirs)
        self.tolerance, self._distance = 0.0, distance
        self._sorted: dict[Operation, np.ndarray] = {}

    def _has(self, number: int) -> bool:
        ours = self.ours
        if self.partners(number):
            return True
        given = [each for each in ours[number].operands if not ours.is_discrete(each)]
        if given and ours.kind(number) in MOVES and ours.moves(number):
            return all(map(self.is_shared, given))
        return not self._distance and ours[number].dtype in ("float32", "float64") and super()._has(number)

    def are_equal(self, ours: int, theirs: int) -> bool:
        if super().are_equal(ours, theirs) and (self.ours[ours].dtype in ("float32", "float64") or self._distance):
            return True
        a, b = self.ours[ours], self.theirs[theirs]
        if a.values is None or b.values is None or a.values.size != b.values.size or self.theirs.is_discrete(theirs):
            return False
        x, y = self._in_order(a), self._in_order(b)
        return bool(np.linalg.norm(x - y) <= self._distance * np.linalg.norm(x))

    def _in_order(self, operation: Operation) -> np.ndarray:
        if operation not in self._sorted:
            self._sorted[operation] = numbers.magnitudes(np.asarray(operation.values)) / (operation.scale or 1)
        return self._sorted[operation]
