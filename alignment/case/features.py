"""Keys of `train` that could not act on a model. They are refused, since a pass would seem to have tested them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from alignment.spec.job import Recipe
from alignment.spec.model import ModelConfig


def idle_keys(recipe: Recipe, model: ModelConfig, stored: Collection[str]) -> Iterator[str]:
    """`stored` are the names in the checkpoint."""
    used = [name for name in stored if not model.why_skipped(name)]
    if recipe.aux_loss_weight and not any("expert" in name or "moe" in name for name in used):
        yield "train.aux_loss_weight would have no effect: the model has no layer with experts"
    if recipe.router_bias_update_rate and not any(map(_is_router_bias, used)):
        yield "train.router_bias_update_rate would have no effect: the model has no router with a selection bias"
    elif recipe.router_bias_update_rate and recipe.lora:
        yield "train.router_bias_update_rate would have no effect: LoRA freezes the routers' biases"


def _is_router_bias(name: str) -> bool:
    return ModelConfig.is_buffer(name) or name.endswith(".expert_bias")
