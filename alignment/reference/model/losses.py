"""The language-model loss. A microbatch backpropagates sums; the loop divides by the step's label count."""

from __future__ import annotations

from typing import NamedTuple

import paddle
from paddle import nn

from alignment.reference.mesh import Ranks
from alignment.reference.model.functions import log_softmax
from alignment.spec.job import IGNORED_LABEL


class TokenLoss(NamedTuple):
    total: paddle.Tensor  # summed over the labels that count
    labels: int  # how many count
    per_token: paddle.Tensor


class Losses(NamedTuple):
    objective: paddle.Tensor  # what is backpropagated: the main total, and the scaled MTP and indexer terms
    main: TokenLoss  # what is reported


class Unfinished(NamedTuple):
    """What a pipeline stage before the last makes of a microbatch."""

    objective: paddle.Tensor | int  # its own layers' further losses; 0 if they have none
    hidden: paddle.Tensor


class CrossEntropy(nn.Layer):
    """`[batch, sequence]` in float32, zero where the label is ignored."""

    def __init__(self, vocabulary: Ranks) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        log_probabilities = log_softmax(self.vocabulary.gather(logits, axis=2).astype("float32"))
        loss = -log_probabilities.take_along_axis(labels.clip(min=0).unsqueeze(-1), -1, broadcast=False).squeeze(-1)
        return paddle.where(labels == IGNORED_LABEL, paddle.zeros_like(loss), loss)


class LanguageLoss(nn.Layer):
    def __init__(self, per_token: nn.Layer) -> None:
        super().__init__()
        self.per_token = per_token

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor, mask: paddle.Tensor) -> TokenLoss:
        per_token = self.per_token(logits, labels)
        return TokenLoss(*self.reduce(per_token, mask), per_token.detach())

    def reduce(self, per_token: paddle.Tensor, mask: paddle.Tensor) -> tuple[paddle.Tensor, int]:
        return (per_token * mask.astype(per_token.dtype)).sum(), int(mask.sum())
