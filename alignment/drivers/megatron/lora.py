"""ms-swift's LoRA."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from swift.tuners import LoraConfig, Swift

from alignment.drivers.failures import done_by
from alignment.patches.megatron import local_lora
from alignment.spec.job import Lora


def add_adapters(model: torch.nn.Module, weights: Sequence[str], lora: Lora) -> None:
    """`weights` are the model's own names. A pipeline stage may have none of them."""
    local_lora.install()
    model.requires_grad_(False)
    if modules := [name.removesuffix(".weight") for name in weights]:
        config = LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=modules)
        with done_by("ms-swift", "add LoRA's adapters"):
            Swift.prepare_model(model, config)
