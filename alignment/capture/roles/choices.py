"""Top-k choices: a router's experts, and an indexer's positions."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from alignment.capture import current
from alignment.capture.recorder import View
from alignment.capture.roles.routers import Router
from alignment.capture.taps import Scope, Taps
from alignment.pairing.sites import BATCH_FIRST, Layout, Site, Split


def follow_choices(taps: Taps) -> None:
    """A choice is made by the framework's top-k, or by a child module named `topk` that returns the indices."""
    taps.adapter.follow_top_k(_on_top_k)
    for native, module in taps.stack.modules.items():
        if native.endswith(".topk") and taps.of_library:
            _follow_chooser(taps, module)


def _follow_chooser(taps: Taps, module: Any) -> None:
    scores: list[Any] = []

    def before(call: Any) -> Any:
        scores.append(call[0][0])
        taps.session.scopes[-1].state["choosing"] = True
        return call

    def after(indices: Any) -> Any:
        taps.session.scopes[-1].state["choosing"] = False
        return _on_top_k(scores.pop(), indices)

    taps.adapter.hook(module, before, after)


def _on_top_k(scores: Any, indices: Any) -> Any:
    session = current.training()
    if not (session and session.recorder.active and session.scopes):
        return indices
    scope = session.scopes[-1]
    taps = session.taps_of(scope.module)
    if scope.state.get("choosing") or scope.repeated:
        return indices
    if scope.name.endswith(".indexer") and scores.ndim == 3:
        observe_position_scores(taps, scores, scope.name, scope.native)
        return observe_positions(taps, indices, scope.name, scope.native)
    if router := taps.routers.get(scope.native):
        return _on_experts(taps, scope, router, scores, indices)
    if taps.of_library or scope.state.get("chosen"):
        return indices
    scope.state["chosen"] = True
    taps.recorder.observe("scores", scores, Site(scope.name, scope.native, taps.layout(scores)))
    return _observe_choice(taps, scores, indices, Site(scope.name, scope.native, taps.layout(indices)))


def _on_experts(taps: Taps, scope: Scope, router: Router, scores: Any, indices: Any) -> Any:
    """A router with groups ranks three times: within groups, among them, and among the experts that are left."""
    tokens = math.prod(scope.given.shape[:-1]) if scope.given is not None else 0
    if math.prod(scores.shape) != tokens * router.experts or scope.state.get("chosen"):
        return indices
    is_last = scores.shape[-1] == router.experts and (scores.ndim == 2 or scores.shape[-2] > 1)  # or it is one group
    if not scope.state.get("scored"):
        scope.state["scored"] = True
        flat = scores if is_last else scores.reshape([*scores.shape[:-2], router.experts])
        view = View(functools.partial(_as_probabilities, router.has_bias))
        taps.recorder.observe("scores", flat, Site(router.name, router.gate, taps.layout(flat)), view=view)
    if not is_last:
        return indices
    scope.state["chosen"] = True
    return _observe_choice(taps, scores, indices, Site(router.name, router.gate, taps.layout(indices)))


def _as_probabilities(has_bias: bool, scores: np.ndarray) -> np.ndarray:
    """One stack ranks the logits where another ranks their softmax, which gives the same choice."""
    if has_bias or not (np.isfinite(scores).all() and (scores < 0).any()):
        return np.where(np.isneginf(scores), 0, scores)
    powers = np.exp(scores.astype(np.float64) - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _observe_choice(taps: Taps, scores: Any, indices: Any, site: Site) -> Any:
    def ranked(choice: np.ndarray) -> np.ndarray:
        """A dump holds a set, and routers add their weights up in the order of rank."""
        own = taps.recorder.values(indices)
        order = np.argsort(-np.take_along_axis(taps.recorder.values(scores), choice, -1), axis=-1, kind="stable")
        unchanged = (np.sort(own, -1) == choice).all(-1, keepdims=True)
        return np.where(unchanged, own, np.take_along_axis(choice, order, -1))

    return taps.recorder.observe("choice", indices, site, view=View(lambda values: values, ranked))


def _queries(taps: Taps, tensor: Any) -> tuple[Layout, np.ndarray, np.ndarray]:
    """The layout of `[batch, query, ...]`, each query's position in its document, and that document's first key."""
    held, stack, tokens, layout, first = tensor.shape[1], taps.stack, taps.recorder.tokens, BATCH_FIRST, 0
    if stack.sequence_parallel and (len(tensor), held * stack.tensor_size) == taps.tokens.rows:
        layout = Layout(splits=(Split(1, stack.tensor_rank, stack.tensor_size),), sequence_axes=(1,))
        first = held * stack.tensor_rank
    if tokens and len(tensor) == len(tokens.starts) and first + held <= tokens.starts.shape[1]:
        return layout, tokens.positions[:, first : first + held, None], tokens.starts[:, first : first + held, None]
    return layout, first + np.arange(held)[:, None], np.zeros((), np.int64)


def observe_position_scores(taps: Taps, scores: Any, name: str, native: str) -> None:
    """Stacks hide the positions that a query may not see in different ways. The dump has 0 there."""
    (layout, queries, starts), tokens = _queries(taps, scores), taps.recorder.tokens

    def visible(values: np.ndarray) -> np.ndarray:
        if tokens and starts.ndim:  # the keys of the query's own document
            values = np.take_along_axis(values, (starts + np.arange(tokens.whole[1])).clip(0, values.shape[-1] - 1), -1)
        return np.where(np.isneginf(values) | (np.arange(values.shape[-1]) > queries), 0, values)

    site = Site(name, native, dataclasses.replace(layout, sequence_axes=(1, 2)))
    taps.recorder.observe("scores", scores, site, view=View(visible))


def observe_positions(taps: Taps, indices: Any, name: str, native: str) -> Any:
    """An early query cannot fill its slots. The dump has -1 there, where a stack may have positions that it hides."""
    layout, queries, starts = _queries(taps, indices)

    def show(values: np.ndarray) -> np.ndarray:
        return np.where((values < starts) | (values - starts > queries), -1, values - starts)

    def back(choice: np.ndarray) -> np.ndarray:
        own = taps.recorder.values(indices)
        filler = -1 if (own < 0).any() else taps.tokens.rows[1] * taps.stack.context.ranks - 1
        return np.where(queries < 0, own, np.where(choice < 0, filler, choice + starts))

    return taps.recorder.observe("choice", indices, Site(name, native, layout), view=View(show, back))
