"""A parameter's gradient that was not summed over the step's microbatches."""

from __future__ import annotations

from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair
from alignment.compare.explain.registry import Group, hypothesis


@hypothesis(Group.VALUES, rank=9)
def overwritten(pair: Pair) -> Cause | None:
    """A dump has no gradient of a single microbatch, so this rests on what the capture saw happen to the buffer."""
    name = pair.key.name
    sides = [view.name for view in pair.views if view.dump.settings.get(name, {}).get("accumulation") == "overwritten"]
    if pair.key.kind != "grad" or len(sides) != 1:
        return None
    return Cause(
        "accumulation",
        f"on {sides[0]}, each microbatch's gradient is written over the earlier ones instead of being added to them",
        sides[0],
    )
