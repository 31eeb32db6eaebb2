"""Values that only one side detaches from the graph."""

from __future__ import annotations

from alignment.descent.sharing import Sharing, Side


def reaching_results(side: Side) -> list[int]:
    """A detached value that only takes part in a choice would have had no gradient anyway.

    Nor does it matter for the largest element that a softmax subtracts.
    """
    reached = set(side.ends)
    for number in reversed(side.operations):
        if number in reached and side[number].dtype.startswith(("float", "bfloat")) and side.kind(number) != "max":
            reached.update(side[number].operands)
    return [number for number in sorted(reached) if side[number].cut]


def one_sided_detaches(forward: Sharing) -> list[int]:
    """`forward` is of the forward pass through the module whose backward pass differs."""
    theirs = [forward.theirs[each].operands[0] for each in reaching_results(forward.theirs)]
    ours = reaching_results(forward.ours)
    return [n for n in ours if not any(forward.are_equal(forward.ours[n].operands[0], each) for each in theirs)]
