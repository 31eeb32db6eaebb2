"""Taps on a live transformers model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from alignment.capture.recorder import Recorder
from alignment.capture.torch_scopes import replace_during
from alignment.drivers.transformers.names import logical_name
from alignment.pairing.sites import BATCH_FIRST, Layout, Site
from alignment.patches.torch_topk import ranked, replace_topk

TopK = Callable[..., Any]

# By the last step of their path: containers, modules with taps of their own kind, and those that other stacks lack.
_NOT_WATCHED = {"", "model", "layers", "gate", "experts", "indexer", "rotary_emb", "act_fn", "kv_b_proj"}
_ROPE_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")
_HEADS_FIRST = Layout(lambda array: array.swapaxes(1, 2), sequence_axes=(1,))


def attach_taps(model: torch.nn.Module, recorder: Recorder, topk: TopK = torch.topk) -> None:
    """Tap a `...ForCausalLM`, and note its modules' settings. Its routers and indexers choose with `topk`."""
    for native, module in model.named_modules():
        site, step = Site(logical_name(model, native), native, BATCH_FIRST), native.rpartition(".")[2]
        if step not in _NOT_WATCHED:
            recorder.watch(module, [] if step == "embed_tokens" else [site], [site])
        if (eps := getattr(module, "variance_epsilon", getattr(module, "eps", None))) is not None:
            recorder.settings[site.name] = {"eps": eps}
        if step == "self_attn":
            _tap_attention(module, site, recorder, topk)
        elif hasattr(module, "experts"):
            _MoeTaps(module, site, recorder, topk).attach()


def _child(parent: Site, name: str, layout: Layout = BATCH_FIRST) -> Site:
    return Site(f"{parent.name}.{name}", f"{parent.native}.{name}", layout)


def _tap_attention(attention: Any, site: Site, recorder: Recorder, topk: TopK) -> None:
    theta = attention.config.rope_parameters["rope_theta"]
    recorder.settings[site.name] = {"softmax_scale": attention.scaling, "rope_theta": theta}
    if hasattr(attention, "kv_lora_rank"):
        _tap_rope(attention, site, recorder)
    if getattr(attention, "indexer", None) is not None:
        _tap_indexer(attention.indexer, site, recorder, topk)
    elif hasattr(attention, "indexer"):

        def borrow(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"prev_topk_indices": _observe_positions(kwargs["prev_topk_indices"], site, recorder)}

        attention.register_forward_pre_hook(borrow, with_kwargs=True)


def _tap_rope(attention: Any, site: Site, recorder: Recorder) -> None:
    query, key = (Site(f"{site.name}.{name}", site.native, _HEADS_FIRST) for name in ("q_rope", "k_rope"))
    indexer_key = Site(f"{site.name}.indexer.k_rope", f"{site.native}.indexer", BATCH_FIRST)

    def rotate(original: Callable[..., Any], q: torch.Tensor, k: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("unsqueeze_dim") == 2:  # the indexer's call: it keeps the sequence before the heads
            q, k = original(q, recorder.tap("input", k, indexer_key), *args, **kwargs)
            return q, recorder.tap("output", k, indexer_key)
        q, k = original(recorder.tap("input", q, query), recorder.tap("input", k, key), *args, **kwargs)
        return recorder.tap("output", q, query), recorder.tap("output", k, key)

    source = sys.modules[type(attention).__module__]
    for function in _ROPE_FUNCTIONS:
        if function in vars(source):
            replace_during(attention, "forward", source, function, rotate)


def _observe_positions(indices: torch.Tensor, site: Site, recorder: Recorder) -> torch.Tensor:
    """transformers fills an early row's spare slots with future positions, which the causal mask then removes."""
    length = indices.shape[1]
    own = indices.masked_fill(indices > torch.arange(length, device=indices.device)[:, None], -1)
    pinned = recorder.observe("choice", own, site)
    return indices if pinned is own else pinned.masked_fill(pinned < 0, length - 1)


def _tap_indexer(indexer: Any, attention: Site, recorder: Recorder, topk: TopK) -> None:
    site = _child(attention, "indexer")
    recorder.settings[site.name] = {"top_k": indexer.index_topk}

    def choose(scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        recorder.observe("scores", scores.tril(), _child(attention, "indexer", Layout(sequence_axes=(1, 2))))
        return topk(scores, *args, **kwargs)

    def use(indices: torch.Tensor) -> torch.Tensor:
        return _observe_positions(_observe_positions(indices, site, recorder), attention, recorder)

    replace_topk(indexer, "forward", choose)
    recorder.adapter.hook(indexer, None, use)


class _MoeTaps:
    """The router and the experts work on a flat list of tokens."""

    def __init__(self, block: Any, site: Site, recorder: Recorder, topk: TopK) -> None:
        self._block, self._recorder, self._topk = block, recorder, topk
        flat = Layout(self._unflatten, sequence_axes=(1,))
        self._gate, self._experts = _child(site, "gate", flat), _child(site, "experts", flat)
        self._tokens: tuple[int, ...] = ()
        self._scores_seen = False

    def attach(self) -> None:
        gate, recorder = self._block.gate, self._recorder
        scale = getattr(gate, "routed_scaling_factor", 1.0)
        recorder.settings[self._gate.name] = {"top_k": gate.top_k, "route_scale": scale}
        recorder.adapter.hook(self._block, self._start, None)
        recorder.watch(gate, [self._gate], [])
        replace_topk(gate, "forward", self._choose)
        gate.register_forward_hook(self._on_weights)
        recorder.watch(self._block.experts, [], [self._experts])

    def _unflatten(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(*self._tokens, -1)

    def _start(self, hidden: torch.Tensor) -> torch.Tensor:
        self._tokens, self._scores_seen = hidden.shape[:2], False
        return hidden

    def _choose(self, scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """A router with groups ranks three times: within groups, among them, and among the experts that are left."""
        if not self._scores_seen:
            self._scores_seen = True
            self._recorder.observe("scores", scores, self._gate)
        own = self._topk(scores, *args, **kwargs)
        if scores.shape[1:] != (self._block.gate.num_experts,):
            return own
        pinned = self._recorder.observe("choice", own.indices, self._gate)
        return own if pinned is own.indices else ranked(scores, pinned)

    def _on_weights(self, _: Any, args: Any, output: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        logits, weights, indices = output
        dense = weights.new_zeros(logits.shape).scatter(1, indices, weights)
        return logits, self._recorder.tap("output", dense, self._gate).gather(1, indices), indices
