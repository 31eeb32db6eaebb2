"""Rotary position embeddings."""

from __future__ import annotations

import math
from dataclasses import dataclass

import paddle
from paddle import nn

from alignment.reference.model.config import Config


@dataclass
class Yarn:
    """Slow frequencies are divided by `factor`, fast ones are kept, and a ramp joins the two."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    attention_factor: float | None = None
    truncate: bool = True

    @classmethod
    def of(cls, config: Config) -> Yarn | None:
        if config.settings.get("rope_type") != "yarn":
            return None
        factor, length, *optional = cls.__dataclass_fields__
        return cls(config[factor], config[length], **{key: config[key] for key in optional if key in config.settings})

    def stretch(self, frequencies: paddle.Tensor, theta: float) -> paddle.Tensor:
        pairs = frequencies.shape[0]
        low, high = (
            pairs * math.log(self.original_max_position_embeddings / (turns * 2 * math.pi)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = ((paddle.arange(pairs, dtype="float32") - low) / (high - low or 0.001)).clip(0, 1)
        return frequencies * (ramp / self.factor + 1 - ramp)

    def gain(self, mscale: float) -> float:
        return 0.1 * mscale * math.log(max(self.factor, 1)) + 1

    @property
    def amplitude(self) -> float:
        """The factor on the cosines and sines."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1)


class Rotary(nn.Layer):
    """Rotates all channels of `[batch, sequence, heads, width]`. The result is always in half-split order."""

    def __init__(self, config: Config, width: int, *, interleaved: bool) -> None:
        super().__init__()
        self.width, self.interleaved = width, interleaved
        self.theta: float = config["rope_theta"]
        self.yarn = Yarn.of(config)

    def frequencies(self) -> paddle.Tensor:
        plain = 1.0 / float(self.theta) ** (paddle.arange(0, self.width, 2, dtype="float32") / self.width)
        return self.yarn.stretch(plain, self.theta) if self.yarn else plain

    def forward(self, x: paddle.Tensor, positions: paddle.Tensor) -> paddle.Tensor:
        angles = positions.astype("float32").unsqueeze([2, 3]) * self.frequencies()
        amplitude = self.yarn.amplitude if self.yarn else 1.0
        cos, sin = (angles.cos() * amplitude).astype(x.dtype), (angles.sin() * amplitude).astype(x.dtype)
        first, second = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        return paddle.concat([first * cos - second * sin, second * cos + first * sin], -1)


def rotate_leading(x: paddle.Tensor, rope: Rotary, positions: paddle.Tensor) -> paddle.Tensor:
    """Partial RoPE: channels beyond the rope's width pass unchanged."""
    if rope.width == x.shape[-1]:
        return rope(x, positions)
    leading, rest = x.split([rope.width, -1], -1)
    return paddle.concat([rope(leading, positions), rest], -1)
