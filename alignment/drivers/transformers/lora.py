"""PEFT's LoRA."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from alignment.drivers.failures import done_by
from alignment.spec.job import Lora


def add_adapters(model: torch.nn.Module, weights: Sequence[str], lora: Lora) -> None:
    """`weights` are the model's own names. Stacked experts are no linear module, and PEFT adapts their parameter."""
    with done_by("PEFT", "add LoRA's adapters"):
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=[name.removesuffix(".weight") for name in weights if name.endswith(".weight")],
            target_parameters=[name for name in weights if not name.endswith(".weight")],
        )
        get_peft_model(model, config, autocast_adapter_dtype=False)
