"""Taps on a live Megatron model. Its activations are `[sequence, batch, ...]`; those in a dump are batch first."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.transformer.transformer_layer import TransformerLayer

from alignment.capture.recorder import Recorder
from alignment.capture.torch_adapter import dtype_name
from alignment.capture.torch_scopes import replace_during
from alignment.drivers.megatron.choices import RouterChoice, tap_sparse_attention
from alignment.drivers.megatron.names import Member, Names
from alignment.pairing.sites import BATCH_FIRST, Layout, Site, Split
from alignment.patches.registry import wrap
from alignment.reference.architecture import mtp_loss_name
from alignment.spec.job import IGNORED_LABEL

# Modules on the residual stream or beside it, by the last step of their path. Sequence parallel divides their tokens.
_ON_STREAM = {
    *("input_layernorm", "pre_mlp_layernorm", "final_layernorm", "enorm", "hnorm", "eh_proj"),
    *("self_attention", "linear_qkv", "linear_proj"),
    *("linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "kv_layernorm"),
    *("mlp", "shared_experts", "linear_fc1", "linear_fc2"),
}
# Those that every tensor-parallel rank runs on the whole tensor: the indexer's, and MiniMax's norms.
_REPLICATED = {"linear_wq_b", "linear_wk", "linear_weights_proj", "q_norm", "k_norm"}
_QK_NORMS = {"q_layernorm", "k_layernorm"}


def attach_taps(chunk: torch.nn.Module, recorder: Recorder) -> None:
    """Tap one chunk of an mcore-bridge `GPTModel`, and note its modules' settings."""
    _Tapper(chunk, recorder).attach()


def _batch_first(array: np.ndarray) -> np.ndarray:
    return array.swapaxes(0, 1)


def _of_member(layout: Layout, member: Member) -> Layout:
    return dataclasses.replace(layout, select=lambda array: member(_batch_first(array), axis=2))


class _Tapper:
    def __init__(self, chunk: torch.nn.Module, recorder: Recorder) -> None:
        self.chunk, self.config, self.names, self.recorder = chunk, chunk.config, Names(chunk), recorder
        rank, size = chunk.pg_collection.tp.rank(), chunk.pg_collection.tp.size()
        layout = functools.partial(Layout, _batch_first, sequence_axes=(1,))
        self.copies = layout()
        self.summands = layout(summand=rank, summands=size)
        self.columns = layout((Split(2, rank, size),))  # heads, channels or the vocabulary
        self.stream = layout((Split(1, rank, size),)) if self.config.sequence_parallel else self.copies

    def attach(self) -> None:
        for native, module in self.names.modules.items():
            step = native.rpartition(".")[2]
            if ".local_experts." in native:
                continue  # an expert sees tokens in the dispatcher's order
            if layout := self._layout_of(step, module):
                self._watch(native, module, layout)
            if step == "self_attention":
                self._attention(native, module)
            elif step == "mlp" and hasattr(module, "router"):
                self._moe(native, module)
        self._shared_modules()

    def _layout_of(self, step: str, module: torch.nn.Module) -> Layout | None:
        if step in _QK_NORMS and hasattr(module, "weight"):
            return self.stream if self.config.multi_latent_attention else self.columns
        if step in _REPLICATED:
            return self.copies
        return self.stream if step in _ON_STREAM or isinstance(module, TransformerLayer) else None

    def _watch(self, native: str, module: torch.nn.Module, layout: Layout) -> None:
        before = self.columns if isinstance(module, RowParallelLinear) else layout
        after = self.columns if isinstance(module, ColumnParallelLinear) else layout
        members = self.names.members(native)
        inputs = [Site(name, native, before) for name in members if len(members) == 1]
        outputs = [Site(name, native, _of_member(after, member)) for name, member in members.items()]
        self.recorder.watch(module, inputs, outputs)
        if hasattr(module, "eps"):
            self.recorder.settings[self.names.logical(native)] = {"eps": module.eps}

    def _attention(self, native: str, attention: Any) -> None:
        name, core = self.names.logical(native), attention.core_attention
        self.recorder.settings[name] = {"softmax_scale": core.softmax_scale, "rope_theta": attention.config.rotary_base}
        if self.config.multi_latent_attention:
            # All heads share one rotated key, so each rank has only its own heads' part of that key's gradient.
            sites = [
                Site(f"{name}.q_rope", native, self.columns),
                Site(f"{name}.k_rope", native, self.copies, self.summands),
            ]
            source = sys.modules[type(attention).get_query_key_value_tensors.__module__]
            rotate = self._rotation(sites)
            replace_during(attention, "get_query_key_value_tensors", source, "apply_rotary_pos_emb", rotate)
        if hasattr(core, "indexer"):
            tap_sparse_attention(core, name, f"{native}.core_attention", self.recorder)
        if getattr(core, "indexer", None) is not None:
            width = self.config.qk_pos_emb_head_dim
            rotated = _of_member(self.copies, lambda array, axis: array[..., :width])
            key = Site(f"{name}.indexer.k_rope", f"{native}.core_attention.indexer", rotated)
            wrap(core.indexer, "_apply_rope")(self._rotation([None, key]))

    def _rotation(self, sites: Sequence[Site | None]) -> Callable[..., torch.Tensor]:
        """A tapped RoPE function, which is called for the query and then for the key."""
        turns = itertools.cycle(sites)

        def rotate(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if (site := next(turns)) is None:
                return original(tensor, *args, **kwargs)
            rotated = original(self.recorder.tap("input", tensor, site), *args, **kwargs)
            return self.recorder.tap("output", rotated, site)

        return rotate

    def _moe(self, native: str, moe: Any) -> None:
        name, router, recorder = self.names.logical(native), moe.router, self.recorder
        gate = Site(f"{name}.gate", f"{native}.router", self.stream)
        scale = router.config.moe_router_topk_scaling_factor or 1.0
        recorder.settings[gate.name] = {"top_k": router.topk, "route_scale": scale}
        RouterChoice(router, gate, recorder).attach()

        @wrap(moe.token_dispatcher, "combine_postprocess")
        def routed_sum(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
            site = Site(f"{name}.experts", f"{native}.experts", self.stream)
            return recorder.tap("output", original(*args, **kwargs), site)

    def _shared_modules(self) -> None:
        """MTP calls the embedding after the decoder has, and the head and the loss before the decoder does."""
        chunk = self.chunk
        depths = range(self.config.mtp_unroll_steps) if chunk.mtp_process else range(0)
        layers = [f"model.layers.{self.config.num_layers + depth}" for depth in depths]
        if embeddings := ["model"] * chunk.pre_process + layers:
            outputs = self._in_turn("output", [f"{each}.embed_tokens" for each in embeddings], "embedding", self.stream)
            self.recorder.adapter.hook(chunk.embedding, None, outputs)
        if chunk.post_process:
            heads = [*(f"{layer}.shared_head.head" for layer in layers), "lm_head"]
            inputs = self._in_turn("input", heads, "output_layer", self.stream)
            outputs = self._in_turn("output", heads, "output_layer", self.columns)
            self.recorder.adapter.hook(chunk.output_layer, inputs, outputs)
            self._losses([*map(mtp_loss_name, depths), "loss"])

    def _in_turn(self, kind: str, names: list[str], native: str, layout: Layout) -> Callable[[Any], Any]:
        turns = itertools.cycle([Site(name, native, layout) for name in names])
        return lambda tensor: self.recorder.tap(kind, tensor, next(turns))

    def _losses(self, names: list[str]) -> None:
        native, recorder = "compute_language_model_loss", self.recorder
        tap = self._in_turn("output", [f"{name}.per_token" for name in names], native, BATCH_FIRST)

        @wrap(self.chunk, native)
        def per_token(original: Callable[..., torch.Tensor], labels: torch.Tensor, logits: torch.Tensor) -> Any:
            return tap(original(labels, logits).masked_fill(labels == IGNORED_LABEL, 0))

        turns = itertools.cycle(names[:-1])

        def log_mtp_loss(original: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            recorder.scalar("loss", next(turns), loss.item(), dtype_name(loss), micro=recorder.micro)
            original(loss, *args, **kwargs)

        if names[:-1]:
            replace_during(self.chunk, "_postprocess", MTPLossLoggingHelper, "save_metrics_to_tracker", log_mtp_loss)
