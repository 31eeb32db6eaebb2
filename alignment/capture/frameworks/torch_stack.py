"""A model on Torch that belongs to no library."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from alignment.capture.adapter import Adapter
from alignment.capture.frameworks.torch_lift import round_first_weights, widen
from alignment.capture.frameworks.torch_sharding import (
    FullyShardedModel,
    convert,
    own_part,
    refuse_hidden_gradients,
    whole,
)
from alignment.capture.slices import like, local
from alignment.capture.stack import Stack

_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO", "NVIDIA_TF32_OVERRIDE", "TORCH_COMPILE_DISABLE")
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _moments(master: Any, state: dict[str, Any]) -> tuple[Any, Any]:
    if (own := local(master)) is None:
        return master, master
    first, second = (local(own_part(state[name])) if state else torch.zeros_like(own) for name in _MOMENTS)
    return like(master, first), like(master, second)


class TorchStack(Stack):
    """Master weights and wide gradients are found where Megatron keeps them: as `main_param` and `main_grad`."""

    framework = "torch"

    def __init__(self, root: Any, model: Any, adapter: Adapter) -> None:
        super().__init__(root, model, adapter)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank, self.world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._spread = FullyShardedModel(root)
        if ranks := self._spread.ranks:
            self.data_rank, self.data_size = ranks.index(self.rank), len(ranks)

    def lift(self) -> list[str]:
        if not self.is_library:
            round_first_weights(self.model)
        if self._spread.ranks:
            convert(self.root, widen)
        return super().lift()

    def is_transposed(self, native: str) -> bool | None:
        return False if isinstance(self.modules[native.rpartition(".")[0]], torch.nn.Linear) else None

    def is_training(self) -> bool:
        return self.root.training and torch.is_grad_enabled()

    def find_shards(self, optimizer: Any) -> int:
        refuse_hidden_gradients(self.model, self._in_groups(optimizer))
        return self._spread.shards

    def weight(self, tensor: Any) -> Any:
        return own_part(tensor)

    def gathered(self, tensor: Any) -> Any | None:
        return self._spread.gathered(tensor)

    def whole(self, tensor: Any) -> Any:
        return whole(tensor)

    def gradient(self, tensor: Any) -> Any | None:
        grad = getattr(tensor, "main_grad", tensor.grad)
        return own_part(torch.zeros_like(tensor) if grad is None else grad.to_dense() if grad.is_sparse else grad)

    def applied_gradient(self, tensor: Any) -> Any | None:
        grad = getattr(getattr(tensor, "main_param", None), "grad", None)
        return self.gradient(tensor) if grad is None else own_part(grad)

    def master(self, tensor: Any, optimizer: Any) -> Any:
        master = getattr(tensor, "main_param", None)
        if master is None:
            return own_part(tensor)
        return own_part(master) if master.shape == tensor.shape else master.view(tensor.shape)

    def sum_over_ranks(self, values: np.ndarray) -> np.ndarray:
        totals = torch.from_numpy(values).to(next(self.model.parameters()).device)
        torch.distributed.all_reduce(totals)
        return totals.cpu().numpy()

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        groups = optimizer.param_groups
        settings = {"lr": groups[0]["lr"], "weight_decay": max(group.get("weight_decay", 0.0) for group in groups)}
        if betas := groups[0].get("betas"):
            settings |= {"adam_beta1": float(betas[0]), "adam_beta2": float(betas[1]), "adam_eps": groups[0].get("eps")}
        return settings

    @contextlib.contextmanager
    def learning_rate(self, optimizer: Any, rate: float) -> Iterator[None]:
        groups = optimizer.param_groups
        own = [group["lr"] for group in groups]
        for group, each in zip(groups, own, strict=True):
            group["lr"] = rate if each == own[0] or not own[0] else each * rate / own[0]
        try:
            yield
        finally:
            for group, each in zip(groups, own, strict=True):
                group["lr"] = each

    def steps_taken(self, optimizer: Any) -> int:
        holders = [*optimizer.state.values(), *optimizer.param_groups]
        return max((int(each["step"]) for each in holders if isinstance(each, dict) and "step" in each), default=0)

    def moments(self, tensors: Sequence[Any], optimizer: Any) -> Iterable[tuple[Any, Any]] | None:
        """Megatron chains optimizers, and wraps torch's in each. Adam starts from zeros where it has no state."""
        parts = (getattr(each, "optimizer", each) for each in getattr(optimizer, "chained_optimizers", [optimizer]))
        states = {
            id(local(own_part(tensor))): part.state.get(tensor) or {}
            for part in filter(None, parts)
            for group in part.param_groups
            for tensor in (group["params"] if "betas" in group else ())
        }
        masters = [self.master(tensor, optimizer) for tensor in tensors]
        found = [
            {} if local(master) is None else states.get(id(local(master)), states.get(id(tensor)))
            for tensor, master in zip(tensors, masters, strict=True)
        ]
        if any(state is None or (state and not state.keys() >= set(_MOMENTS)) for state in found):
            return None
        return (_moments(master, state or {}) for master, state in zip(masters, found, strict=True))

    def optimized(self, optimizer: Any) -> Iterable[Any]:
        return (local(own_part(tensor)) for tensor in self._in_groups(optimizer))

    def _in_groups(self, optimizer: Any) -> Iterator[Any]:
        return (tensor for group in optimizer.param_groups for tensor in group["params"])

    def facts(self) -> dict[str, Any]:
        """What is really in force, read back from torch."""
        on_gpu = next(self.model.parameters()).is_cuda
        return {
            "device": "cuda" if on_gpu else "cpu",
            "determinism": {
                "seed": torch.initial_seed(),
                "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
                "cudnn_deterministic": torch.backends.cudnn.deterministic,
                "tf32": torch.backends.cuda.matmul.allow_tf32,
                **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
            },
            "threads": torch.get_num_threads(),
            "device_name": torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability(),
        }
