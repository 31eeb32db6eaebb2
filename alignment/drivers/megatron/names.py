"""Megatron's modules and parameters under their Hugging Face names, and this rank's share of each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

from alignment.pairing.sites import Layout, Site, Split
from alignment.reference.architecture import FAMILIES

_OUTSIDE_LAYERS = {
    "embedding": "model.embed_tokens",
    "decoder": "model",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
}
# One step of a module's path. An empty name is a level that checkpoints do not have; an absent one is the same in both.
_STEPS = {
    "word_embeddings": "",
    "mtp_model_layer": "",
    "transformer_layer": "",
    "final_layernorm": "shared_head.norm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention": "self_attn",
    "core_attention": "",
    "linear_proj": "o_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "linear_wq_b": "wq_b",
    "linear_wk": "wk",
    "linear_weights_proj": "weights_proj",
    "router": "gate",
    "local_experts": "",
}
_LATENT_STEPS = {
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_layernorm",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "kv_layernorm": "kv_a_layernorm",
    "linear_kv_up_proj": "kv_b_proj",
}
_ROUTER_BIAS = "expert_bias"

# Takes an array and, as `axis`, the axis along which it is fused. Returns one member.
Member = Callable[..., np.ndarray]


def trained_tensors(chunk: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """What a checkpoint fills: the parameters, and each router's bias."""
    yield from chunk.named_parameters()
    yield from ((name, buffer) for name, buffer in chunk.named_buffers() if name.endswith(f".{_ROUTER_BIAS}"))


def _member(groups: int, widths: tuple[int, ...], index: int, array: np.ndarray, axis: int) -> np.ndarray:
    """The axis holds `groups` groups, each with its members side by side, in the proportions of `widths`."""
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    start = sum(widths[:index])
    grouped = array.reshape(*before, groups, sum(widths), -1)
    return grouped[..., start : start + widths[index], :].reshape(*before, -1, *after)


def _whole(array: np.ndarray, axis: int) -> np.ndarray:
    return array


def tensor_split(module: Any, axis: int) -> tuple[Split, ...]:
    """This rank's share along `axis` of what a parallel linear or embedding shards."""
    return (Split(axis, module.tp_group.rank(), module.tp_group.size()),)


class Names:
    """For one chunk of an mcore-bridge `GPTModel`: the layers of a pipeline stage, or all of them."""

    def __init__(self, chunk: torch.nn.Module) -> None:
        self.chunk, self.config = chunk, chunk.config
        self.family = FAMILIES[self.config.hf_model_type]
        self._steps = _STEPS | (_LATENT_STEPS if self.family.latent_attention else {})
        self._steps["linear_fc2"] = self.family.expert_projections[2]
        self.modules: dict[str, torch.nn.Module] = dict(chunk.named_modules())
        self.logical = functools.cache(self._logical)

    def _logical(self, native: str) -> str:
        """The Hugging Face name of a module, with global layer and expert numbers."""
        if native in _OUTSIDE_LAYERS:
            return _OUTSIDE_LAYERS[native]
        parent, _, step = native.rpartition(".")
        module = self.modules[native]
        if parent in ("decoder.layers", "mtp.layers"):
            earlier = self.config.num_layers if parent == "mtp.layers" else 0
            return f"model.layers.{earlier + module.layer_number - 1}"
        if parent.endswith(".local_experts"):
            step = str(self.modules[parent.removesuffix(".experts.local_experts")].local_expert_indices[int(step)])
        elif hasattr(module, "router"):
            step = str(self.family.moe)
        step = self._steps.get(step, step)
        return ".".join(filter(None, (parent and self.logical(parent), step)))

    def members(self, native: str) -> dict[str, Member]:
        """The Hugging Face modules that a Megatron module stands for. A fused linear has several."""
        parent, _, step = native.rpartition(".")
        names: tuple[str, ...]
        widths: tuple[int, ...]
        if step == "linear_fc1":
            names, groups, widths = self.family.expert_projections[:2], 1, (1, 1)
        elif step == "linear_qkv":
            attention = self.modules[parent]
            names, groups = ("q_proj", "k_proj", "v_proj"), attention.num_query_groups_per_partition
            widths = (attention.num_attention_heads_per_partition // groups, 1, 1)
        else:
            return {self.logical(native): _whole}
        prefix = self.logical(parent)
        return {f"{prefix}.{name}": functools.partial(_member, groups, widths, i) for i, name in enumerate(names)}

    def parameters(self) -> list[tuple[torch.Tensor, list[Site]]]:
        """Every parameter and router bias."""
        return [(tensor, self._parameter_sites(native)) for native, tensor in trained_tensors(self.chunk)]

    def _parameter_sites(self, native: str) -> list[Site]:
        path, _, leaf = native.rpartition(".")
        module, members = self.modules[path], self.members(path)
        if leaf == _ROUTER_BIAS:
            return [Site(f"{self.logical(path.rpartition('.')[0])}.{self.family.router_bias}", native)]
        if path == "output_layer" and self.chunk.share_embeddings_and_output_weights:
            members = {_OUTSIDE_LAYERS["embedding"]: _whole}  # the last pipeline stage's copy
        splits: tuple[Split, ...] = ()
        if isinstance(module, ColumnParallelLinear | VocabParallelEmbedding):
            splits = tensor_split(module, 0)
        elif isinstance(module, RowParallelLinear) and leaf == "weight":
            splits = tensor_split(module, 1)
        return [
            Site(f"{name}.{leaf}", native, Layout(functools.partial(member, axis=0), splits))
            for name, member in members.items()
        ]
