"""Hooks that put a Paddle model's tensors in front of the recorder."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from alignment.capture.adapter import Transform
from alignment.capture.paddle_adapter import dtype_name
from alignment.capture.recorder import Recorder
from alignment.drivers.paddle.names import Names
from alignment.pairing.sites import Layout, Site, Split
from alignment.reference.model.attention import GroupedAttention, LatentAttention, SparseAttention
from alignment.reference.model.indexer import Indexer
from alignment.reference.model.losses import LanguageLoss, TokenLoss
from alignment.reference.model.mlp import Router
from alignment.reference.model.norms import RMSNorm

# What a tensor-parallel rank holds of an activation: its tokens under sequence parallel, its heads or channels, or all.
TOKENS, HEADS, WHOLE = "tokens", "heads", "whole"

# The end of a module's native name -> its input and its output. None is not tapped. The first match counts.
_MODULES = (
    (r"experts\.\d+.*", None, None),
    (r"embed_tokens|per_token", None, WHOLE),
    (r"experts", None, TOKENS),
    (r"qkv_proj|up_gate_proj|[qkv]_proj|gate_proj|up_proj", None, HEADS),
    (r"q_b_proj|lm_head", TOKENS, HEADS),
    (r"o_proj|down_proj", HEADS, TOKENS),
    (r"self_attn\.(q_rope|[qk]_norm)", HEADS, HEADS),
    (r"layers\.\d+|transformer_layer|self_attn|mlp|gate|shared_experts|\w*norm", TOKENS, TOKENS),
    (r"q_a_proj|kv_a_proj_with_mqa|k_rope|wq_b|wk|weights_proj|eh_proj", TOKENS, TOKENS),
)


class Taps:
    def __init__(self, recorder: Recorder, names: Names) -> None:
        self.recorder, self.names = recorder, names

    def attach(self, model: paddle.nn.Layer) -> None:
        for native, module in model.named_sublayers():
            self.watch(native, module)
            self.describe(native, module)

    def watch(self, native: str, module: paddle.nn.Layer) -> None:
        """Tap a module's input and output, if the table lists it."""
        held, shared = self._held(native), self._shared_names(native)
        if len(shared) > 1:
            calls = [[Site(name, native, self.layout(each)) for name in shared] if each else [] for each in held]
            self.recorder.adapter.hook(module, self._in_turn("input", calls[0]), self._in_turn("output", calls[1]))
        else:
            self.recorder.watch(module, *(self.sites(native, each) for each in held))

    def describe(self, native: str, module: paddle.nn.Layer) -> None:
        """Record a block's settings, choices and loss."""
        name, settings = self.names.logical(native), self.recorder.settings
        if isinstance(module, RMSNorm):
            settings[name] = {"eps": module.eps}
        elif isinstance(module, LatentAttention | GroupedAttention):
            core = module.core_attention
            settings[name] = {"softmax_scale": core.softmax_scale, "rope_theta": module.q_rope.theta}
            if isinstance(core, SparseAttention):
                self.recorder.adapter.hook(core.mask, self.observer("choice", native, WHOLE), None)
        elif isinstance(module, Router):
            settings[name] = {"top_k": module.topk.k, "route_scale": module.route_scale}
            scores, choice = (self.observer(kind, native, TOKENS) for kind in ("scores", "choice"))
            self.recorder.adapter.hook(module.topk, scores, choice)
        elif isinstance(module, Indexer):
            settings[name] = {"top_k": module.topk.k}
            self._watch_indexer(native, module)
        elif isinstance(module, LanguageLoss) and name != "loss":
            module.register_forward_post_hook(lambda _, __, loss: self._record_mean(name, loss))

    def layout(self, held: str, **fields: Any) -> Layout:
        mesh = self.names.mesh
        splits = {TOKENS: [Split(1, mesh.sp.rank, mesh.sp.size)], HEADS: [Split(2, mesh.tp.rank, mesh.tp.size)]}
        return Layout(**{"splits": tuple(splits.get(held, ())), "sequence_axes": (1,), **fields})

    def observer(self, kind: str, native: str, held: str) -> Transform:
        site = Site(self.names.logical(native), native, self.layout(held))
        return lambda tensor: self.recorder.observe(kind, tensor, site)

    def _held(self, native: str) -> tuple[str | None, str | None]:
        model = self.names.architecture
        if re.fullmatch(r"model\.layers\.\d+", native) and int(native.rpartition(".")[2]) >= model.layers:
            return None, None  # an MTP layer's name belongs to its inner block
        if native.endswith("_rope") and not model.family.latent_attention:
            return None, None
        if native.endswith(("q_norm", "k_norm")) and model.qk_norm == "projection":
            return WHOLE, WHOLE
        matches = ((inputs, outputs) for end, inputs, outputs in _MODULES if re.search(rf"(^|\.)({end})$", native))
        return next(matches, (None, None))

    def sites(self, native: str, held: str | None) -> list[Site]:
        parts = self.names.parts(native).items()
        return [Site(name, native, self.layout(held, select=select)) for name, select in parts] if held else []

    def _shared_names(self, native: str) -> list[str]:
        """The embedding and the head are called again by each MTP layer, under that layer's name."""
        name, model = self.names.logical(native), self.names.architecture
        suffix = {"model.embed_tokens": "embed_tokens", "lm_head": "shared_head.head"}.get(name)
        return [name, *(f"model.layers.{model.layers + depth}.{suffix}" for depth in range(model.mtp_layers) if suffix)]

    def _in_turn(self, kind: str, sites: Sequence[Site]) -> Transform | None:
        turns: Iterator[Site] = itertools.cycle(sites)
        return (lambda tensor: self.recorder.tap(kind, tensor, next(turns))) if sites else None

    def _watch_indexer(self, native: str, indexer: Indexer) -> None:
        site = Site(self.names.logical(native), native, self.layout(TOKENS, sequence_axes=(1, 2)))

        def record_scores(_: Any, inputs: tuple[paddle.Tensor, paddle.Tensor]) -> None:
            if self.recorder.wants("scores", site.name):
                scores, causal = inputs[0].detach(), inputs[1]
                self.recorder.observe("scores", paddle.where(causal, scores, paddle.zeros_like(scores)), site)

        indexer.topk.register_forward_pre_hook(record_scores, prepend=True)
        self.recorder.adapter.hook(indexer.topk, None, self.observer("choice", native, TOKENS))
        if indexer.loss is not None:
            indexer.loss.register_forward_post_hook(lambda _, __, loss: self._record_loss(f"{site.name}.loss", loss))

    def _record_mean(self, name: str, loss: TokenLoss) -> None:
        self._record_loss(name, loss.total.detach() / max(loss.labels, 1))

    def _record_loss(self, name: str, value: paddle.Tensor) -> None:
        self.recorder.scalar("loss", name, value.item(), dtype_name(value), micro=self.recorder.micro)
