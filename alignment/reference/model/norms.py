"""Norms over the last axis, computed in float32. Paddle's own kernels round epsilon to float32 even in float64."""

from __future__ import annotations

import paddle
from paddle import nn


class RMSNorm(nn.Layer):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(dtype=paddle.get_default_dtype())
        self.eps = eps
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.normalize(x.astype("float32")).astype(x.dtype)

    def normalize(self, x: paddle.Tensor) -> paddle.Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight.astype("float32")


class LayerNorm(RMSNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.bias = self.create_parameter([width], is_bias=True)

    def normalize(self, x: paddle.Tensor) -> paddle.Tensor:
        return super().normalize(x - x.mean(-1, keepdim=True)) + self.bias.astype("float32")
