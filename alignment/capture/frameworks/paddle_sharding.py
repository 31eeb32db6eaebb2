"""Paddle's sharding stage 1. Gradients are reduced in place, so a rank's are right only in the part that it updates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)

from alignment.capture.slices import Slice, like
from alignment.errors import AlignError


def _refusal(what: str, remedy: str) -> AlignError:
    return AlignError(f"cannot capture {what}, which hides its gradients; {remedy}")


def refuse_later_stage(wrapper: Any) -> None:
    """For a wrapper around a model or an optimizer."""
    for kind in type(wrapper).__mro__:
        if kind.__module__.startswith("paddle.") and kind.__name__.startswith(("GroupSharded", "FullyShard", "MuonSh")):
            raise _refusal(f"Paddle's {kind.__name__}", "use sharding stage 1 with AdamW, or no sharding")


def _chain(optimizer: Any) -> Iterator[Any]:
    while optimizer is not None:
        yield optimizer
        optimizer = vars(optimizer).get("_inner_opt")


class Shards:
    """This rank's slices of the parameters in one step of a sharded optimizer, if the optimizer is one."""

    def __init__(self, optimizer: Any = None) -> None:
        self.parameters: dict[str, Any] = {}  # by Paddle's name, which a parameter's slice has too
        self.ranks = 0
        self.gathers_late = False  # whether a rank gets the other slices of a weight only in the next forward pass
        self._weights: dict[str, Slice] = {}
        self._views: dict[str, Any] = {}  # of the buffers that `split_param` keeps
        for each in _chain(optimizer):
            refuse_later_stage(each)
            self._inner = each
            if isinstance(each, DygraphShardingOptimizerV2):
                self._by_slices(each)
            elif isinstance(each, DygraphShardingOptimizer):
                self._by_parameters(each)

    def _by_slices(self, optimizer: Any) -> None:
        self.ranks, self.gathers_late = optimizer._sharding_world_size, optimizer._all_gather_overlap_forward
        optimizer._collect_comm_buffers()  # under the pipeline's overlap, the optimizer has none before its first step
        for buffer in optimizer._comm_buffer_list:
            if buffer._free_grads_in_comm:
                raise _refusal("sharding with free_grads_in_comm", "turn that off")
            for parameter in buffer.params:
                view = self._views[parameter.name] = buffer._sharding_param_grad_view[parameter.name]
                start = int(view._param_begin - view._index)
                stop = min(int(view._param_end - view._index), math.prod(parameter.shape))
                values = view._param_buffer._slice(view._param_begin, view._param_end) if start < stop else None
                self._add(parameter, values, start, stop)

    def _by_parameters(self, optimizer: Any) -> None:
        if optimizer.tensor_fusion or optimizer.comm_overlap:
            raise _refusal("sharding with tensor_fusion or comm_overlap but no split_param", "turn on split_param")
        self.ranks, self.gathers_late = optimizer._sharding_world_size, optimizer._broadcast_overlap
        for parameter in optimizer._origin_parameter_list:
            is_ours = optimizer._param2rank[parameter.name] == optimizer._sharding_rank
            self._add(parameter, parameter if is_ours else None, 0, math.prod(parameter.shape))

    def _add(self, parameter: Any, values: Any | None, start: int, stop: int) -> None:
        if not parameter.stop_gradient:
            self.parameters[parameter.name] = parameter
            self._weights[parameter.name] = Slice(values, tuple(parameter.shape), start, stop)

    def __contains__(self, tensor: Any) -> bool:
        return tensor.name in self._weights

    def weight(self, tensor: Any) -> Slice:
        return self._weights[tensor.name]

    def gradient(self, tensor: Any) -> Slice:
        if (own := self.weight(tensor)).values is None:
            return own
        if view := self._views.get(tensor.name):
            grad = view._slice_grad
        else:
            grad = tensor.main_grad if hasattr(tensor, "main_grad") else tensor.grad
        if grad is None or not grad._is_initialized():
            raise AlignError(f"cannot capture this sharding, which has freed the gradient of {tensor.name}")
        return like(own, grad)

    def has_master(self, tensor: Any) -> bool:
        return self._inner._multi_precision and tensor.element_size() < 4

    def master(self, tensor: Any) -> Slice:
        own, master = self.weight(tensor), self._inner._master_weights.get(tensor.name)
        return own if own.values is None or master is None else like(own, master)

    def of_the_model(self, pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """The optimizer's own pairs of a slice and its gradient, with the model's parameter in place of each slice."""
        return ((self.parameters.get(part.name, part), grad) for part, grad in pairs)
