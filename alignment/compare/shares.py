"""What a microbatch backpropagated, and how much of the step's gradient it makes up."""

from __future__ import annotations

import math

from alignment.compare.limits import LIFTED_LIMIT
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

LOSS, OBJECTIVE, PER_TOKEN = "loss", "objective", ".per_token"


def is_objective(key: Key) -> bool:
    return key.kind == "loss" and key.name == OBJECTIVE


def is_share(key: Key) -> bool:
    return key.kind == "output_grad" and key.name == LOSS


def is_derived(key: Key) -> bool:
    """Whether capturing worked the number out, so that its last bits say nothing about a module."""
    return is_objective(key) or is_share(key)


def value_of(tensor: Tensor | None) -> float | None:
    """A scalar, if its value was kept and is finite."""
    if tensor is None or tensor.size != 1 or not tensor.has_values:
        return None
    return value if math.isfinite(value := float(tensor.read().item())) else None


def share_ratio(reference: Dump, other: Dump, step: int, micro: int | None) -> float | None:
    """The reference's share of the microbatch over the other side's."""
    ours, theirs = (value_of(dump.tensors.get(Key(step, micro, "output_grad", LOSS))) for dump in (reference, other))
    return ours / theirs if ours is not None and theirs else None


def reweighing(reference: Dump, other: Dump) -> tuple[tuple[int, int, float], ...]:
    """(step, microbatch, factor) for each share of a lifted run that a factor would make the reference's."""
    places = [(key.step, key.micro) for key in reference.tensors if is_share(key) and key.micro is not None]
    ratios = ((step, micro, share_ratio(reference, other, step, micro)) for step, micro in places)
    return tuple((step, micro, ratio) for step, micro, ratio in ratios if ratio and abs(ratio - 1) > LIFTED_LIMIT)
