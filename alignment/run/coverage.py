"""What a run did not test: the ways in which a pass can be hollow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from alignment.case.plan import SidePlan
from alignment.dump.model import Dump, Tensor, slabs

_STEPS_FOR_ADAM = 3


def untested(side: SidePlan, dump: Dump) -> list[str]:
    recipe = _recipe_gaps(side) if side.backend else ()  # a command has a recipe of its own
    return [*recipe, *_choice_gaps(dump), *_gradient_gaps(dump)]


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def _recipe_gaps(side: SidePlan) -> Iterator[str]:
    recipe, model, selection = side.recipe, side.model, side.selection
    if not any(recipe.lr_at(step) for step in range(1, recipe.steps + 1)):
        yield "the learning rate was 0 throughout, so no weight changed"
    elif recipe.steps < _STEPS_FOR_ADAM:
        yield f"with fewer than {_STEPS_FOR_ADAM} steps, a fault in Adam's moments may not show"
    if not recipe.weight_decay:
        yield "weight decay was off"
    if recipe.microbatches == 1:
        yield "one microbatch a step: gradient accumulation did not run"
    if "num_nextn_predict_layers" in model.config and not (model.mtp_layers and recipe.mtp_loss_weight):
        yield "MTP was off"
    if model.family.indexer and not recipe.indexer_loss_weight:
        yield "the indexer loss was off"
    if selection.include != ("*",) or selection.exclude:
        yield "capture.include or capture.exclude left tensors out"


def _choice_gaps(dump: Dump) -> Iterator[str]:
    """A top-k over positions that keeps them all, and entries of any other top-k that were never chosen."""
    narrowed: dict[str, bool] = {}
    unchosen: dict[str, set[int]] = {}
    for key, choice in dump.tensors.items():
        scores = dump.tensors.get(key._replace(kind="scores")) if key.kind == "choice" else None
        if scores is None or not choice.has_values:
            continue
        if len(scores.shape) - 1 in scores.sequence_axes:
            narrowed[key.name] = narrowed.get(key.name, False) or choice.shape[-1] < scores.shape[-1]
        else:
            left = unchosen.setdefault(key.name, set(range(scores.shape[-1])))
            left -= set(np.unique(choice.read()).tolist())
    if dense := [name for name, sparse in narrowed.items() if not sparse]:
        yield f"top-k covers the whole sequence, so attention was not sparse: {_some(dense)}"
    if idle := [f"expert {number} of {name}" for name, left in unchosen.items() for number in sorted(left)]:
        yield f"no token went to {_some(idle)}"


def _is_zero(tensor: Tensor) -> bool:
    return not any(tensor.read(slab).any() for slab in slabs(tensor.shape, 1 << 16))


def _gradient_gaps(dump: Dump) -> Iterator[str]:
    idle: dict[str, bool] = {}
    for key, tensor in dump.tensors.items():
        if key.kind == "grad":
            idle[key.name] = idle.get(key.name, True) and _is_zero(tensor)
    if names := [name for name, zero in idle.items() if zero]:
        yield f"no gradient reached {_some(names)}"
    factors = [tensor.read() for key, tensor in dump.tensors.items() if key.name == "optimizer.clip_factor"]
    if factors and all(factor >= 1 for factor in factors):
        yield "gradient clipping never acted"
