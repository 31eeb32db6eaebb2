"""Gradient accumulation, clipping and torch's AdamW, on float32 master weights where the model's are narrower."""

from __future__ import annotations

import torch

from alignment.capture.recorder import Recorder
from alignment.capture.torch_adapter import dtype_name
from alignment.drivers.transformers.names import parameter_sites
from alignment.spec.job import Recipe


class Update:
    def __init__(self, model: torch.nn.Module, recipe: Recipe, recorder: Recorder) -> None:
        self._recipe, self._recorder, self._tensors = recipe, recorder, parameter_sites(model)
        # `float()` copies only what is narrower, so a float32 weight shares its memory with its master.
        self._masters = {tensor: tensor.detach().float() for tensor, _ in self._tensors if tensor.requires_grad}
        for master in self._masters.values():
            master.grad = torch.zeros_like(master)
        groups = [
            {"params": [each for each in self._masters.values() if each.ndim > 1]},
            {"params": [each for each in self._masters.values() if each.ndim <= 1], "weight_decay": 0.0},
        ]
        betas = (recipe.adam_beta1, recipe.adam_beta2)
        self._adam = torch.optim.AdamW(groups, betas=betas, eps=recipe.adam_eps, weight_decay=recipe.weight_decay)

    def record_weights(self) -> None:
        self._recorder.parameters("weight", self._tensors)

    def accumulate(self) -> None:
        """Move a microbatch's gradients to the masters."""
        for parameter, master in self._masters.items():
            if parameter.grad is not None:
                master.grad += parameter.grad
                parameter.grad = None

    def step(self, labels: int) -> None:
        recorder, masters = self._recorder, self._masters
        for master in masters.values():
            master.grad /= labels
        recorder.parameters("grad", ((masters[each].grad, sites) for each, sites in self._tensors if each in masters))
        self._clip()
        lr = recorder.scalar("optimizer", "optimizer.lr", self._recipe.lr_at(recorder.step), "float64")
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        self._adam.zero_grad(set_to_none=False)
        recorder.parameters("updated", ((masters.get(each, each), sites) for each, sites in self._tensors))
        for parameter, master in masters.items():
            parameter.data.copy_(master)

    def _clip(self) -> None:
        grads, limit = [master.grad for master in self._masters.values()], self._recipe.clip_grad
        own = torch.stack([grad.norm() for grad in grads]).norm()
        norm = self._recorder.scalar("optimizer", "optimizer.grad_norm", own.item(), dtype_name(own))
        factor = min(1.0, limit / (norm + 1e-6)) if limit else 1.0
        factor = self._recorder.scalar("optimizer", "optimizer.clip_factor", factor, dtype_name(own))
        for grad in grads:
            grad *= factor
