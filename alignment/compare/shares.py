"""What a microbatch backpropagated, and how much of the step's gradient it makes up."""

from __future__ import annotations

import math
from collections.abc import Sequence

from alignment.compare.limits import LIFTED_LIMIT
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

LOSS, OBJECTIVE, PER_TOKEN = "loss", "objective", ".per_token"


def is_objective(key: Key) -> bool:
    return key.kind == "loss" and key.name == OBJECTIVE


def is_share(key: Key) -> bool:
    return key.kind == "output_grad" and key.name == LOSS


def is_derived(key: Key) -> bool:
    """Whether the capture computed the number itself, so that its last bits say nothing about a module."""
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
    """(step, microbatch, factor) for each microbatch of a lifted run whose share differs from the first side's."""
    by_step: dict[int, dict[int, tuple[float, float]]] = {}
    for key in filter(is_share, reference.tensors):
        if key.micro is not None and (ratio := share_ratio(reference, other, key.step, key.micro)):
            # What shows in the tokens' own gradients needs no factor, since isolation passes those on.
            ours, theirs = (_peak(dump.tensors.get(key._replace(name=LOSS + PER_TOKEN))) for dump in (reference, other))
            by_step.setdefault(key.step, {})[key.micro] = ratio, ratio * theirs / ours if ours and theirs else ratio
    found = []
    for step, micros in by_step.items():
        ratios, factors = zip(*micros.values(), strict=True)
        # Shares are fractions of their sum. Where the tokens account for them, only that sum is left in the factors.
        is_sum = _are_equal(factors) and not _are_equal(ratios)
        differing = ((micro, factor) for micro, (ratio, factor) in micros.items() if abs(ratio - 1) > LIFTED_LIMIT)
        found += [(step, micro, 1.0 if is_sum else factor) for micro, factor in differing]
    return tuple(found)


def _are_equal(numbers: Sequence[float]) -> bool:
    return math.isclose(min(numbers), max(numbers), rel_tol=LIFTED_LIMIT)


def _peak(tensor: Tensor | None) -> float:
    peak = float(abs(tensor.read()).max(initial=0)) if tensor and tensor.has_values else 0.0
    return peak if math.isfinite(peak) else 0.0
