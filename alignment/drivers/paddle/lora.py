"""PaddleFormers' LoRA, on its own models and on the reference model."""

from __future__ import annotations

import re
from collections.abc import Sequence

import paddle
import paddleformers  # noqa: F401  (it looks for PaddleFleet at import, and must not find a stand-in)

from alignment.drivers.failures import done_by
from alignment.patches.no_fleet import stand_in_for_what_is_absent
from alignment.spec.job import Lora


def add_adapters(model: paddle.nn.Layer, weights: Sequence[str], lora: Lora) -> None:
    """`weights` are the model's own names."""
    stand_in_for_what_is_absent()
    from paddleformers.peft import LoRAConfig, LoRAModel

    modules = [name.removesuffix(".weight") for name in weights]
    vars(model.config).setdefault("tensor_model_parallel_size", 1)
    config = LoRAConfig(
        target_modules=[*map(re.escape, modules)],
        r=lora.rank,
        lora_alpha=lora.alpha,
        dtype=str(model.parameters()[0].dtype).removeprefix("paddle."),
    )
    with done_by("PaddleFormers", "add LoRA's adapters"):
        LoRAModel(model, config)
    for layer in (layer for name, layer in model.named_sublayers() if name in modules):
        if getattr(layer.weight, "is_expert", False):
            layer.lora_A.is_expert = layer.lora_B.is_expert = True
