"""Taps on Megatron's two top-k choices: the router's experts, and the indexer's positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.experimental_attention_variant import dsa

from alignment.capture.recorder import Recorder
from alignment.capture.torch_adapter import dtype_name
from alignment.capture.torch_scopes import replace_during
from alignment.pairing.sites import BATCH_FIRST, Layout, Site
from alignment.patches.torch_topk import ranked


class RouterChoice:
    """Takes the place of Megatron's router replay, which is asked for every choice."""

    def __init__(self, router: Any, site: Site, recorder: Recorder) -> None:
        self._router, self._site, self._recorder = router, site, recorder
        self._replay = router.router_replay
        self._tokens: tuple[int, ...] = ()  # (sequence, batch): the router itself works on a flat list

    def attach(self) -> None:
        self._router.router_replay = self
        self._recorder.adapter.hook(self._router, self._on_input, self._on_weights)

    def _on_input(self, hidden: torch.Tensor) -> torch.Tensor:
        self._tokens = hidden.shape[:2]
        return self._recorder.tap("input", hidden, self._site)

    def _on_weights(self, weights: torch.Tensor) -> torch.Tensor:
        return self._recorder.tap("output", weights.unflatten(0, self._tokens), self._site).flatten(0, 1)

    def get_replay_topk(
        self, scores: torch.Tensor, topk: int, groups: int | None, group_topk: int | None, choose: Callable[..., Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._replay is None:
            values, indices = choose(scores, topk, groups, group_topk)
        else:
            values, indices = self._replay.get_replay_topk(scores, topk, groups, group_topk, choose)
        if not self._recorder.active:
            return values, indices
        self._recorder.observe("scores", scores.unflatten(0, self._tokens), self._site)
        own = indices.unflatten(0, self._tokens)
        pinned = self._recorder.observe("choice", own, self._site)
        return (values, indices) if pinned is own else ranked(scores, pinned.flatten(0, 1))


def tap_sparse_attention(core: Any, attention: str, native: str, recorder: Recorder) -> None:
    """Tap a `DSAttention`: the choice that it uses, and its indexer's scores, choice and loss if it has one."""
    indexer = f"{attention}.indexer"

    def attend(original: Callable[..., Any], *, topk_indices: torch.Tensor, **kwargs: Any) -> Any:
        used = recorder.observe("choice", topk_indices, Site(attention, native, BATCH_FIRST))
        return original(topk_indices=used, **kwargs)

    def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        scores, indices = original(*args, **kwargs)
        if recorder.wants("scores", indexer):
            site = Site(indexer, f"{native}.indexer", Layout(sequence_axes=(1, 2)))
            recorder.observe("scores", scores.masked_fill(scores.isneginf(), 0), site)
        return scores, recorder.observe("choice", indices, Site(indexer, f"{native}.indexer", BATCH_FIRST))

    def log_loss(original: Callable[..., None], loss: torch.Tensor, **kwargs: Any) -> None:
        # It is computed only when gradients are: under activation recompute, in the second pass alone.
        recomputing, recorder.recomputing = recorder.recomputing, False
        recorder.scalar("loss", f"{indexer}.loss", loss.item(), dtype_name(loss), micro=recorder.micro)
        recorder.recomputing = recomputing
        original(loss, **kwargs)

    replace_during(core, "forward", dsa, "_run_sparse_attention", attend)
    if core.indexer is not None:
        recorder.settings[indexer] = {"top_k": core.index_topk}
        replace_during(core, "forward", dsa, "fused_qk_topk_naive", choose)
        replace_during(core, "forward", dsa.DSAIndexerLossLoggingHelper, "save_loss_to_tracker", log_loss)
