"""Which operations to look at, once it is known where the sides start to differ.

Sets of numbers hide a wrong order, sign or index until something is computed from it. So the first operation that
gives new numbers may be innocent, and the moves, masks and indices that feed it are suspects too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alignment.descent.kinds import PLAIN
from alignment.descent.parting import Parting
from alignment.descent.sharing import Side
from alignment.dump.operations import Operation

# Each library has its own way to turn a choice into indices, so these are unlike the other side's even when right.
_BOOKKEEPING = ("one_hot", "nonzero", "sort", "argsort", "scatter", "cumsum", "topk")
_RANKING = ("topk", "sort", "argsort", "argmax")
_MANY_ZEROS = 0.2  # as a share of the elements
_SHIFTS = ("roll", "flip")  # no layout needs them
_ARITHMETIC = ("add", "subtract", "slice", *_SHIFTS)  # where an offset would be


class Scaling(NamedTuple):
    constants: list[int]  # the operations that multiply by one
    changes: list[int]  # the operations whose results are no longer the other side's times a constant


def likely(ours: Parting, theirs: Parting) -> list[int]:
    """The operations that the values point to, the most likely to be at fault first."""
    side = ours.side
    is_traced = any(each.lines for each in theirs.side.operations.values())
    if not (is_traced or any(map(ours.sharing.is_shared, side.operations))):  # then the first operation means nothing
        return [*reversed(ours.own), *side.ends]
    choosing, bookkeeping = _choosing(ours, theirs)
    if not ours.own and (ranking := [n for n in ours.walk(side.ends, side.is_discrete) if side.kind(n) in _RANKING]):
        return [ranking[-1], *choosing, *bookkeeping]  # another choice from the same scores
    scaled, misplaced = scaling(ours), _misplaced(ours, theirs)
    factors = [*scaled.constants, *scaled.changes[:1]]
    leading = [each for each in ours.first if not ours.is_doubtful(each)] or factors or ours.first
    if not leading:  # it computes nothing new: numbers are lost or out of place, or the module is called wrongly
        return [*_zeroing(ours)[:1], *misplaced[:1], *choosing[:1], *side.ends[:1], *misplaced[1:]]
    best, choosing = leading[:1], [*choosing[:1], *_zeroing(ours)[:1]]
    alike = [each for each in theirs.first if theirs.side.kind(each) == side.kind(best[0])]
    if not alike:  # the sides may only take their steps in another order, and the fault lie in the next one
        shifts = [each for each in misplaced[:1] if side.kind(each) in _SHIFTS]
        later = [*ours.after(best[0])[:1], *misplaced[:1]]
        return [*best, *shifts, *choosing, *leading, *factors, *later, *bookkeeping[:1]]
    # Both do the same thing, so their operands differ: perhaps only in where the same numbers stand.
    is_same = any(side[best[0]].constants == theirs.side[each].constants for each in alike)
    is_moved = is_same and any(map(ours.sharing.partners, misplaced[:1]))
    best = [*misplaced[:1], *best] if is_moved else [*best, *misplaced[:1]]
    return [*best, *choosing, *leading, *factors, *bookkeeping[:1], *misplaced[1:]]


def wrong_operands(ours: Parting) -> list[Operation]:
    """The calls that gave the first operation a tensor which the other side does not use here."""
    given = (each for number in ours.first[:1] for each in ours.operands(number) if not ours.sharing.is_shared(each))
    return [Operation("result", ours.side[each].tapped_at) for each in given if not ours.side[each].scale]


def first_nan(side: Side) -> list[int]:
    """The operation that makes a NaN from none, on the way to a tensor that has one."""

    def has_nan(number: int) -> bool:
        return (values := side[number].values) is not None and bool(np.isnan(values).any())

    reached = {end for end in side.ends if has_nan(end)}
    for number in reversed(side.operations):
        reached.update(filter(has_nan, side[number].operands) if number in reached else ())
    return [number for number in sorted(reached) if side[number].lines][:1]


def possible(ours: Parting) -> Iterator[int]:
    """The other operations near them."""
    side = ours.side
    yield from (*ours.first, *filter(None, [ours.last_shared]))
    yield from (each for each in ours.own if not side.moves(each))
    yield from (*ours.own, *side.ends)
    yield from reversed(ours.walk(ours.edge, lambda _: True))


def scaling(ours: Parting) -> Scaling:
    """The operations that follow a first operation whose result is the other side's times a constant."""
    side, is_proportional = ours.side, ours.sharing.is_proportional
    reached, found = set(filter(is_proportional, ours.first)), Scaling([], [])
    for each in ours.own:
        if each not in reached and not reached.intersection(side[each].operands):
            continue
        if not is_proportional(each):
            found.changes.append(each)
            continue
        reached.add(each)
        if side[each].constants and not side.moves(each):
            found.constants.append(each)
    return found


def _misplaced(ours: Parting, theirs: Parting) -> list[int]:
    """The operations that rearranged an operand, if the other side has that operand in another arrangement."""
    side, sharing = ours.side, ours.sharing

    def is_move(each: int) -> bool:
        return each in ours.in_question and not side.is_discrete(each) and side.moves(each)

    def carries_disorder(each: int) -> bool:
        """An elementwise operation keeps a wrong order or sign."""
        return each in ours.in_question and bool(sharing.partners(each)) and not sharing.is_arranged_alike(each)

    unlike = [each for each in ours.edge if not sharing.is_arranged_alike(each, theirs.edge)]
    moves = filter(is_move, ours.walk(unlike, lambda each: is_move(each) or carries_disorder(each)))
    order = dict.fromkeys(_SHIFTS, -1) | {"transpose": 1, "reshape": 2, "copy": 3, "cast": 3}
    return sorted(moves, key=lambda n: (order.get(side.kind(n), 0), sharing.is_arranged_alike(n), -n))


def _zeroing(ours: Parting) -> list[int]:
    """The operations that put zeros where the other side has numbers, the latest first. What is left stays shared."""
    side = ours.side

    def zeros(number: int) -> float:
        return 0.0 if (values := side[number].values) is None else float(np.mean(values == 0))

    def loses(number: int) -> bool:
        given = ours.operands(number)
        is_written = side.kind(number) in ("masked_fill", "where", "copy", "scatter", "fill")
        return is_written and bool(given) and zeros(number) > max(map(zeros, given)) + _MANY_ZEROS

    found = (each for each in reversed(side.operations) if each in ours.in_question and side[each].lines)
    return [each for each in found if loses(each) and not ours.sharing.partners(each)]


def _used(parting: Parting) -> list[int]:
    """The masks and indices that take part in the values which only this side has, or in moving their operands."""
    side = parting.side
    moves = parting.walk(parting.edge, lambda each: not side.is_discrete(each) and side.moves(each))
    given = {each for number in (*parting.own, *moves) for each in side[number].operands}
    return [each for each in sorted({*given, *side.ends}) if side.is_discrete(each)]


def _choosing(ours: Parting, theirs: Parting) -> tuple[list[int], list[int]]:
    """The operations that make a mask or indices which the other side does not use.

    Those that only do bookkeeping are returned separately.
    """
    side, sharing, others = ours.side, ours.sharing, _used(theirs)
    used = [each for each in _used(ours) if not sharing.is_arranged_alike(each, others)]
    for each in used:  # it grows: a cast or reshape of a mask is that mask
        used += side[each].operands if side.kind(each) in PLAIN else ()
    found = ours.walk(
        used, lambda each: each in used or (side.is_discrete(each) and not sharing.is_arranged_alike(each))
    )

    def is_from_data(number: int) -> bool:
        return any(side[each].name and not side[each].lines for each in ours.walk([number], side.is_discrete))

    def is_bookkeeping(number: int) -> bool:
        return any(side.kind(each) in _BOOKKEEPING for each in ours.walk([number], side.is_discrete))

    near = set(ours.walk(ours.edge, lambda each: side.is_discrete(each) or side.moves(each)))
    made = [each for each in found if side[each].lines and side.kind(each) not in PLAIN]
    made.sort(key=lambda each: (not is_from_data(each), side.kind(each) not in _ARITHMETIC, each not in near))
    picked = [each for each in ours.chosen_from(used) if side[each].lines and not sharing.partners(each)]
    return [*picked, *(each for each in made if not is_bookkeeping(each))], list(filter(is_bookkeeping, made))
