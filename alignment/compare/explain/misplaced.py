"""Parameters that hold the values of another parameter, as after a wrong mapping of the checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View, is_varied
from alignment.compare.explain.registry import Group, hypothesis

NEAREST = 1024  # parameters of the same shape that are looked at, in each direction


def _holders(pair: Pair, view: View, values: np.ndarray) -> Iterator[str]:
    """The other parameters that have these values on that side. One row rules out most of them."""
    *leading, last = pair.box
    corner = (*(slice(axis.start, axis.start + 1) for axis in leading), last)
    alike = [
        key for key, each in view.dump.tensors.items() if key[:3] == pair.key[:3] and each.shape == view.tensor.shape
    ]
    here = alike.index(pair.key)
    for key in (*alike[max(0, here - NEAREST) : here], *alike[here + 1 : here + 1 + NEAREST]):
        tensor = view.dump.tensors[key]
        first = read_box(tensor, corner)
        if first is None or np.abs(first - values[(0,) * len(leading)]).max() > pair.noise * np.abs(values).max():
            continue
        if (whole := read_box(tensor, pair.box)) is not None and pair.fits(whole, values):
            yield key.name


def _both(first: str, second: str) -> str:
    """Two names, shortened to `experts 0 and 1` if they differ in one number only."""
    ours, theirs = first.split("."), second.split(".")
    apart = [i for i, (x, y) in enumerate(zip(ours, theirs, strict=False)) if x != y]
    if len(ours) != len(theirs) or len(apart) != 1 or not (at := apart[0]):
        return f"{first} and {second}"
    x, y = ours[at], theirs[at]
    return f"{ours[at - 1]} {min(int(x), int(y))} and {max(int(x), int(y))}" if (x + y).isdecimal() else f"{x} and {y}"


@hypothesis(Group.VALUES, rank=165)
def other_parameter(pair: Pair) -> Cause | None:
    if pair.key.kind not in ("weight", "grad") or not all(is_varied(view.values) for view in pair.views):
        return None
    what = "weights" if pair.key.kind == "weight" else "gradients"
    # By side: where the other side has the values that this side has here.
    places = {this.name: list(_holders(pair, that, this.values)) for this, that in pair.suspects}
    first, second = places.values()
    if name := next((name for name in first if name in second), None):
        both = _both(pair.key.name, name)
        by_side = {side: f"on {side}, {both} have each other's {what}" for side in places}
        return Cause("source", f"the {what} of {both} are swapped between the sides", by_side=by_side)
    for this, that in pair.suspects:
        if name := next(_holders(pair, this, this.values), None):
            both = _both(pair.key.name, name)
            mirrored = {that.name: f"on {that.name}, {both} have different {what}; on {this.name} they have the same"}
            return Cause("source", f"{both} have the same {what}, but only on {this.name}", by_side=mirrored)
    by_side = {side: f"on {side}, this has the {what} of {names[0]}" for side, names in places.items() if names}
    for this, that in pair.suspects:
        if places[this.name]:
            text = f"the {what} that {this.name} has here are those that {that.name} has in {places[this.name][0]}"
            return Cause("source", text, by_side=by_side)
    return None
