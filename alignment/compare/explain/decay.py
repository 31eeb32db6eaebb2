"""Weight decay, which moves each weight in proportion to itself, whatever the optimizer."""

from __future__ import annotations

import math
import re

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import GAIN, Pair, View, norm, number, simplest, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.updates import learning_rate, start_of
from alignment.dump.dtypes import roundoff
from alignment.dump.model import slabs

SAMPLE = 4096
LISTED = 3


def which_weights(pair: Pair, more: float) -> str:
    """The parameters that the other side decays by `more` than the reference does. Empty if that is all of them."""
    (reference, other), rate = pair.views, learning_rate(pair.reference.dump, pair.key.step)
    affected, rest = dict[str, int](), dict[str, int]()  # by name, the number of axes
    for key, tensor in reference.dump.tensors.items():
        if not rate or key[:3] != pair.key[:3] or not tensor.size or not (start := start_of(reference.dump, key)):
            continue
        if key._replace(kind="grad") not in reference.dump.tensors:
            continue  # a buffer, or frozen
        box = next(slabs(tensor.shape, SAMPLE))
        weight, a, b = (read_box(each, box) for each in (start, tensor, other.dump.tensors.get(key)))
        if weight is None or a is None or b is None or a.shape != b.shape or not weight.any():
            continue
        # The median, since noise in a gradient near zero can turn single steps around.
        share = float(np.median(((a - b) / weight)[weight != 0])) / (rate * more)
        (affected if abs(share - 1) < 0.5 else rest)[key.name] = len(tensor.shape)
    if not affected or not rest:
        return ""
    count = f"{len(affected):,} of {len(affected) + len(rest):,} parameters"
    if max(affected.values()) <= 1 < min(rest.values()):
        return f", for the weights with one axis, such as norms and biases ({count})"
    if max(rest.values()) <= 1 < min(affected.values()):
        return f", for all weights but those with one axis, such as norms and biases ({count})"
    if len(_patterns(rest, affected)) < len(_patterns(affected, rest)):
        return f", for all weights but {_listed(_patterns(rest, affected))} ({count})"
    return f", for {_listed(_patterns(affected, rest))} ({count})"


def _patterns(names: dict[str, int], others: dict[str, int]) -> list[str]:
    """The names, with `*` in place of their numbers unless that pattern would also match one of `others`."""
    general = {name: re.sub(r"\b\d+\b", "*", name) for name in (*names, *others)}
    taken = {general[name] for name in others}
    return list(dict.fromkeys(name if general[name] in taken else general[name] for name in names))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:LISTED]) + f" and {len(names) - LISTED:,} more" * (len(names) > LISTED)


@hypothesis(Group.VALUES, rank=75)
def another_decay(pair: Pair) -> Cause | None:
    """Where the update cannot be replayed, this shows only how much more one side decays."""
    rate, other_rate = (learning_rate(view.given, pair.key.step) for view in pair.views)
    weight = read_box(pair.reference.parameter(pair.key.name), pair.box) if pair.key.kind == "updated" else None
    if weight is None or weight.shape != pair.a.shape or weight.size < 4 or not rate or not other_rate:
        return None
    more = float(slope(pair.a - pair.b, weight)) / rate

    def left(decay: float) -> float:
        return norm(pair.a - pair.b - rate * decay * weight)

    step = pair.a - weight
    # The second test: where the step itself is a multiple of the weight, another rate would look the same.
    if left(more) * pair.gain > pair.gap or norm(pair.a - pair.b - slope(pair.a - pair.b, step) * step) <= GAIN * left(
        more
    ):
        return None
    bound = 2 * left(more) + 2 * roundoff("float32") * pair.gap
    more = simplest(more, lambda decay: left(decay) <= min(bound, pair.gap / GAIN))
    first, second = (view.setting("optimizer", "weight_decay") for view in pair.views)
    if first is not None and second is not None and math.isclose(second - first, more, rel_tol=1e-3):
        return Cause("decay", f"weight decay: {pair.each(number(first), number(second))}{which_weights(pair, more)}")

    def sentence(this: View, that: View) -> str:
        word = "larger" if (more > 0) == (this is pair.other) else "smaller"
        return f"weight decay is {number(abs(more))} {word} on {this.name} than on {that.name}"

    return pair.relation("decay", sentence).plus(which_weights(pair, more))
