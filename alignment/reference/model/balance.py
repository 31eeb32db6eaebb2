"""Spreading tokens over the experts: the auxiliary loss, and the router's bias update. Neither counts padding."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import nn

from alignment.reference.model.config import Config
from alignment.reference.model.context import Context
from alignment.reference.model.functions import chosen, top_k


class AuxiliaryLoss(nn.Layer):
    """The Switch Transformer's loss, without its weight. It is 1 when the experts are used evenly.

    As in Megatron, it takes the top `k` of the normalised scores, with no bias and no groups. A family that balances
    each row by itself takes the mean over the rows, as if all had their mean length.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.sp, self.k = config.mesh.sp, config["num_experts_per_tok"]
        self.by_row = config.architecture.family.balances_rows

    def forward(self, scores: paddle.Tensor, real: paddle.Tensor) -> paddle.Tensor:
        """`scores` are `[batch, sequence, experts]`, of this rank's tokens. `real` is 0 on padding, of all tokens."""
        rows, experts = len(scores) if self.by_row else 1, scores.shape[-1]
        counts = self.sp.piece(real, axis=1).astype(scores.dtype).unsqueeze(-1)
        shares = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        picked = chosen(top_k(shares, self.k), experts).astype(scores.dtype)
        share, load = (self.sp.sum((each * counts).reshape([rows, -1, experts]).sum(1)) for each in (shares, picked))
        return (share * load).sum() * (experts * rows / (self.k * int(real.sum()) ** 2))


class Balance(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.mesh, self.loss_weight, self.rate = config.mesh, config.aux_loss_weight, config.router_bias_update_rate
        self.loss = AuxiliaryLoss(config) if self.loss_weight else None
        self.load = np.zeros(config.architecture.experts, np.int64)  # this rank's tokens in this step, by expert

    def forward(self, scores: paddle.Tensor, choice: paddle.Tensor, context: Context) -> None:
        """The loss counts once for each token. Like the others, it is later divided by the step's number of labels."""
        real = context.real
        assert real is not None
        if self.loss is not None:
            context.further_losses.append(self.loss(scores, real) * (self.loss_weight * int(real.sum())))
        routed = choice.numpy()[self.mesh.sp.piece(real, axis=1).numpy() != 0]
        self.load += np.bincount(routed.ravel(), minlength=len(self.load))

    @paddle.no_grad()
    def update(self, bias: paddle.Tensor) -> None:
        """After a step: raise the bias of each expert that got fewer tokens than the mean, and lower the others'."""
        load = self.mesh.dp.sum(self.mesh.sp.sum(paddle.to_tensor(self.load))).numpy()
        bias.add_(paddle.to_tensor(np.sign(load.mean() - load) * self.rate).astype(bias.dtype))
        self.load[:] = 0
