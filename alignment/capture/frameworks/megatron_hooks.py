"""What Megatron does outside its modules' calls: its schedule, its losses, sparse attention and its optimizers."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from megatron.core.optimizer import optimizer as optimizers
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import moe_utils, router

from alignment.capture import current, follower
from alignment.capture.frameworks import megatron_gradients
from alignment.capture.recorder import View
from alignment.capture.roles.choices import observe_position_scores, observe_positions
from alignment.capture.session import Session
from alignment.capture.taps import Scope, Taps
from alignment.pairing.sites import BATCH_FIRST, Site
from alignment.patches.registry import applied, patch, wrap
from alignment.spec.job import IGNORED_LABEL
from alignment.spec.model import mtp_loss_name

_SPARSE_ATTENTION = "megatron.core.transformer.experimental_attention_variant.dsa"


def follow(session: Session, taps: Taps, losses: list[str]) -> None:
    """`losses` names the calls of the model's loss function."""
    follow_megatron()
    megatron_gradients.watch(session, taps.stack.model)
    wrap(taps.stack.model, "compute_language_model_loss")(functools.partial(_loss, session, losses))
    if getattr(taps.stack.config, "dsa_indexer_loss_coeff", 0) and (epsilon := _indexer_loss_epsilon()):
        session.note(f"this Megatron's indexer loss adds {epsilon:.0e} to each probability before taking its logarithm")
    if "local_attention.turned_off_by_swift" in applied():
        session.note(
            "ms-swift turned padding_free off, so no row was packed; it keeps it with attention_backend: flash"
        )
    for native, module in taps.modules.items():
        if taps.names.logical(native).endswith(".indexer") and hasattr(module, "forward_before_topk"):
            wrap(module, "forward_before_topk")(functools.partial(_index, taps, native, module))


def _indexer_loss_epsilon() -> float:
    """The epsilon in the indexer loss, or 0.

    It is measured on two tokens with equal attention, of which the indexer gives one almost no probability.
    """
    loss_of = getattr(sys.modules.get(_SPARSE_ATTENTION), "compute_dsa_indexer_loss", None)
    if loss_of is None:
        return 0.0
    device, gap = torch.cuda.current_device(), 60.0
    scores, zeros = torch.tensor([[[0.0, 0.0], [0.0, -gap]]], device=device), torch.zeros(2, 1, 1, 1, device=device)
    chosen, alone = torch.tensor([[[0, 1], [0, 1]]], device=device), SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
    try:
        loss = float(loss_of(scores, chosen, zeros, zeros, 1.0, 1.0, False, alone, calculate_per_token_loss=True))
    except Exception:  # a release that is called in another way must still be captured
        return 0.0
    seen = 2 * (loss + math.log(2))
    return math.exp(-seen) if seen < gap - 1 else 0.0


def _wrap_if_there(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Releases and forks differ. What one lacks is then not recorded, and is listed when the other side has it."""
    if hasattr(owner, name):
        wrap(owner, name)(replacement)


@patch
def follow_megatron() -> None:
    """Its optimizers clip inside their step, and its further losses enter the graph in the middle."""
    for kind in (optimizers.ChainedOptimizer, optimizers.MixedPrecisionOptimizer, optimizers.FP32Optimizer):
        wrap(kind, "step")(_step)
    _wrap_if_there(schedules, "forward_step_calc_loss", _total)
    _wrap_if_there(multi_token_prediction.MTPLossAutoScaler, "apply", functools.partial(_attach_term, False))
    _wrap_if_there(moe_utils.MoEAuxLossAutoScaler, "apply", functools.partial(_attach_term, True))
    _wrap_if_there(router.TopKRouter, "attach_and_log_load_balancing_loss", _log_auxiliary_loss)
    _wrap_if_there(multi_token_prediction.MTPLossLoggingHelper, "save_metrics_to_tracker", _log_mtp_loss)
    if dsa := sys.modules.get(_SPARSE_ATTENTION):
        _wrap_if_there(dsa, "fused_qk_topk_naive", _choose)
        _wrap_if_there(dsa, "_run_sparse_attention", _attend)
        _wrap_if_there(dsa.DSAIndexerLossLoggingHelper, "save_loss_to_tracker", _log_indexer_loss)
        _wrap_if_there(dsa.DSAIndexerLossAutoScaler, "apply", functools.partial(_attach_term, False))


def _step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    with follower.stepping(optimizer):
        result = original(optimizer, *args, **kwargs)
        if (session := current.training()) and result[1] is not None:
            session.update.norm(float(result[1]), "float64" if session.options.lift else "float32")
        return result


def _total(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if (session := current.training()) and isinstance(result[0], torch.Tensor) and result[0].numel() == 1:
        session.objective.will_backpropagate(result[0], is_root=True)
    return result


def _attach_term(by_tokens: bool, original: Callable[..., Any], carrier: Any, term: torch.Tensor) -> Any:
    """Under sequence parallel, a term `by_tokens` is only this rank's part."""
    if session := current.training():
        partial = by_tokens and session.stack.sequence_parallel
        session.objective.will_backpropagate(term, is_root=False, on_every_rank=partial)
    return original(carrier, term)


def _loss(session: Session, names: list[str], original: Callable[..., Any], labels: Any, logits: Any) -> torch.Tensor:
    per_token, recorder = original(labels, logits), session.recorder
    if recorder.paused:
        return per_token
    name, counted = names[session.call_number("loss", "model") % len(names)], recorder.values(labels) != IGNORED_LABEL
    site = Site(f"{name}.per_token", "compute_language_model_loss", BATCH_FIRST, owner=name)
    per_token = recorder.tap("output", per_token, site, view=View(lambda values: np.where(counted, values, 0)))
    if name == "loss":
        session.objective.record_labels(labels)
        session.objective.main(per_token, counted, per_token)
    return per_token


def _log_mtp_loss(original: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    if session := current.training():
        tokens = float(kwargs["total"] if "total" in kwargs else args[1])
        session.objective.term(mtp_loss_name(session.call_number("loss", "mtp")), loss, mean_of=tokens)
    original(loss, *args, **kwargs)


def _log_auxiliary_loss(
    original: Callable[..., Any], gate: Any, carrier: Any, weight: float, loss: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if session := current.training():
        session.objective.auxiliary(loss.detach() / weight, on_every_rank=session.stack.sequence_parallel)
    return original(gate, carrier, weight, loss, *args, **kwargs)


def _index(taps: Taps, native: str, indexer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Attention calls this method, and not the indexer itself."""
    taps.session.scopes.append(Scope(native, taps.names.logical(native), indexer, repeated=False))
    try:
        return original(*args, **kwargs)
    finally:
        taps.session.scopes.pop()


def _attention() -> tuple[Taps, Scope] | None:
    session = current.training()
    return (session.taps_of(session.scopes[-1].module), session.scopes[-1]) if session and session.scopes else None


def _choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    scores, indices = original(*args, **kwargs)
    if found := _attention():
        taps, scope = found
        indexer = f"{scope.name}.indexer", f"{scope.native}.core_attention.indexer"
        observe_position_scores(taps, scores, *indexer)
        indices = observe_positions(taps, indices, *indexer)
    return scores, indices


def _attend(original: Callable[..., Any], *, topk_indices: torch.Tensor, **kwargs: Any) -> Any:
    if found := _attention():
        taps, scope = found
        topk_indices = observe_positions(taps, topk_indices, scope.name, f"{scope.native}.core_attention")
    return original(topk_indices=topk_indices, **kwargs)


def _log_indexer_loss(original: Callable[..., None], loss: torch.Tensor, **kwargs: Any) -> None:
    """It is computed only when gradients are: under activation recompute, in the second pass alone."""
    if found := _attention():
        mean_of = None if found[0].stack.config.calculate_per_token_loss else 1  # the ranks have equally many queries
        found[0].session.objective.term(f"{found[1].name}.indexer.loss", loss, mean_of=mean_of)
    original(loss, **kwargs)
