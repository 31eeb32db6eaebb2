"""Patches for `use_accuracy_compatible`. Unlike the other sets, these change what ms-swift computes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from alignment.capture.patches import patch, wrap

# ms-swift's arguments. Its fused cross-entropy rounds the gradient to bf16 even in a float32 run.
ARGUMENTS = {"cross_entropy_loss_fusion": False}


def install() -> None:
    stable_ties()


def _stable_topk(scores: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    ranked = scores.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((ranked.values.narrow(dim, 0, k), ranked.indices.narrow(dim, 0, k)))


class _StableTopK(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_stable_topk if func is torch.topk or func is torch.Tensor.topk else func)(*args, **kwargs or {})


@patch
def stable_ties() -> None:
    """`torch.topk` breaks ties by the row's length, so padding changes the choice. Prefer the lowest index."""
    from megatron.core.transformer.experimental_attention_variant import dsa
    from megatron.core.transformer.moe import router

    def stable(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _StableTopK():
            return original(*args, **kwargs)

    wrap(dsa, "fused_qk_topk_naive")(stable)
    wrap(router, "topk_routing_with_score_function")(stable)


@patch
def padding(multiple: int) -> None:
    """Under sequence parallel ms-swift pads to a multiple of TP x CP, and Paddle to twice that."""
    from swift.megatron import utils

    @wrap(utils.utils, "get_padding_to")
    def get_padding_to(original: Callable[..., int | None], args: Any) -> int:
        return math.lcm(original(args) or 1, multiple)

    utils.get_padding_to = utils.utils.get_padding_to
