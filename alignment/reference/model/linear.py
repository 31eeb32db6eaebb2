"""Projections: whole in one process, and Fleet's own layers under tensor parallel. Weights are `[in, out]`."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils

from alignment.reference.mesh import Mesh, Ranks
from alignment.reference.model.config import Config


def blank() -> paddle.ParamAttr:
    """Every weight comes from the checkpoint, so drawing random ones would only cost time."""
    return paddle.ParamAttr(initializer=nn.initializer.Constant(0.0))


def summed_over(ranks: Ranks, layer: nn.Layer) -> nn.Layer:
    """Give Fleet's tag to a layer that each rank applies to its own part of the input: its gradients must be summed."""
    for parameter in layer.parameters():
        parameter.sequence_parallel = ranks.size > 1
    return layer


class _Swap(paddle.autograd.PyLayer):
    """Swaps the first two axes. Fleet hands the result and its gradient to collectives, which refuse a view."""

    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor) -> paddle.Tensor:
        return x.transpose([1, 0, 2]).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: paddle.Tensor) -> paddle.Tensor:
        return grad.transpose([1, 0, 2]).contiguous()


class _BatchFirst(nn.Layer):
    """Fleet's sequence-parallel layers expect `[sequence, batch, channels]`."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return _Swap.apply(super().forward(_Swap.apply(x)))


class ColumnSequenceParallelLinear(_BatchFirst, sequence_parallel_utils.ColumnSequenceParallelLinear):
    pass


class RowSequenceParallelLinear(_BatchFirst, sequence_parallel_utils.RowSequenceParallelLinear):
    pass


def replicated(mesh: Mesh, inputs: int, outputs: int) -> nn.Layer:
    """Whole on every rank."""
    return summed_over(mesh.sp, nn.Linear(inputs, outputs, blank(), bias_attr=False))


def column(mesh: Mesh, inputs: int, outputs: int, *, bias: bool = False) -> nn.Layer:
    """Gives this rank's output channels for the whole sequence."""
    if mesh.tp.size == 1:
        return nn.Linear(inputs, outputs, blank(), bias_attr=bias)
    layer = ColumnSequenceParallelLinear if mesh.sequence_parallel else meta_parallel.ColumnParallelLinear
    return layer(inputs, outputs, blank(), has_bias=bias, gather_output=False)


def row(mesh: Mesh, inputs: int, outputs: int) -> nn.Layer:
    """Takes what a `column` gave, and sums over the ranks."""
    if mesh.tp.size == 1:
        return nn.Linear(inputs, outputs, blank(), bias_attr=False)
    layer = RowSequenceParallelLinear if mesh.sequence_parallel else meta_parallel.RowParallelLinear
    return layer(inputs, outputs, blank(), has_bias=False, input_is_parallel=True)


class Embedding(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.mesh = config.mesh
        layer = nn.Embedding if self.mesh.tp.size == 1 else meta_parallel.VocabParallelEmbedding
        self.embed_tokens = layer(config["vocab_size"], config.hidden, weight_attr=blank())

    def forward(self, input_ids: paddle.Tensor) -> paddle.Tensor:
        return self.mesh.sp.scatter(self.embed_tokens(input_ids), axis=1)


class LMHead(nn.Layer):
    """Gives the logits of this rank's part of the vocabulary. Its weight is `[vocabulary, hidden]`."""

    def __init__(self, config: Config, embedding: Embedding) -> None:
        super().__init__(dtype=paddle.get_default_dtype())
        self.mesh = config.mesh
        table = embedding.embed_tokens.weight
        self.weight = table if config.architecture.tied else self.create_parameter(table.shape, blank())
        if self.mesh.tp.size > 1:
            self.weight.is_distributed, self.weight.split_axis = True, 0

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(self.mesh.whole_sequence(x), self.weight, transpose_y=True)
