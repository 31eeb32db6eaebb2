"""Patches that let ms-swift's LoRA adapt Megatron's local linears. It knows only Transformer Engine's (TE)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from alignment.patches.megatron.no_te import ReplicatedLinear
from alignment.patches.registry import patch, wrap


def when_asked_for() -> None:
    """For ms-swift's own trainer. A run without LoRA stays free of these patches."""
    from swift.megatron.utils import utils

    def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        install()
        return original(*args, **kwargs)

    if hasattr(utils, "prepare_adapter"):
        wrap(utils, "prepare_adapter")(prepare)


def install() -> None:
    find_local_linears()
    build_local_linears()


@patch
def find_local_linears() -> None:
    """Both modules use the name `TELinear` only to ask whether a module is a linear."""
    from mcore_bridge.tuners import patcher
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from swift.megatron.utils import utils

    for module in (patcher, utils):
        module.TELinear = (module.TELinear, ColumnParallelLinear, RowParallelLinear, ReplicatedLinear)


@patch
def build_local_linears() -> None:
    """The factor that is whole on each rank, and the B of a linear whose outputs are split, become local linears."""
    from mcore_bridge.tuners import lora
    from megatron.core.tensor_parallel import ColumnParallelLinear

    class SplitB(ColumnParallelLinear):
        def __init__(self, *, output_size: int, tp_group: Any, **kwargs: Any) -> None:
            """TE's linear states a rank's outputs and a local one all of them, so the caller has multiplied twice."""
            super().__init__(output_size=output_size // tp_group.size(), tp_group=tp_group, **kwargs)

    lora.TELinear, lora.TEColumnParallelLinear = ReplicatedLinear, SplitB
    wrap(lora, "_is_replicated_base")(lambda _, base: isinstance(base, ReplicatedLinear))
    wrap(lora, "_build_local_te_linear")(
        lambda _, inputs, outputs, bias, **kwargs: ReplicatedLinear(inputs, outputs, bias=bias, **kwargs)
    )

    @wrap(lora.LoraParallelLinear, "__init__")
    def init(original: Callable[..., None], layer: Any, base_layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        original(layer, base_layer, *args, **kwargs)
        for parameter in (*layer.lora_A.parameters(), *layer.lora_B.parameters()) if layer.is_expert else ():
            # As TE tags them: an expert's gradient is summed over the copies of that expert, and nowhere else.
            parameter.allreduce, parameter.sequence_parallel = base_layer.weight.allreduce, False
