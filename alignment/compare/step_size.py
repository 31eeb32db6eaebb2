"""Steps that are too small to judge, and the optimizer settings that such steps can hide.

A step is too small where storing the weight can hide a tenth of it, and weight decay where it is under ten roundings.
Another decay, beta or epsilon in what the optimizers report is then a finding, even though the weights agree. A lifted
run is judged by its weights alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from alignment.compare.sketched_updates import weight_and_change
from alignment.compare.sketches import typical_size
from alignment.compare.updates import learning_rate, setting_of, start_of, stored_dtype, weight_rounding
from alignment.compare.values import Sides, both
from alignment.dump.dtypes import is_float, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor, slabs
from alignment.result import Finding

MOST_HIDDEN = 0.1  # of the change; where rounding the weight can hide more, the step is too small to judge
_SAMPLE = 1 << 14
# Each setting, with its cause's kind and the first step that it changes.
_SETTINGS = {
    "weight_decay": ("decay", 1),
    "adam_eps": ("optimizer", 1),
    "adam_beta1": ("optimizer", 2),
    "adam_beta2": ("optimizer", 2),
}


def updates_of(dump: Dump) -> list[Tensor]:
    return [each for key, each in dump.tensors.items() if key.kind == "updated" and is_float(each.dtype) and each.size]


def is_too_small(dump: Dump, end: Tensor) -> bool:
    """Tested on the tensor's first elements. If those got no gradient, there is no step to judge."""
    start, grad = start_of(dump, end.key), dump.tensors.get(end.key._replace(kind="grad"))
    if not (start and grad and end.is_measurable and grad.is_measurable and grad.shape == end.shape):
        return False
    if any(each.is_sketched for each in (start, grad, end)):
        weight, change = weight_and_change(start, end)
        return bool(typical_size(grad)) and weight_rounding(stored_dtype(start, end)) * weight > MOST_HIDDEN * change
    slab = next(slabs(end.shape, _SAMPLE))
    moving = grad.read(slab) != 0
    before, after = (each.read(slab)[moving].astype(np.float64) for each in (start, end))
    hidden = weight_rounding(stored_dtype(start, end)) * np.linalg.norm(before)
    return bool(hidden > MOST_HIDDEN * np.linalg.norm(after - before))


def hides_decay(dump: Dump, decay: float) -> bool:
    """Whether that much decay changes a weight by less, in every captured step, than rounding the weight may."""
    updates = updates_of(dump)
    rates = [learning_rate(dump, step) for step in {each.key.step for each in updates}]
    if not updates or None in rates:
        return False
    return max(filter(None, rates), default=0.0) * decay < 2 * min(weight_rounding(each.dtype) for each in updates)


def hidden_settings(a: Dump, b: Dump, names: Sides) -> Iterator[Finding]:
    """Settings that the optimizers report to differ, where agreeing weights cannot prove that it does not matter."""
    updates = updates_of(a)
    if all(each.dtype == "float64" for each in updates):
        return
    stepped = sorted(step for step in {each.key.step for each in updates} if learning_rate(a, step) != 0)
    for name, (kind, first_step) in _SETTINGS.items():
        ours, theirs = setting_of(a, name), setting_of(b, name)
        if ours is None or theirs is None or math.isclose(ours, theirs, rel_tol=2 * roundoff("float32")):
            continue
        step = next((step for step in stepped if step >= first_step), None)
        if step:
            cause = f"{name}: {both(f'{ours:g}', f'{theirs:g}', names)}, as the optimizers report it"
            cause += "; rounding hides it in these steps"
            key = Key(step, None, "optimizer", "optimizer")
            yield Finding(step=step, phase=key.phase, name=key.name, cause=cause, cause_kind=kind)
