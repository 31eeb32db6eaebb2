"""Where this rank stands among the others, and the collectives between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist


class _Exchange(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, forward: Any, backward: Any) -> paddle.Tensor:
        ctx.transform, result = backward, forward(x)
        return result.clone() if result is x else result  # or Paddle would take it for an in-place op

    @staticmethod
    def backward(ctx: Any, grad: paddle.Tensor) -> paddle.Tensor:
        return ctx.transform(grad)


@dataclass(frozen=True)
class Ranks:
    """A process group. Each method is differentiable, and does nothing in a group of one."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def sum(self, x: paddle.Tensor) -> paddle.Tensor:
        """The total, for code that is the same on all ranks."""
        return self._exchange(x, self._all_reduce, lambda grad: grad)

    def share(self, x: paddle.Tensor) -> paddle.Tensor:
        """A tensor that all ranks hold, for code of which each does a part."""
        return self._exchange(x, lambda value: value, self._all_reduce)

    def gather(self, x: paddle.Tensor, axis: int) -> paddle.Tensor:
        """All pieces, for code that is the same on all ranks."""
        return self._exchange(x, lambda value: self._all_gather(value, axis), lambda grad: self.piece(grad, axis))

    def scatter(self, x: paddle.Tensor, axis: int) -> paddle.Tensor:
        """This rank's piece of a tensor that all ranks hold."""
        return self._exchange(x, lambda value: self.piece(value, axis), lambda grad: self._all_gather(grad, axis))

    def piece(self, x: paddle.Tensor, axis: int) -> paddle.Tensor:
        """Like `scatter`, for a tensor that has no gradient."""
        return x if self.size == 1 else x.chunk(self.size, axis)[self.rank].contiguous()

    def _exchange(self, x: paddle.Tensor, forward: Any, backward: Any) -> paddle.Tensor:
        if self.size == 1:
            return x
        return forward(x) if x.stop_gradient or not paddle.is_grad_enabled() else _Exchange.apply(x, forward, backward)

    def _all_reduce(self, x: paddle.Tensor) -> paddle.Tensor:
        total = _portable(x)
        dist.all_reduce(total, group=self.group)
        return total.astype(x.dtype)

    def _all_gather(self, x: paddle.Tensor, axis: int) -> paddle.Tensor:
        pieces: list[paddle.Tensor] = []
        dist.all_gather(pieces, _portable(x), group=self.group)
        return paddle.concat(pieces, axis).astype(x.dtype)


def _portable(x: paddle.Tensor) -> paddle.Tensor:
    """A contiguous copy, in a type that gloo can add."""
    return x.contiguous().astype("float32") if x.dtype == paddle.bfloat16 else x.contiguous().clone()


ALONE = Ranks()


@dataclass(frozen=True)
class Mesh:
    world: Ranks = ALONE
    tp: Ranks = ALONE  # hold different heads and channels
    dp: Ranks = ALONE  # see different microbatches
    ep: Ranks = ALONE  # hold different experts
    expert_copies: Ranks = ALONE  # hold the same experts, and see different tokens
    pp: Ranks = ALONE  # hold different layers
    sequence_parallel: bool = False

    @property
    def sp(self) -> Ranks:
        """The ranks that hold different stretches of the sequence, outside attention and the MLPs."""
        return self.tp if self.sequence_parallel else ALONE

    def whole_sequence(self, x: paddle.Tensor) -> paddle.Tensor:
        """Every token, for code of which each tensor-parallel rank does a part."""
        return self.tp.share(self.sp.gather(x, axis=1))
