"""Running in float32, as the lift needs, where a library expects Megatron's half-precision wrapper around the model."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from alignment.patches.registry import patch, wrap

TRAINER = "swift.megatron.trainers.trainer"


class _OneWrapperMore:
    def __init__(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def fit_trainer() -> None:
    from swift.megatron.trainers.trainer import MegatronTrainer

    if "module" in inspect.unwrap(MegatronTrainer.forward_step).__code__.co_names:
        second_wrapper(MegatronTrainer)


@patch
def second_wrapper(trainer: type) -> None:
    """A fork's trainer takes `model.module.module`, but a float32 model has only the DDP wrapper around it."""

    @wrap(trainer, "forward_step")
    def forward_step(original: Callable[..., Any], self: Any, batches: Any, model: Any) -> Any:
        return original(self, batches, model if hasattr(model.module, "module") else _OneWrapperMore(model))


def keep_half_precision_settings(config: Any) -> dict[str, Any]:
    """Give the float32 copy of a bf16 recipe the settings that the bf16 wrapper would have changed, and return them.

    A fork's accuracy mode stops the router's bias update there, and so in half precision only.
    """
    from megatron.core.transformer.module import Float16Module

    trial = copy.copy(config)
    trial.bf16, trial.fp16 = True, False
    before = dict(vars(trial))
    Float16Module(trial, torch.nn.Identity())
    changed = {name: value for name, value in vars(trial).items() if value is not before.get(name)}
    vars(config).update(changed)
    return changed
