"""How Megatron finishes a step's gradients. Forks change the sum, the division and the router's bias update."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from alignment.capture.parameters import Parameter
from alignment.capture.session import Session
from alignment.patches import registry as patches
from alignment.patches.megatron import token_count

_SAMPLE = 256
_FINALIZE = "megatron.core.distributed.finalize_model_grads"
_COMPLETED = (
    "in accuracy mode this Megatron does not divide the gradients by the step's number of tokens, so align's loop did; "
    "with this Megatron, `megatron sft` needs calculate_per_token_loss: false"
)
_UNDIVIDED = (
    "calculate_per_token_loss is on, but Megatron did not divide the gradients by the step's number of tokens, "
    "so they are sums over tokens; set calculate_per_token_loss to false"
)
_OVERWRITTEN = (
    "for some parameters Megatron wrote each microbatch's gradient over the earlier ones, so only the last one counts; "
    "one microbatch a step on each rank avoids this"
)


def watch(session: Session, model: Any) -> None:
    """Only the first step is looked at."""
    own = set(map(id, model.parameters()))
    for parameter in session.parameters:
        if id(parameter.tensor) in own and hasattr(parameter.tensor, "main_grad") and parameter.tensor.requires_grad:
            _Accumulation(session, parameter)
    if "token_count.divided_by_the_loop" in patches.applied():
        session.note(_COMPLETED)
    config = model.config
    if config.finalize_model_grads_func and model is session.stack.model:
        config.finalize_model_grads_func = functools.partial(_finalize, session, config.finalize_model_grads_func)


def _finalize(
    session: Session, original: token_count.Finalize, chunks: Sequence[Any], *args: Any, **kwargs: Any
) -> None:
    if session.recorder.step > 1:
        original(chunks, *args, **kwargs)
        return
    tokens, ranks = args[0] if args else kwargs.get("num_tokens"), session.stack.data_size
    must_divide = tokens is not None and int(tokens) > ranks  # a smaller count could pass for a mean over the ranks
    module, update = sys.modules[_FINALIZE], "get_updated_expert_bias"
    with mock.patch.object(module, update, wraps=getattr(module, update, None), create=True) as updates:
        factor = token_count.factor_applied(original, chunks, *args, **kwargs)
    if must_divide and (factor == 1 or math.isclose(factor * ranks, 1)):
        session.note(_UNDIVIDED)
    if updates.call_count > 1 and (rate := session.stack.config.moe_router_bias_update_rate):
        session.note(
            f"Megatron updated each router's bias {updates.call_count} times in one step, "
            f"so it moves by {updates.call_count} times moe_router_bias_update_rate ({rate:g})"
        )


class _Accumulation:
    """Sees whether the DDP wrapper adds a parameter's gradient to `main_grad`, or writes it over what is there."""

    def __init__(self, session: Session, parameter: Parameter) -> None:
        self._session, self._parameter, tensor = session, parameter, parameter.tensor
        self._seen: tuple[np.ndarray, np.ndarray, float] | None = None
        # The wrapper's hook is on this node too. It runs after the tensor's hooks, and before any that come later.
        self._node = torch.autograd.graph.get_gradient_edge(tensor).node
        self._hooks = tensor.register_post_accumulate_grad_hook(self._before), self._node.register_hook(self._after)

    def _sample(self, tensor: torch.Tensor) -> np.ndarray:
        return self._session.recorder.values(tensor.detach().reshape(-1)[:_SAMPLE]).astype(np.float64)

    def _before(self, tensor: Any) -> None:
        self._seen = None
        if self._session.recorder.step > 1:
            for hook in self._hooks:
                hook.remove()
        elif tensor.grad is not None and not getattr(tensor, "grad_added_to_main_grad", False):
            roundoff = max(torch.finfo(each.dtype).eps for each in (tensor.grad, tensor.main_grad))
            self._seen = self._sample(tensor.main_grad), self._sample(tensor.grad), roundoff

    def _after(self, *_: Any) -> None:
        if self._seen is None:
            return
        earlier, new, roundoff = self._seen
        lost, left = np.linalg.norm(earlier), np.linalg.norm(self._sample(self._parameter.tensor.main_grad) - new)
        if lost > 8 * roundoff * np.linalg.norm(new) and left < lost / 4:
            self._session.note(_OVERWRITTEN)
            for site in self._parameter.sites:
                self._session.settings.setdefault(site.name, {})["accumulation"] = "overwritten"
