"""Megatron's distributed optimizer. A rank's `main_grad` is reduced only in the slice that the rank updates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from alignment.capture.slices import Slice
from alignment.errors import AlignError


def _parts(optimizer: Any) -> Iterator[Any]:
    if type(optimizer).__name__ == "LayerWiseDistributedOptimizer":
        raise AlignError(
            "cannot capture Megatron's LayerWiseDistributedOptimizer, which hides its master weights; "
            "use the optimizer adam or muon, and not dist_muon"
        )
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from _parts(each)
    else:
        yield optimizer


class Shards:
    """This rank's slices of the parameters that a distributed optimizer updates, if the optimizer is one."""

    def __init__(self, optimizer: Any = None) -> None:
        self._masters: dict[int, Slice] = {}
        self.ranks = 0  # the most that share a parameter
        self.gathers_late = False  # whether a rank gets the other slices of a weight only in the next forward pass
        for part in _parts(optimizer):
            if isinstance(part, DistributedOptimizer) and not getattr(part, "is_stub_optimizer", False):
                self._add(part)

    def _add(self, part: Any) -> None:
        if getattr(part.ddp_config, "use_megatron_fsdp", False):
            raise AlignError("cannot capture Megatron's FSDP, which hides its gradients; turn use_megatron_fsdp off")
        self.gathers_late |= part.ddp_config.overlap_param_gather
        for buffer in part.buffers:
            self.ranks = max(self.ranks, buffer.data_parallel_group.size())
            self._masters |= {id(each): Slice(None, tuple(each.shape)) for each in buffer.param_index_map}
        groups = zip(
            [*part.model_float16_groups, *part.model_fp32_groups],
            [*part.shard_fp32_from_float16_groups, *part.shard_fp32_groups],
            strict=True,
        )
        for tensor, master in (pair for group in groups for pair in zip(*group, strict=True)):
            own = part._get_model_param_range_map(tensor)["param"]
            if master is None:  # Transformer Engine's precision-aware optimizer keeps it packed
                master = tensor.detach().view(-1)[own.start : own.end]
            self._masters[id(tensor)] = Slice(master, tuple(tensor.shape), own.start, own.end)

    def __contains__(self, tensor: Any) -> bool:
        return id(tensor) in self._masters

    def master(self, tensor: Any) -> Slice:
        return self._masters[id(tensor)]

    def cut(self, tensor: Any, whole: Any) -> Slice:
        """This rank's slice of `whole`, which has the shape of the parameter `tensor`."""
        own = self.master(tensor)
        values = None if own.values is None else whole.detach().view(-1)[own.start : own.stop]
        return Slice(values, own.shape, own.start, own.stop)
