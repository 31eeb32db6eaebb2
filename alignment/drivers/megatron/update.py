"""Taps on Megatron's optimizer step: gradients, their norm, the clip factor, the learning rate and the new weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from alignment.capture.recorder import Recorder
from alignment.capture.torch_adapter import dtype_name
from alignment.drivers.megatron.names import Names
from alignment.patches.registry import wrap


class UpdateTaps:
    """From its creation on, each `optimizer.step()` is recorded. The optimizer must hold whole gradients."""

    def __init__(self, chunks: Sequence[torch.nn.Module], optimizer: Any, recorder: Recorder) -> None:
        self._tensors = [pair for chunk in chunks for pair in Names(chunk).parameters()]
        self._optimizer, self._recorder = optimizer, recorder
        wrap(optimizer, "step")(self._step)
        wrap(optimizer, "get_grad_norm")(self._grad_norm)

    def record_weights(self) -> None:
        self._recorder.parameters("weight", self._tensors)

    def _step(self, original: Callable[[], Any]) -> Any:
        recorder = self._recorder
        recorder.parameters("grad", ((each.main_grad, sites) for each, sites in self._tensors if each.requires_grad))
        result = original()
        recorder.parameters("updated", ((getattr(each, "main_param", each), sites) for each, sites in self._tensors))
        if recorder.reference and recorder.active:
            for tensor, _ in self._tensors:
                if hasattr(tensor, "main_param"):
                    tensor.data.copy_(tensor.main_param.data)
        return result

    def _grad_norm(self, original: Callable[[], float]) -> float:
        """Megatron calls this once its master gradients are ready, and clips by what it returns."""
        recorder, optimizer = self._recorder, self._optimizer
        masters = [each for part in optimizer.chained_optimizers for each in part.get_parameters()]
        dtype, limit = dtype_name(masters[0]), optimizer.config.clip_grad
        norm = recorder.scalar("optimizer", "optimizer.grad_norm", float(original()), dtype)
        own_factor = min(1.0, limit / (norm + 1e-6)) if limit else 1.0
        factor = recorder.scalar("optimizer", "optimizer.clip_factor", own_factor, dtype)
        own_lr = optimizer.param_groups[0]["lr"]
        if (lr := recorder.scalar("optimizer", "optimizer.lr", own_lr, "float64")) != own_lr:
            for group in optimizer.param_groups:
                group["lr"] = lr
        if factor == own_factor:
            return norm
        # Megatron derives its factor from the norm, so a pinned one is applied here and leaves it nothing to clip.
        for master in masters:
            master.grad.mul_(factor)
        return 0.0
