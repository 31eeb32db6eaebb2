"""Paddle's sharding stage 1 around the loop's optimizer.

Paddle gives each parameter to one rank, averages its gradient there, and broadcasts the new weight. Under expert
parallel the ranks hold different experts, which this mode of Paddle's cannot tell apart, so those stay outside it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.distributed import fleet

from alignment.patches.registry import patch, wrap
from alignment.reference.gradients import Gradients
from alignment.reference.mesh import Mesh, Ranks
from alignment.reference.optimizer import AdamW
from alignment.spec.job import Job, Recipe


class ShardedGradients(Gradients):
    """It leaves the sum over the data-parallel ranks to Paddle."""

    def __init__(self, parameters: Sequence[paddle.Tensor], mesh: Mesh) -> None:
        super().__init__(parameters, mesh)
        self.own: list[paddle.Tensor] = []  # those that this rank updates

    def is_sharded(self, parameter: paddle.Tensor) -> bool:
        return self.mesh.ep.size == 1 or not getattr(parameter, "is_expert", False)

    def partners(self, parameter: paddle.Tensor) -> list[Ranks]:
        if not self.is_sharded(parameter):
            return super().partners(parameter)
        is_partial = getattr(parameter, "is_expert", False) or getattr(parameter, "sequence_parallel", False)
        return [self.mesh.tp] * is_partial

    def finish(self, labels: int) -> list[paddle.Tensor]:
        pairs = zip(self.parameters, super().finish(labels), strict=True)
        return [grad * self.mesh.dp.size if self.is_sharded(each) else grad for each, grad in pairs]

    @paddle.no_grad()
    def norm(self, grads: Sequence[paddle.Tensor]) -> paddle.Tensor:
        squares = [grad.square().sum() for each, grad in zip(self.own, grads, strict=True) if self._counts(each)]
        return paddle.sqrt(self.mesh.world.sum(paddle.stack([paddle.zeros([], "float32"), *squares]).sum()))

    def _counts(self, parameter: paddle.Tensor) -> bool:
        if not self.is_sharded(parameter):
            return super()._counts(parameter)
        return getattr(parameter, "is_firstly_shared", True) and (parameter.is_distributed or self.mesh.tp.rank == 0)


class _ShardedAdamW(AdamW):
    """The reference optimizer, with state only for the parameters that Paddle gives to this rank."""

    def __init__(self, gradients: ShardedGradients, recipe: Recipe) -> None:
        super().__init__(gradients.parameters, recipe, gradients.norm)
        self._parameter_list = list(filter(gradients.is_sharded, self.parameters))
        self._multi_precision = True

    def keep_only(self, own: Sequence[paddle.Tensor]) -> None:
        states = {each.name: state for each, state in zip(self.parameters, self.states, strict=True)}
        self.parameters, self.states = own, [states[each.name] for each in own]
        for table in (self._master_weights, *self._accumulators.values()):
            for name in table.keys() - {each.name for each in own}:
                del table[name]

    def _apply_optimize(self, *args: Any, **kwargs: Any) -> None:
        self.step()


def shard(job: Job, gradients: ShardedGradients, paddles_own: Any | None) -> Any:
    """The optimizer to step: Paddle's wrapper around its own AdamW, or else around the reference."""
    if job.device == "cpu":
        broadcast_bfloat16()
    if paddles_own is not None:
        return fleet.distributed_optimizer(paddles_own)
    inner = _ShardedAdamW(gradients, job.recipe)
    outer = fleet.distributed_optimizer(inner)
    given = {each.name for each in inner._parameter_list}
    gradients.own = [each for each in gradients.parameters if each.name in given or not gradients.is_sharded(each)]
    inner.keep_only(gradients.own)
    # Paddle's wrapper would load only what is named after a parameter that it shards: no expert, and no step count.
    outer.set_state_dict = inner.set_state_dict
    return outer


@patch
def broadcast_bfloat16() -> None:
    """gloo has no such type."""

    @wrap(paddle.distributed, "broadcast")
    def broadcast(original: Callable[..., Any], tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.dtype != paddle.bfloat16:
            return original(tensor, *args, **kwargs)
        task = original(wide := tensor.detach().astype("float32"), *args, **kwargs)
        task.wait()
        tensor.detach().copy_(wide.astype(tensor.dtype), True)
        return task
