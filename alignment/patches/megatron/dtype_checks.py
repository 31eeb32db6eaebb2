"""Under the lift, for code that accepts only float32 tensors. The lift changes calls, not comparisons of dtypes."""

from __future__ import annotations

import sys
from typing import Any

import torch

from alignment.patches.registry import patch

MODULES = (
    "megatron.core.distributed.distributed_data_parallel",  # a fork checks an expert's `main_grad`
    "megatron.core.transformer.experimental_attention_variant.dsa_masking",  # the indexer loss's mask
)


class _LiftedTorch:
    float32 = float = torch.float64

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def accept_float64(module: str) -> None:
    """In this module alone, `torch.float32` means float64."""
    float64_accepted()
    vars(sys.modules[module])["torch"] = _LiftedTorch()


@patch
def float64_accepted() -> None:
    """Lists `accept_float64` in the dump."""
