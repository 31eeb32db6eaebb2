"""Patches that let Megatron's distributed optimizer load its checkpoint without Transformer Engine, and in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from alignment.patches.registry import patch, wrap


def install() -> None:
    step_count_of_torch_adam()
    load_into_float32_weights()


@patch
def step_count_of_torch_adam() -> None:
    """Torch counts steps for each parameter, and Megatron then cannot load what it saved.

    It asks a new optimizer for a count that it does not have yet. It also gives all parameters one tensor to count in,
    and overwrites that with the count from before the load. Weights and moments are left to Megatron.
    """
    from megatron.core.optimizer import distrib_optimizer

    if distrib_optimizer.HAVE_APEX_OR_TE:
        return

    @wrap(distrib_optimizer.DistributedOptimizer, "state_dict")
    def state_dict(original: Callable[..., Any], optimizer: Any) -> Any:
        inner = optimizer.optimizer
        if inner.state:
            return original(optimizer)
        unused = inner.state_dict() | {"state": {0: {"step": torch.zeros(())}}}
        with mock.patch.object(inner, "state_dict", lambda: unused):
            return original(optimizer)

    @wrap(distrib_optimizer.DistributedOptimizer, "load_state_dict")
    def load_state_dict(original: Callable[..., None], optimizer: Any, saved: dict[str, Any]) -> None:
        original(optimizer, saved)
        for group in optimizer.optimizer.param_groups:
            count = float(group.pop("step"))
            for parameter in group["params"]:
                optimizer.optimizer.state[parameter]["step"] = torch.tensor(count)


@patch
def load_into_float32_weights() -> None:
    """A float32 weight is its own master, and Megatron's default format writes to it while autograd is watching."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    @wrap(DistributedOptimizer, "load_state_dict")
    def load_state_dict(original: Callable[..., None], optimizer: Any, saved: dict[str, Any]) -> None:
        with torch.no_grad():
            original(optimizer, saved)
