"""AdamW with torch's formulas, and Megatron's clipping.

Paddle's own AdamW holds its scalars in float32, and its clipping divides by `max(norm, limit)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import paddle

from alignment.spec.job import Recipe


@dataclass
class State:
    master: paddle.Tensor  # the parameter itself, or a float32 copy of a narrower one
    mean: paddle.Tensor
    variance: paddle.Tensor


Pairs = list[tuple[paddle.Tensor, paddle.Tensor]]  # each parameter with its gradient
Norm = Callable[[Sequence[paddle.Tensor]], paddle.Tensor]


def is_decayed(parameter: paddle.Tensor) -> bool:
    """Norms and biases are not. The training loop marks the biases of stacked experts, which have two axes."""
    return parameter.ndim > 1 and not getattr(parameter, "holds_biases", False)


@dataclass
class _Clipping:
    optimizer: AdamW
    norm: Norm

    def __call__(self, pairs: Pairs) -> Pairs:
        factor = self.optimizer.clip_factor(self.norm([grad for _, grad in pairs]).item())
        return [(parameter, grad * factor) for parameter, grad in pairs]

    @property
    def clip_norm(self) -> float:
        return self.optimizer.clip_grad


class AdamW(paddle.optimizer.Optimizer):
    """It reads each parameter's `main_grad`, and keeps its settings and its state where Paddle's own does too."""

    _beta1, _beta2 = property(attrgetter("adam_beta1")), property(attrgetter("adam_beta2"))
    _epsilon, _weight_decay = property(attrgetter("adam_eps")), property(attrgetter("weight_decay"))

    def __init__(self, parameters: Sequence[paddle.Tensor], recipe: Recipe, norm: Norm) -> None:
        """`norm` gives that of all ranks' gradients."""
        super().__init__(float(recipe.lr), list(parameters))
        self.parameters = parameters
        self.adam_beta1, self.adam_beta2, self.adam_eps = recipe.adam_beta1, recipe.adam_beta2, recipe.adam_eps
        self.weight_decay, self.clip_grad = recipe.weight_decay, recipe.clip_grad
        self.steps = 0
        masters = [parameter.detach().astype("float32") for parameter in parameters]
        self.states = [State(master, paddle.zeros_like(master), paddle.zeros_like(master)) for master in masters]
        self._master_weights = {each.name: master for each, master in zip(parameters, masters, strict=True)}
        for each, state in zip(parameters, self.states, strict=True):
            self._accumulators["moment1"][each.name] = state.mean
            self._accumulators["moment2"][each.name] = state.variance
        self._grad_clip = _Clipping(self, norm)

    def state_dict(self) -> dict[str, Any]:
        """A wide weight is its own master, and is saved with the model."""
        saved: dict[str, Any] = {"steps": self.steps}
        for each, state in zip(self.parameters, self.states, strict=True):
            saved |= {f"{each.name}_moment1": state.mean, f"{each.name}_moment2": state.variance}
            if state.master.dtype != each.dtype:
                saved[f"{each.name}_master"] = state.master
        return saved

    def set_state_dict(self, saved: dict[str, Any]) -> None:
        for name, own in self.state_dict().items():
            if name != "steps":
                own.copy_(saved[name], True)
        self.steps = saved["steps"]

    def clip_factor(self, norm: float) -> float:
        return min(self.clip_grad / (norm + 1e-6), 1.0) if self.clip_grad else 1.0

    def decay_of(self, parameter: paddle.Tensor) -> float:
        return self.weight_decay if is_decayed(parameter) else 0.0

    @paddle.no_grad()
    def step(self) -> None:
        self.steps += 1
        clipped = self._grad_clip([(parameter, parameter.main_grad) for parameter in self.parameters])
        for (parameter, grad), state in zip(clipped, self.states, strict=True):
            self.update(state, grad, self.get_lr(), self.decay_of(parameter))
            if state.master.dtype != parameter.dtype:
                parameter.detach().copy_(state.master.astype(parameter.dtype), True)

    def update(self, state: State, grad: paddle.Tensor, lr: float, decay: float) -> None:
        beta1, beta2 = self.adam_beta1, self.adam_beta2
        state.mean.add_((grad - state.mean).scale_(1 - beta1))
        state.variance.scale_(beta2).add_(grad.square().scale_(1 - beta2))
        denominator = state.variance.sqrt().scale_(1 / math.sqrt(1 - beta2**self.steps), bias=self.adam_eps)
        state.master.scale_(1 - lr * decay).subtract_((state.mean / denominator).scale_(lr / (1 - beta1**self.steps)))
