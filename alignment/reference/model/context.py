"""What the layers of one forward pass share."""

from __future__ import annotations

from dataclasses import dataclass, field

import paddle


@dataclass
class Context:
    positions: paddle.Tensor  # [batch, sequence]
    causal: paddle.Tensor  # [1, query, key]: True where the query may see the key
    choices: dict[int, paddle.Tensor] = field(default_factory=dict)  # layer -> the top-k of its indexer
    indexer_losses: list[paddle.Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, positions: paddle.Tensor) -> Context:
        order = paddle.arange(positions.shape[1]).unsqueeze(0)
        return cls(positions, order.unsqueeze(2) >= order.unsqueeze(1))
