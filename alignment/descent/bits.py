"""The first operation whose bits differ: is it the Python code, which users can change, or a kernel?"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from alignment.descent.kinds import spoken
from alignment.descent.parting import Parting


class FirstUnequal(NamedTuple):
    kind: Literal["code", "kernel"]
    text: str
    operations: tuple[int | None, int | None]  # on each side


def first_unequal(a: Parting, b: Parting) -> FirstUnequal | None:
    """A difference in the code is preferred to one in a kernel, since users can fix only the code."""
    pairs = [(x, y) for x in a.first for y in b.first if _is_same_call(a, x, b, y)]
    ours = [x for x in a.first if a.side[x].lines and not any(_alike(a, x, each) for each, _ in pairs)]
    theirs = [y for y in b.first if b.side[y].lines and not any(_alike(b, y, each) for _, each in pairs)]
    if pairs and not (ours and theirs):
        x, y = pairs[0]
        text = f"the same {a.side.kind(x)} of the same operands, in another kernel; Python code cannot change that"
        return FirstUnequal("kernel", text, (x, y))
    if not (ours or theirs):
        return None
    related = ((x, y) for x in ours for y in theirs if any(a.sharing.is_among(n, b.operands(y)) for n in a.operands(x)))
    first = next(related, (next(iter(ours), None), next(iter(theirs), None)))
    does = [f"{p.side.name} {_described(p, number)}" for p, number in zip((a, b), first, strict=True)]
    return FirstUnequal("code", f"another order or cast in the Python code: {does[0]}, where {does[1]}", first)


def _alike(parting: Parting, x: int, y: int) -> bool:
    """One line may run for each expert or rank."""
    return (parting.side[x].lines, parting.side[x].name) == (parting.side[y].lines, parting.side[y].name)


def _is_same_call(a: Parting, x: int, b: Parting, y: int) -> bool:
    if a.side.kind(x) != b.side.kind(y) or a.side[x].dtype != b.side[y].dtype:
        return False
    constants = [sorted(each for each in p.side[n].constants if each not in (0, 1)) for p, n in ((a, x), (b, y))]
    ours, theirs = a.operands(x), b.operands(y)
    has_ours, has_theirs = (
        bool(mine) and all(p.sharing.is_among(each, others) for each in mine)
        for p, mine, others in ((a, ours, theirs), (b, theirs, ours))
    )
    if a.side[x].scale and b.side[y].scale:  # Paddle's backward shows only the gradient among its operands
        return has_ours or has_theirs
    if len(ours) == len(theirs) == 1 and math.prod(a.side[ours[0]].shape) == math.prod(b.side[theirs[0]].shape):
        has_ours = a.sharing.is_arranged_alike(ours[0], theirs)  # a sum of the same numbers in another order
    return has_ours and has_theirs and constants[0] == constants[1]


def _described(parting: Parting, number: int | None) -> str:
    if number is None:
        return "does nothing more"
    operation = parting.side[number]
    if parting.side.kind(number) == "cast":
        return f"casts to {operation.dtype}"
    constants = "".join(f" with {each:.6g}" for each in operation.constants[:1] if each not in (0, 1))
    return f"computes {spoken(operation.name)}{constants} in {operation.dtype}"
