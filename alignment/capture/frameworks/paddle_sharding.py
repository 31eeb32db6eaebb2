"""Paddle's sharding stage 1. Gradients are reduced in place, so a rank's are right only in the part that it updates.

The rest is this rank's own, unreduced, and the optimizer never reads it. Here it is overwritten with what the other
ranks hold, which makes each gradient whole and leaves the training as it was.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)

from alignment.errors import AlignError

_NARROW = (paddle.bfloat16, paddle.float16)


def refusal(what: str, remedy: str) -> AlignError:
    return AlignError(f"cannot capture {what}, where no rank shows whole gradients; {remedy}")


def refuse_later_stage(wrapper: Any) -> None:
    """For a wrapper around a model or an optimizer."""
    for kind in type(wrapper).__mro__:
        if kind.__module__.startswith("paddle.") and kind.__name__.startswith(("GroupSharded", "FullyShard", "MuonSh")):
            raise refusal(f"Paddle's {kind.__name__}", "use sharding stage 1 with AdamW, or no sharding")


@dataclass(frozen=True)
class Share:
    """This rank updates the elements from `start` to `stop` of the flattened parameter."""

    parameter: Any
    start: int
    stop: int
    group: Any

    def own(self, whole: Any) -> Any:
        return whole.detach().reshape([-1])[self.start : self.stop]

    def gather(self, own: Any | None, dtype: Any) -> Any:
        """`own` may end in padding. Adding -0.0 changes no bit of any number."""
        wide = paddle.float32 if dtype in _NARROW else dtype
        whole = paddle.zeros([math.prod(self.parameter.shape)], wide) * -1.0
        if own is not None and self.stop > self.start:
            whole[self.start : self.stop] = own.detach().reshape([-1])[: self.stop - self.start].astype(wide)
        if self.group.nranks > 1:
            paddle.distributed.all_reduce(whole, group=self.group)
        return whole.reshape(self.parameter.shape).astype(dtype)


def _by_slices(optimizer: Any) -> Iterator[Share]:
    optimizer._collect_comm_buffers()  # under the pipeline's overlap, the optimizer has none before its first step
    for buffer in optimizer._comm_buffer_list:
        if buffer._free_grads_in_comm:
            raise refusal("sharding with free_grads_in_comm", "turn that off")
        for parameter in buffer.params:
            view = buffer._sharding_param_grad_view[parameter.name]
            stop = min(view._param_end - view._index, math.prod(parameter.shape))
            start = view._param_begin - view._index
            yield Share(parameter, *((int(start), int(stop)) if start < stop else (0, 0)), buffer._comm_group)


def _by_parameters(optimizer: Any) -> Iterator[Share]:
    if optimizer.tensor_fusion or optimizer.comm_overlap:
        raise refusal("sharding with tensor_fusion or comm_overlap but no split_param", "turn on split_param")
    group = optimizer._hcg.get_sharding_parallel_group()
    for parameter in optimizer._origin_parameter_list:
        is_ours = optimizer._param2rank[parameter.name] == optimizer._sharding_rank
        yield Share(parameter, 0, math.prod(parameter.shape) * is_ours, group)


def _gradient(parameter: Any) -> Any | None:
    return parameter.main_grad if hasattr(parameter, "main_grad") else parameter.grad


class Shards:
    """One step of a sharded optimizer. All ranks of a sharding group must call each method together."""

    def __init__(self, shares: Iterable[Share], inner: Any) -> None:
        self._shares = {each.parameter.name: each for each in shares if not each.parameter.stop_gradient}
        self._inner = inner

    @classmethod
    def of(cls, optimizer: Any) -> Shards | None:
        chain = [optimizer]
        while (inner := vars(chain[-1]).get("_inner_opt")) is not None:
            chain.append(inner)
        for each in chain:
            refuse_later_stage(each)
            if isinstance(each, DygraphShardingOptimizerV2):
                return cls(_by_slices(each), chain[-1])
            if isinstance(each, DygraphShardingOptimizer):
                return cls(_by_parameters(each), chain[-1])
        return None

    @property
    def parameters(self) -> list[Any]:
        return [each.parameter for each in self._shares.values()]

    def complete_gradients(self, clipped: Iterable[tuple[Any, Any]] = ()) -> list[tuple[Any, Any]]:
        """Each parameter with its whole gradient. `clipped` is what clipping made of this rank's parts."""
        newer, pairs = {part.name: grad for part, grad in clipped}, []
        with paddle.no_grad():
            for name, share in self._shares.items():
                if (grad := _gradient(share.parameter)) is None or not grad._is_initialized():
                    raise refusal(f"this sharding, which has freed the gradient of {name}", "keep the gradients")
                own = share.own(grad) if newer.get(name) is None else newer[name]
                paddle.assign(share.gather(own, grad.dtype), grad.detach())
                pairs.append((share.parameter, grad))
        return pairs

    def updated(self, parameter: Any) -> Any:
        """The whole master weight, or else the whole weight, which Paddle itself may not have gathered yet."""
        if (share := self._shares.get(parameter.name)) is None:
            return parameter
        has_master = self._inner._multi_precision and parameter.dtype in _NARROW
        own = self._inner._master_weights.get(parameter.name)
        with paddle.no_grad():
            own = share.own(parameter) if own is None else own
            return share.gather(own, paddle.float32 if has_master else parameter.dtype)

    def keep(self, parameter: Any, whole: Any) -> None:
        """Put this rank's part of what `updated` gave back in its master weight, after isolation has changed it."""
        share, master = self._shares.get(parameter.name), self._inner._master_weights.get(parameter.name)
        if share and master is not None and share.stop > share.start:
            with paddle.no_grad():
                flat = master.detach().reshape([-1]).clone()
                flat[: share.stop - share.start] = share.own(whole)
                paddle.assign(flat.reshape(master.shape), master.detach())
