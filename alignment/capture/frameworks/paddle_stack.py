"""A model on Paddle that belongs to no library."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from alignment.capture.adapter import Adapter
from alignment.capture.frameworks import paddle_pipeline
from alignment.capture.frameworks.paddle_moments import moments_of
from alignment.capture.frameworks.paddle_sharding import Shards
from alignment.capture.stack import Stack
from alignment.capture.stages import Stages
from alignment.errors import AlignError

_SETTINGS = {"weight_decay": "_weight_decay", "adam_beta1": "_beta1", "adam_beta2": "_beta2", "adam_eps": "_epsilon"}


def innermost(optimizer: Any) -> Any:
    while (inner := vars(optimizer).get("_inner_opt")) is not None:
        optimizer = inner
    return optimizer


def hybrid_groups() -> Any | None:
    """Fleet's process groups, once `fleet.init` has made them."""
    return getattr(fleet.fleet, "_hcg", None)


def sharding_size() -> int:
    return groups.get_sharding_parallel_world_size() if (groups := hybrid_groups()) else 1


def dense(parameter: Any, grad: Any) -> Any:
    """A sparse embedding's gradient is a list of rows, which most operations crash on."""
    if grad is None or not grad.is_selected_rows():
        return grad
    rows = grad.get_selected_rows()
    values = np.array(rows.get_tensor())
    whole = np.zeros(parameter.shape, values.dtype)
    np.add.at(whole, rows.rows(), values)
    return paddle.to_tensor(whole, place=parameter.place)


class PaddleStack(Stack):
    framework = "paddle"

    def __init__(self, root: Any, model: Any, adapter: Adapter) -> None:
        super().__init__(root, model, adapter)
        self.rank, self.world_size = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
        self.pipeline = next((each for each in (model, root) if isinstance(each, PipelineLayer)), None)
        self.stage = 0 if self.pipeline is None else self.pipeline._stage_id
        self._shards = Shards()
        if groups := hybrid_groups():
            self._find_stages(groups)
            self._find_data_ranks(groups)

    def _find_stages(self, groups: Any) -> None:
        """Stages that are not those of Fleet's own groups are kept apart."""
        if self.pipeline is not None and self.pipeline._num_stages == groups.get_pipe_parallel_world_size() > 1:
            self.stage_count = self.pipeline._num_stages
            last_rank = groups.get_pipe_parallel_group().ranks[-1]
            self.stages = Stages(paddle.base.core.create_or_get_global_tcp_store(), last_rank)

    def _find_data_ranks(self, groups: Any) -> None:
        """Sharding ranks see different microbatches too. Experts are told apart only in a library's model."""
        size = groups.get_data_parallel_world_size() * sharding_size()
        whole_rows = getattr(groups, "get_context_parallel_world_size", lambda: 1)() <= 1
        spread = any(getattr(each, "no_sync", False) or hasattr(each, "color") for each in self.model.parameters())
        if size > 1 and size * self.stage_count == self.world_size and whole_rows and (self.is_library or not spread):
            self.data_rank = groups.get_data_parallel_rank() * sharding_size() + groups.get_sharding_parallel_rank()
            self.data_size = size

    def lift(self) -> list[str]:
        if sharding_size() > 1 and fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"].split_param:
            raise AlignError("cannot lift sharding with split_param, whose buffers have no float64; lift on one rank")
        return super().lift()

    def find_shards(self, optimizer: Any) -> int:
        self._shards = Shards(optimizer)
        return self._shards.ranks

    def weight(self, tensor: Any) -> Any:
        return self._shards.weight(tensor) if tensor in self._shards and self._shards.gathers_late else tensor

    def updated(self, tensor: Any, optimizer: Any) -> Any:
        """A weight without a master copy is recorded on each rank, which also tests what Paddle gathered."""
        is_own_master = tensor in self._shards and not self._shards.has_master(tensor)
        return self.weight(tensor) if is_own_master else self.master(tensor, optimizer)

    def clipped(self, gradients: Iterable[tuple[Any, Any]]) -> Iterable[tuple[Any, Any]]:
        """The model's parameters with their gradients, from what the optimizer's clipping returned."""
        return ((tensor, dense(tensor, grad)) for tensor, grad in self._shards.of_the_model(gradients))

    def statistics(self) -> Mapping[str, Any]:
        return {
            native: tensor
            for native, tensor in self.model.named_parameters()
            if native.rpartition(".")[2] in ("_mean", "_variance") and tensor.stop_gradient
        }

    def renumbered(self) -> Mapping[str, str]:
        natives = (*self.modules, *(name for name, _ in (*self.model.named_parameters(), *self.model.named_buffers())))
        names = paddle_pipeline.whole_names(self.model, natives)
        if self.stages and self.model is self.pipeline:
            names |= paddle_pipeline.shared_weights(self.model, names, self.stages)
        return names

    def virtual_stage(self, chunk: int) -> int:
        return 0 if self.pipeline is None else paddle_pipeline.virtual_stage(self.pipeline, chunk)

    def earlier_calls(self, native: str) -> int:
        return paddle_pipeline.earlier_uses(self.model, native) if self.model is self.pipeline else 0

    def named_inputs(self, members: tuple[Any, ...]) -> Mapping[str, Any]:
        return {} if self.pipeline is None else dict(zip(["input_ids"], members, strict=False))

    def first_expert(self, native: str, count: int) -> int:
        return count * getattr(self.modules.get(".".join(native.split(".")[:-2])), "moe_rank", 0)

    def is_transposed(self, native: str) -> bool | None:
        return True if isinstance(self.modules[native.rpartition(".")[0]], paddle.nn.Linear) else None

    def is_training(self) -> bool:
        return self.root.training and paddle.is_grad_enabled()

    def gradient(self, tensor: Any) -> Any | None:
        if tensor in self._shards:
            return self._shards.gradient(tensor)
        if (grad := tensor.main_grad if hasattr(tensor, "main_grad") else tensor.grad) is not None:
            return dense(tensor, grad)
        return paddle.zeros(tensor.shape, "float32" if hasattr(tensor, "main_grad") else tensor.dtype)

    def master(self, tensor: Any, optimizer: Any) -> Any:
        if tensor in self._shards:
            return self._shards.master(tensor)
        master = getattr(innermost(optimizer), "_master_weights", {}).get(tensor.name)
        return master if master is not None and master.shape == tensor.shape else tensor

    def sum_over_ranks(self, values: np.ndarray) -> np.ndarray:
        totals = paddle.to_tensor(values)
        paddle.distributed.all_reduce(totals)
        return totals.numpy()

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        inner = innermost(optimizer)
        found = {name: getattr(inner, attribute, None) for name, attribute in _SETTINGS.items()}
        found["clip_grad"] = getattr(inner._grad_clip, "clip_norm", None) if inner._grad_clip else 0.0
        settings: dict[str, Any] = {name: each for name, each in found.items() if isinstance(each, int | float)}
        if type(inner).__module__.startswith("paddle."):  # its kernels take them as C floats
            settings["scalar_dtype"] = "float32"
        return {"lr": inner.get_lr(), **settings}

    @contextlib.contextmanager
    def learning_rate(self, optimizer: Any, rate: float) -> Iterator[None]:
        inner = innermost(optimizer)
        own = inner._learning_rate, inner._learning_rate_map
        inner._learning_rate, inner._learning_rate_map = rate, {}
        try:
            yield
        finally:
            inner._learning_rate, inner._learning_rate_map = own

    def steps_taken(self, optimizer: Any) -> int:
        """Adam keeps no step count, only a power of each beta.

        Once that has reached zero, the schedule gives the step.
        """
        inner = innermost(optimizer)
        if isinstance(steps := vars(inner).get("steps"), int):  # the reference optimizer does
            return steps
        loaded = [each for name, each in inner._accumulators_holder.items() if "beta2_pow_acc" in name]
        powers = loaded or list(inner._accumulators.get("beta2_pow_acc", {}).values())
        if not powers or not isinstance(inner._beta2, float) or not 0 < inner._beta2 < 1:
            return 0
        if (power := float(np.asarray(powers[0]).reshape(-1)[0])) > 1e-30:
            return round(math.log(power, inner._beta2)) - 1
        return getattr(inner._learning_rate, "last_epoch", 0)

    def moments(self, tensors: Sequence[Any], optimizer: Any) -> Iterable[tuple[Any, Any]] | None:
        inner = innermost(optimizer)
        if not (isinstance(inner, paddle.optimizer.Adam | paddle.optimizer.AdamW) or "moment2" in inner._accumulators):
            return None
        return moments_of(inner, tensors, [self.master(tensor, optimizer) for tensor in tensors])

    def optimized(self, optimizer: Any) -> Iterable[Any]:
        for each in self._shards.parameters.values() or innermost(optimizer)._parameter_list or ():
            yield from each["params"] if isinstance(each, dict) else [each]

    def facts(self) -> dict[str, Any]:
        device = paddle.get_device().partition(":")[0]
        return {"device": "cuda" if device == "gpu" else device}
