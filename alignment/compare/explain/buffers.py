"""Buffers that a step changes without the optimizer, such as a router's bias or running statistics."""

from __future__ import annotations

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.parameters import is_buffer


@hypothesis(Group.VALUES, rank=65)
def buffer_update(pair: Pair) -> Cause | None:
    if pair.key.kind != "updated" or not is_buffer(pair.key.name, pair.reference.dump, pair.other.dump):
        return None
    changes = {}
    for view in pair.views:
        if (start := read_box(view.parameter(pair.key.name), pair.box)) is None or start.shape != view.values.shape:
            return None
        changes[view.name] = view.values - start
    sizes = {side: f"{np.abs(change).max():.3g}" for side, change in changes.items()}
    for still, moving in ((this.name, that.name) for this, that in pair.suspects):
        if not changes[still].any():
            moves = f"{moving} changes this buffer by up to {sizes[moving]} in a step"
            mirrored = {still: f"{still} does not update this buffer; {moves}"}
            return Cause("buffer", f"{moves}, and {still} does not change it", by_side=mirrored)
    ours, theirs = changes.values()
    if (rate := slope(theirs, ours)) > 0 and pair.fits(pair.b - theirs + rate * ours, pair.b):
        return Cause("buffer", f"a step changes this buffer by up to {pair.each(*sizes.values())}")
    return None
