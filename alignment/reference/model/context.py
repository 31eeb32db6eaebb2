"""What the layers of one forward pass share."""

from __future__ import annotations

from dataclasses import dataclass, field

import paddle


@dataclass
class Context:
    positions: paddle.Tensor  # [batch, sequence]
    causal: paddle.Tensor  # [1, query, key]: True where the query may see the key
    real: paddle.Tensor | None = None  # [batch, sequence]: 0 on padding. Given only where routers count their tokens
    choices: dict[int, paddle.Tensor] = field(default_factory=dict)  # layer -> the top-k of its indexer
    further_losses: list[paddle.Tensor] = field(default_factory=list)  # of indexers and routers, with their weights
    received: paddle.Tensor | None = None  # the hidden states that an earlier pipeline stage has sent

    @classmethod
    def of(cls, positions: paddle.Tensor, real: paddle.Tensor | None = None, *, packed: bool = False) -> Context:
        """In a `packed` row, each document's positions start from 0."""
        order = paddle.arange(positions.shape[1]).unsqueeze(0)
        causal = order.unsqueeze(2) >= order.unsqueeze(1)
        if packed:
            causal = causal & ((order - positions).unsqueeze(2) <= order.unsqueeze(1))
        return cls(positions, causal, real)

    def trained_losses(self) -> list[paddle.Tensor]:
        """A loss that reaches only frozen parameters is no part of what is backpropagated."""
        return [each for each in self.further_losses if not each.stop_gradient]
