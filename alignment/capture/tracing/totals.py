"""Which of a trainer's values make up a number that the capture computed, such as a step's mean loss."""

from __future__ import annotations

import math
from collections.abc import Sequence

from alignment.dump.operations import Operation

_MOST_LABELS = 1e7


def parts_of(value: float, operations: Sequence[Operation], start: int) -> tuple[int, ...]:
    """The results of the last line that add up to it, times or over a count. Otherwise all that nothing has used."""
    by_line: dict[object, dict[int, float]] = {}
    for number, each in enumerate(operations[start:], start):
        if each.values is not None and each.values.size == 1 and each.operands and not each.scale:
            by_line.setdefault((each.name, each.lines), {})[number] = float(each.values.item())
    if _is_multiple(1, value) or _is_multiple(value, 1):  # such as 1/4, which any length or index would fit
        by_line = {line: found for line, found in by_line.items() if any(each % 1 for each in found.values())}
    for found in sorted(by_line.values(), key=max, reverse=True):
        if _is_multiple(total := sum(found.values()), value) or _is_multiple(value, total):
            return tuple(found)
    used = {each for operation in operations for each in operation.operands}
    return tuple(number for found in by_line.values() for number in found if number not in used)


def _is_multiple(a: float, b: float) -> bool:
    return bool(b) and 0.5 < a / b < _MOST_LABELS and math.isclose(a / b, round(a / b), rel_tol=1e-12)
