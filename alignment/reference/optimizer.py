"""AdamW with torch's formulas, and Megatron's clipping.

Paddle's own AdamW holds its scalars in float32, and its clipping divides by `max(norm, limit)`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import paddle

from alignment.spec.job import Recipe


@dataclass
class State:
    master: paddle.Tensor  # the parameter itself, or a float32 copy of a narrower one
    mean: paddle.Tensor
    variance: paddle.Tensor


class AdamW:
    def __init__(self, parameters: Sequence[paddle.Tensor], recipe: Recipe) -> None:
        self.parameters = parameters
        self.adam_beta1, self.adam_beta2, self.adam_eps = recipe.adam_beta1, recipe.adam_beta2, recipe.adam_eps
        self.weight_decay, self.clip_grad = recipe.weight_decay, recipe.clip_grad
        self.steps = 0
        masters = [parameter.detach().astype("float32") for parameter in parameters]
        self.states = [State(master, paddle.zeros_like(master), paddle.zeros_like(master)) for master in masters]

    def clip_factor(self, norm: float) -> float:
        return min(self.clip_grad / (norm + 1e-6), 1.0) if self.clip_grad else 1.0

    def decay_of(self, parameter: paddle.Tensor) -> float:
        return self.weight_decay if parameter.ndim > 1 else 0.0

    @paddle.no_grad()
    def step(self, grads: Sequence[paddle.Tensor], clip_factor: float, lr: float) -> None:
        """Update the masters. `publish` hands them to the model."""
        self.steps += 1
        for parameter, state, grad in zip(self.parameters, self.states, grads, strict=True):
            if not parameter.stop_gradient:
                self.update(state, grad * clip_factor, lr, self.decay_of(parameter))

    def update(self, state: State, grad: paddle.Tensor, lr: float, decay: float) -> None:
        beta1, beta2 = self.adam_beta1, self.adam_beta2
        state.mean.add_((grad - state.mean).scale_(1 - beta1))
        state.variance.scale_(beta2).add_(grad.square().scale_(1 - beta2))
        denominator = state.variance.sqrt().scale_(1 / math.sqrt(1 - beta2**self.steps), bias=self.adam_eps)
        state.master.scale_(1 - lr * decay).subtract_((state.mean / denominator).scale_(lr / (1 - beta1**self.steps)))

    def publish(self) -> None:
        for parameter, state in zip(self.parameters, self.states, strict=True):
            if state.master.dtype != parameter.dtype:
                parameter.detach().copy_(state.master.astype(parameter.dtype), True)
