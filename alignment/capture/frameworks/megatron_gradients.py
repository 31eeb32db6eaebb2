"""How Megatron turns its microbatches' gradients into a step's. Forks change both the sum and the division."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alignment.capture.parameters import Parameter
from alignment.capture.session import Session
from alignment.patches import registry as patches
from alignment.patches.megatron import token_count

_SAMPLE = 256
_COMPLETED = (
    "in accuracy mode this Megatron does not divide the gradients by the step's number of tokens, so align's loop did; "
    "with this Megatron, `megatron sft` needs calculate_per_token_loss: false"
)
_UNDIVIDED = (
    "calculate_per_token_loss is on, but Megatron did not divide the gradients by the step's number of tokens, "
    "so they are sums over tokens; set calculate_per_token_loss to false"
)


def watch(session: Session, model: Any) -> None:
    """Both are looked at in the first step alone."""
    own = set(map(id, model.parameters()))
    for parameter in session.parameters:
        if id(parameter.tensor) in own and hasattr(parameter.tensor, "main_grad") and parameter.tensor.requires_grad:
            _Accumulation(session, parameter)
    config = model.config
    if "token_count.divided_by_the_loop" in patches.applied():
        session.note(_COMPLETED)
    elif config.calculate_per_token_loss and config.finalize_model_grads_func and model is session.stack.model:
        config.finalize_model_grads_func = functools.partial(_finalize, session, config.finalize_model_grads_func)


def _finalize(
    session: Session, original: token_count.Finalize, chunks: Sequence[Any], tokens: Any = None, **kwargs: Any
) -> None:
    if session.recorder.step > 1 or tokens is None or int(tokens) <= (ranks := session.stack.data_size):
        original(chunks, tokens, **kwargs)
        return
    factor = token_count.factor_applied(original, chunks, tokens, **kwargs)
    if factor == 1 or math.isclose(factor * ranks, 1):
        session.note(_UNDIVIDED)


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
            for site in self._parameter.sites:
                self._session.settings.setdefault(site.name, {})["accumulation"] = "overwritten"
