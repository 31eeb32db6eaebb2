"""Patches for `use_accuracy_compatible`. Unlike the other sets, these change what ms-swift computes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any
from unittest import mock

from alignment.patches.registry import patch, wrap
from alignment.patches.torch_topk import replace_topk, stable_topk

# ms-swift's arguments. Its fused cross-entropy rounds the gradient to bf16 even in a float32 run.
ARGUMENTS = {"cross_entropy_loss_fusion": False}


def install() -> None:
    stable_ties()
    mtp_choice_apart()
    float32_router_bias()


@patch
def stable_ties() -> None:
    """`torch.topk` breaks ties by the row's length, so padding changes the choice. Prefer the lowest index."""
    from megatron.core.transformer.experimental_attention_variant import dsa
    from megatron.core.transformer.moe import router

    replace_topk(dsa, "fused_qk_topk_naive", stable_topk)
    replace_topk(router, "topk_routing_with_score_function", stable_topk)


@patch
def mtp_choice_apart() -> None:
    """MTP's layers are numbered from 1 too, so Megatron applies the decoder's rule for shared indexers to them.

    The first overwrites the choice that the decoder's first layer has shared. Under activation recompute, the layers
    that borrow that choice then get MTP's, and a wrong gradient. A later one may be built without its indexer.
    """
    from mcore_bridge.model.modules import MultiTokenPredictionLayer

    @wrap(MultiTokenPredictionLayer, "__init__")
    def init(original: Callable[..., None], layer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        with mock.patch.object(config, "dsa_indexer_topk_freq", 1, create=True):
            original(layer, config, *args, **kwargs)


@patch
def float32_router_bias() -> None:
    """The bf16 wrapper rounds the router's loaded bias with all other tensors, and the router only widens it again."""
    from megatron.core.transformer.module import Float16Module

    @wrap(Float16Module, "__init__")
    def init(original: Callable[..., None], wrapper: Any, config: Any, module: Any) -> None:
        biases = {each: each.expert_bias for each in module.modules() if hasattr(each, "expert_bias")}
        original(wrapper, config, module)
        for router, bias in biases.items():
            router.expert_bias = bias


@patch
def padding(multiple: int) -> None:
    """Under sequence parallel ms-swift pads to a multiple of TP x CP, and Paddle to twice that."""
    from swift.megatron import utils

    @wrap(utils.utils, "get_padding_to")
    def get_padding_to(original: Callable[..., int | None], args: Any) -> int:
        return math.lcm(original(args) or 1, multiple)

    utils.get_padding_to = utils.utils.get_padding_to
