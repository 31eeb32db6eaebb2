"""Keys of `train` that could not act on a model. They are refused, since a pass would seem to have tested them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from alignment.errors import did_you_mean
from alignment.spec.job import Recipe
from alignment.spec.model import ModelConfig

# Of a layer, and neither a norm nor a router.
_LINEAR = re.compile(r"\.\d+\.(.*\.)?(?!\w*norm\w*\.|ln_|gate\.|router\.)\w+\.weight$")


def idle_keys(recipe: Recipe, model: ModelConfig, stored: Collection[str]) -> Iterator[str]:
    """`stored` are the names in the checkpoint."""
    used = [name for name in stored if not model.why_skipped(name)]
    if recipe.aux_loss_weight and not any("expert" in name or "moe" in name for name in used):
        yield "train.aux_loss_weight would have no effect: the model has no layer with experts"
    if recipe.router_bias_update_rate and not any(map(_is_router_bias, used)):
        yield "train.router_bias_update_rate would have no effect: the model has no router with a selection bias"
    elif recipe.router_bias_update_rate and recipe.lora:
        yield "train.router_bias_update_rate would have no effect: LoRA freezes the routers' biases"
    yield from _tuning_problems(recipe, [name for name in used if not _is_router_bias(name)])


def _tuning_problems(recipe: Recipe, trained: Sequence[str]) -> Iterator[str]:
    for pattern in recipe.frozen:
        if not any(fnmatchcase(name, pattern) for name in trained):
            hint = f"; did you mean '{pattern}.*'?" * any(fnmatchcase(name, f"{pattern}.*") for name in trained)
            yield f"train.frozen: {pattern!r} matches no trained tensor of the checkpoint{hint}"
    if recipe.frozen and recipe.lora:
        yield "train.frozen would have no effect: LoRA freezes all of the checkpoint's tensors"
    elif recipe.frozen and all(any(fnmatchcase(name, each) for each in recipe.frozen) for name in trained):
        yield "train.frozen leaves nothing to train"
    if recipe.lora:
        linears = {name.split(".")[-2] for name in trained if _LINEAR.search(name)}
        for target in (target for target in recipe.lora.targets if target not in linears):
            yield f"train.lora.targets: the checkpoint has no linear layer {target!r}{did_you_mean(target, linears)}"
        if not recipe.lora.targets:
            yield "train.lora.targets is empty"


def _is_router_bias(name: str) -> bool:
    return ModelConfig.is_buffer(name) or name.endswith(".expert_bias")
