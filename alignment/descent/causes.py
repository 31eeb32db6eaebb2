"""Causes that paired operations show. Each needs the sides to differ in one place, and to be alike after it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from alignment.descent.kinds import ACTIVATIONS, MOVES, PLAIN, spoken
from alignment.descent.numbers import proportional
from alignment.descent.parting import Parting
from alignment.descent.suspects import scaling
from alignment.dump.dtypes import DTYPES, roundoff

_AMPLIFIED = 100  # how much larger than one rounding an error may be, and still be put down to a cast
_FUNCTIONS = ACTIVATIONS | {"sum", "mean", "max", "sin", "cos", "exp", "log", "sqrt", "rsqrt", "add", "subtract"}


class Shown(NamedTuple):
    kind: str
    text: str


def shown_cause(a: Parting, b: Parting, error: float) -> Shown | None:
    """`a` is the reference's. `error` is the finding's own."""
    shown = _cast(a, b, error) or _cast(b, a, error) or _other_function(a, b) or _other_constant(a, b)
    return shown or _other_operand(a, b) or _scaled(a, b) or _extra(a, b) or _extra(b, a)


def _only_first(parting: Parting) -> int | None:
    """The first operation, if all first operations come from one line, which may run for each expert or rank."""
    side = parting.side
    calls = {(side[each].lines[:1], side.kind(each), side[each].constants) for each in parting.first}
    return parting.first[0] if len(calls) == 1 else None


def _steps(parting: Parting) -> Counter[tuple[str, tuple[float, ...]]]:
    """What the side computes after its first operation."""
    side = parting.side
    later = (each for each in parting.own if each not in parting.first and not side.moves(each))
    calls = {(side[each].lines[:1], side.kind(each), _constants(parting, each)) for each in later}
    return Counter(call[1:] for call in calls)


def _constants(parting: Parting, number: int) -> tuple[float, ...]:
    neutral = (0,) if parting.side.kind(number) in ("add", "subtract") else (0, 1)
    return tuple(float(f"{each:.12g}") for each in parting.side[number].constants if each not in neutral)


def _next_kinds(parting: Parting, number: int) -> set[str]:
    return set(map(parting.side.kind, parting.after(number)))


def _given(a: Parting, ours: list[int], b: Parting) -> Iterator[bool]:
    """For each of `ours`, whether `b`'s first operations were given its numbers. They may have them in other pieces."""
    theirs = [each for number in b.first for each in b.operands(number)]
    return (a.sharing.is_among(each, theirs) for each in ours)


def _same_operands(a: Parting, b: Parting) -> bool:
    ours, theirs = ([each for number in p.first for each in p.operands(number)] for p in (a, b))
    return bool(ours and theirs) and all(_given(a, ours, b)) and all(_given(b, theirs, a))


def _cast(a: Parting, b: Parting, error: float) -> Shown | None:
    narrow = {a.side[each].dtype for each in a.first}
    if len(narrow) != 1 or any(a.side.kind(each) != "cast" for each in a.first):
        return None
    (dtype,) = narrow
    sources = [source for each in a.first for source in a.side[each].operands]
    is_narrower = dtype in DTYPES and all(roundoff(a.side[each].dtype) < roundoff(dtype) for each in sources)
    if not is_narrower or error > _AMPLIFIED * roundoff(dtype) or not all(map(a.sharing.is_shared, sources)):
        return None
    if any(each.dtype == dtype for each in b.side.operations.values()):
        return None
    return Shown("narrow-dtype", f"a cast to {dtype} on {a.side.name} only")


def _other_function(a: Parting, b: Parting) -> Shown | None:
    x, y = _only_first(a), _only_first(b)
    if x is None or y is None or len(kinds := {a.side.kind(x), b.side.kind(y)}) == 1 or not kinds <= _FUNCTIONS:
        return None
    if a.side[x].scale or not _same_operands(a, b) or _next_kinds(a, x) != _next_kinds(b, y):
        return None
    # `x * sigmoid(x)` is a SiLU, and a sum that is divided later is a mean.
    if _steps(a) != _steps(b) and not (kinds <= ACTIVATIONS and "sigmoid" not in kinds):
        return None
    text = f"{a.side.kind(x)} on {a.side.name}, {b.side.kind(y)} on {b.side.name}"
    return Shown("activation" if kinds <= ACTIVATIONS else "operation", text)


def _other_constant(a: Parting, b: Parting) -> Shown | None:
    x, y = _only_first(a), _only_first(b)
    if x is None or y is None or a.side.kind(x) != b.side.kind(y) or a.side[x].scale:
        return None
    ours, theirs = _constants(a, x), _constants(b, y)
    if len(ours) != 1 or len(theirs) != 1 or ours == theirs or not _same_operands(a, b) or _steps(a) != _steps(b):
        return None
    return Shown("constant", f"{a.side.kind(x)} with {ours[0]:.9g} on {a.side.name}, {theirs[0]:.9g} on {b.side.name}")


def _tap_behind(parting: Parting, number: int) -> str:
    """The captured tensor that this value comes from, if only its shape has changed since."""
    side = parting.side
    while side.kind(number) in PLAIN and len(side[number].operands) == 1:
        (number,) = side[number].operands
    return "" if side[number].lines or side[number].operands else side[number].name


def _other_operand(a: Parting, b: Parting) -> Shown | None:
    """The same operation is given another of the tensors that both sides have."""
    if len(a.first) != 1 or len(b.first) != 1 or a.side.kind(x := a.first[0]) != b.side.kind(y := b.first[0]):
        return None
    ours, theirs = (
        [_tap_behind(p, each) for each in p.operands(n) if not p.sharing.is_among(each, q.operands(m))]
        for p, n, q, m in ((a, x, b, y), (b, y, a, x))
    )
    if len(ours) != 1 or len(theirs) != 1 or not (ours[0] and theirs[0]) or ours == theirs or _steps(a) != _steps(b):
        return None
    return Shown("operand", f"{a.side.kind(x)} takes {ours[0]} on {a.side.name}, {theirs[0]} on {b.side.name}")


def _scaled(a: Parting, b: Parting) -> Shown | None:
    """Both sides apply the same nonlinear function, to inputs that differ by a factor."""
    changes = [scaling(each).changes for each in (a, b)]
    if not all(changes) or not all(p.sharing.is_proportional(each) for p in (a, b) for each in p.first):
        return None
    kinds = {p.side.kind(each) for p, found in zip((a, b), changes, strict=True) for each in found}
    if len(kinds) != 1 or not kinds <= ACTIVATIONS | {"sin", "cos"} or a.side[changes[0][0]].scale:
        return None
    ours, theirs = (p.side.numbers(p.operands(found[0])[0]) for p, found in zip((a, b), changes, strict=True))
    if not proportional(ours, theirs) or math.isclose(factor := theirs[-1] / ours[-1], 1, rel_tol=1e-10):
        return None
    return Shown("factor", f"the input of {kinds.pop()} on {b.side.name} is {factor:.9g} times that on {a.side.name}")


def _ends_with(b: Parting, a: Parting, value: int) -> bool:
    """Whether `b`'s result is that value of `a`, no more and no less."""
    return a.sharing.is_among(value, b.side.ends) and all(b.sharing.is_among(end, a.edge) for end in b.side.ends)


def _extra(a: Parting, b: Parting) -> Shown | None:
    """`a` applies one extra operation to a shared value, and then continues as `b` does."""
    if (x := _only_first(a)) is None or a.side[x].scale or len(given := a.operands(x)) != 1:
        return None
    kind, is_filter = a.side.kind(x), bool(len(a.side.dropped(x)))
    if kind in MOVES:
        return None
    if b.first:
        y = _only_first(b)
        if y is None or not all(_given(a, given, b)):
            return None
        following = _next_kinds(a, x) | {b.side.kind(y)}
        if not _next_kinds(a, x) or (len(following) > 1 and following != {"multiply", "matmul"}):
            return None
        if is_filter and any(len(b.side.dropped(each)) for each in b.own):  # it may apply its own later
            return None
        if not is_filter and _steps(a) != _steps(b) + Counter([(b.side.kind(y), _constants(b, y))]):
            return None
    elif is_filter or _steps(a) or not _ends_with(b, a, given[0]):  # `b` may apply its mask just after the tap
        return None
    if is_filter and kind not in ("relu", "clip"):
        return Shown("mask", f"{a.side.name} applies a mask here and {b.side.name} does not")
    what = spoken(a.side[x].name) + "".join(f" with {each:.9g}" for each in _constants(a, x)[:1])
    text = f"{a.side.name} applies {what} here and {b.side.name} does not"
    return Shown("activation" if kind in ACTIVATIONS else "operation", text)
