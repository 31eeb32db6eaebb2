"""Adam moves a bias whose gradient is only noise at random, so it and its module's output differ between the sides.

Whatever cancels that gradient also cancels the offset, so it goes no further than the next module's input.

After steps that were not captured, the two biases may be as far apart as those steps can have moved them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from alignment.compare.measure import measure
from alignment.compare.sketches import typical_size
from alignment.compare.updates import MOST_STEPS_APART, learning_rate
from alignment.compare.values import Sides, judge_values
from alignment.compare.views import view_of
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.result import Row


def excuse_loose_biases(reference: Dump, other: Dump, rows: dict[Key, Row], names: Sides) -> Iterator[Row]:
    """New rows for such biases, and for the activations that agree once their difference is taken off."""
    biases: dict[int, list[Key]] = {}
    for key, row in rows.items():
        # Rounding explains how the bias got there, or its own row would have failed.
        if row.rule == "change" and row.status == "rounding" and len(reference.tensors[key].shape) == 1:
            biases.setdefault(key.step + 1, []).append(key)
    for key, row in rows.items():
        if row.status != "diverged":
            continue
        if wandered := _after_a_gap(row, rows, reference, other):
            biases.setdefault(key.step, []).append(key)
            yield wandered
            continue
        nearby = (bias for bias in biases.get(key.step, ()) if _is_near(bias, key) and not row.problem)
        retried = (_without(bias, row, reference, other, names) for bias in nearby)
        if (excused := next((each for each in retried if each and each.status != "diverged"), None)) is None:
            return  # from here on the biases may differ through a fault
        yield excused


def _after_a_gap(row: Row, rows: dict[Key, Row], reference: Dump, other: Dump) -> Row | None:
    """Such a bias as a later step finds it, when the steps before were not captured."""
    key, grad = row.key, rows.get(row.key._replace(kind="grad"))
    if key.kind != "weight" or row.problem or not (grad and grad.rule == "zero"):
        return None
    a, b = reference.tensors[key], other.tensors[key]
    reach = MOST_STEPS_APART * sum(learning_rate(reference, step) or 0.0 for step in range(1, key.step))
    if not (a.has_values and b.has_values and (gap := measure(a, b).abs_max) <= reach):
        return None
    detail = "its gradient is zero but for rounding: judged against how far the earlier steps can have moved it"
    return Row(key, "rounding", limit=reach, worst_index=row.worst_index, detail=f"{detail}; {gap:.1e} apart")


def _is_near(bias: Key, activation: Key) -> bool:
    """Whether the activation is the output of the bias's module, or an input or output beside it."""
    parent = bias.name.split(".")[:-2]
    return activation.kind in ("input", "output") and activation.name.split(".")[: len(parent)] == parent


def _without(bias: Key, row: Row, reference: Dump, other: Dump, names: Sides) -> Row | None:
    (a, b), (ours, theirs) = ([dump.tensors[key] for dump in (reference, other)] for key in (row.key, bias))
    if a.shape != b.shape or a.shape[-1:] != ours.shape or not (ours.has_values and theirs.has_values):
        return None
    offset = theirs.read().astype(np.float64) - ours.read()
    if not (a.has_values and b.has_values):
        can_explain = np.abs(offset).max() >= row.rel_l2 * typical_size(a) / 2
        detail = f"rounding has left a difference in {bias.name}, which cannot be taken off a sketch"
        return row._replace(status="undecided", detail=detail) if can_explain else None
    shifted = view_of(b, lambda slab: b.read(slab) - offset[slab[-1]])
    found = judge_values(a, shifted, measure(a, shifted)._replace(identical=False), row.limit, names)
    return found._replace(detail=f"judged without the difference that rounding has left in {bias.name}")
