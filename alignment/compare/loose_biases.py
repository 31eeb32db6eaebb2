"""A bias whose gradient is noise wanders under Adam, differently on each side, and takes its module's output along.

Whatever cancels that gradient also cancels the offset, so it goes no further than the next module's input.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from alignment.compare.measure import measure
from alignment.compare.values import Names, judge_values
from alignment.compare.views import view_of
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.result import Row


def excuse_loose_biases(reference: Dump, other: Dump, rows: dict[Key, Row], names: Names) -> Iterator[Row]:
    """New rows for the activations that agree once the difference between such biases is taken off."""
    biases: dict[int, list[Key]] = {}
    for key, row in rows.items():
        # Rounding explains how the bias got there, or its own row would have failed.
        if row.rule == "change" and row.status == "rounding" and len(reference.tensors[key].shape) == 1:
            biases.setdefault(key.step + 1, []).append(key)
    for key, row in rows.items():
        if row.status != "diverged":
            continue
        nearby = (bias for bias in biases.get(key.step, ()) if _is_near(bias, key) and not row.problem)
        retried = (_without(bias, row, reference, other, names) for bias in nearby)
        if (excused := next((each for each in retried if each and each.status == "rounding"), None)) is None:
            return  # from here on the biases may differ through a fault
        yield excused


def _is_near(bias: Key, activation: Key) -> bool:
    """Whether the activation is the output of the bias's module, or an input or output beside it."""
    parent = bias.name.split(".")[:-2]
    return activation.kind in ("input", "output") and activation.name.split(".")[: len(parent)] == parent


def _without(bias: Key, row: Row, reference: Dump, other: Dump, names: Names) -> Row | None:
    (a, b), (ours, theirs) = ([dump.tensors[key] for dump in (reference, other)] for key in (row.key, bias))
    if a.shape != b.shape or a.shape[-1:] != ours.shape or not all(each.has_values for each in (a, b, ours, theirs)):
        return None
    offset = theirs.read().astype(np.float64) - ours.read()
    shifted = view_of(b, lambda slab: b.read(slab) - offset[slab[-1]])
    found = judge_values(a, shifted, measure(a, shifted)._replace(identical=False), row.limit, names)
    return found._replace(detail=f"judged without the difference that rounding has left in {bias.name}")
