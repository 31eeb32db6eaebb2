"""Lines for a finding about one side alone, where no other side's values show the way."""

from __future__ import annotations

import re
from collections.abc import Sequence

from alignment.descent import numbers
from alignment.descent.code import Code
from alignment.descent.detaches import reaching_results
from alignment.descent.sharing import Side
from alignment.dump.keys import Key
from alignment.dump.operations import Operation, Trace, forward_of
from alignment.result import Finding


def own_gradient_code(finding: Finding, key: Key, name: str, trace: Trace, deadline: float) -> None:
    """The framework's own formulas are right, so a wrong gradient comes from a detach, a hook or a custom backward."""
    forward, backward = (Side(name, trace, trace.ends.get(each, ()), deadline) for each in (forward_of(key), key))
    detaches = [forward[number] for number in reaching_results(forward)]
    written = [each for n, each in backward.operations.items() if n in backward.gradients and _is_written(each)]
    if detaches and not written and finding.cause_kind in ("gradient", "absent"):
        finding.cause_kind = "detach"
        finding.cause += ": a value that the result depends on is detached. If that is meant, list it under `known`"
    formulas = [backward[number] for number in sorted(backward.gradients, reverse=True)]
    _show(finding, name, [*detaches, *written] or formulas)


def _is_written(operation: Operation) -> bool:
    """A framework's formula is named after its forward operation, and shown at that one's line. Its engine adds."""
    is_formula = re.fullmatch(r"\w+(_backward|Backward\d)|add_?", operation.name)
    return bool(operation.lines and operation.operands) and not is_formula


def spread_of_change(finding: Finding, key: Key, name: str, before: Trace, after: Trace, deadline: float) -> None:
    """Some tokens were changed between two runs. This finds the operation that spreads the change."""
    ours, theirs = (Side(name, trace, trace.ends.get(key, ()), deadline) for trace in (after, before))
    if len(ours.operations) != len(theirs.operations):  # a choice has led the runs apart
        finding.source_note = "the two runs took different operations"
        return
    changed = {}
    for mine, other in zip(ours.operations, theirs.operations, strict=True):
        if len(values := ours.numbers(mine)):
            changed[mine] = 1 - float(numbers.found_in(values, theirs.numbers(other)).mean())
    reached = max((changed.get(end, 0.0) for end in ours.ends), default=0.0)
    # A score of two tokens changes with either, so the share may rise and fall again. The last rise is the leak.
    rises = [
        number
        for number, share in changed.items()
        if share >= reached * 0.99 and all(changed.get(each, 0.0) < share * 0.99 for each in ours[number].operands)
    ]
    _show(finding, name, [ours[number] for number in reversed(rises)])


def _show(finding: Finding, name: str, operations: Sequence[Operation]) -> None:
    code = Code()
    if places := code.places(operations, ()):
        finding.source[name], finding.excerpts[name] = places, code.excerpts(places)
    else:
        finding.source_note = "no traced operation leads to it"
