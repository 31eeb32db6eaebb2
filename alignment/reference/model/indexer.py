"""The indexer of DeepSeek sparse attention (DSA): it chooses the keys that each query attends to."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F
from paddle import nn

from alignment.reference.model.config import Config
from alignment.reference.model.context import Context
from alignment.reference.model.functions import hide, log_softmax, top_k
from alignment.reference.model.linear import replicated, summed_over
from alignment.reference.model.norms import LayerNorm
from alignment.reference.model.rope import Rotary, rotate_leading


class KeyChoice(nn.Layer):
    """The best earlier keys of each query, with -1 in the slots that an early query cannot fill."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def forward(self, scores: paddle.Tensor, causal: paddle.Tensor) -> paddle.Tensor:
        best = top_k(hide(scores.detach(), causal), self.k)
        filled = paddle.arange(best.shape[-1]) < causal.sum(-1, keepdim=True)
        return paddle.where(filled, best, paddle.full_like(best, -1))


class IndexerLoss(nn.Layer):
    """KL divergence from dense attention, averaged over its heads. It is summed over all queries, padding too."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.mesh, self.weight = config.mesh, config.indexer_loss_weight

    def forward(self, scores: paddle.Tensor, attention: paddle.Tensor, causal: paddle.Tensor) -> paddle.Tensor:
        """`attention` is `[batch, heads, query, key]`, with this rank's heads; `scores` has this rank's queries."""
        tp, sp = self.mesh.tp, self.mesh.sp
        target, causal = sp.piece(tp.sum(attention.sum(1)), axis=1), sp.piece(causal, axis=1)
        target = target / target.sum(-1, keepdim=True)
        predicted = paddle.where(causal, log_softmax(hide(scores, causal)), paddle.zeros_like(scores))
        return sp.sum((target * (target.clip(min=1e-10).log() - predicted)).sum()) * self.weight


class Indexer(nn.Layer):
    """Under sequence parallel each rank scores its own queries against all keys.

    Megatron multiplies queries and keys by a Hadamard matrix. That changes no score, so it is left out.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.mesh = mesh = config.mesh
        self.heads, self.width = config["index_n_heads"], config["index_head_dim"]
        self.wq_b = replicated(mesh, config["q_lora_rank"], self.heads * self.width)
        self.wk = replicated(mesh, config.hidden, self.width)
        self.k_norm = summed_over(mesh.sp, LayerNorm(self.width, config["rms_norm_eps"]))
        self.weights_proj = replicated(mesh, config.hidden, self.heads)
        self.q_rope, self.k_rope = (
            Rotary(config, config["qk_rope_head_dim"], interleaved=config["indexer_rope_interleave"]) for _ in "qk"
        )
        self.activation = F.relu
        self.topk = KeyChoice(config["index_topk"])
        self.loss = IndexerLoss(config) if config.indexer_loss_weight else None

    def forward(
        self, x: paddle.Tensor, q_latent: paddle.Tensor, context: Context
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Scores `[batch, query, key]` of this rank's queries, and the choice `[batch, query, k]` of all."""
        sp = self.mesh.sp
        positions = sp.piece(context.positions, axis=1)
        query = rotate_leading(self.wq_b(q_latent).reshape([0, 0, self.heads, self.width]), self.q_rope, positions)
        key = rotate_leading(self.k_norm(self.wk(x)).unsqueeze(2), self.k_rope, positions)
        scores = self.score(query, self.mesh.whole_sequence(key.squeeze(2)), self.scale(self.weights_proj(x)))
        return scores, sp.gather(self.topk(scores, sp.piece(context.causal, axis=1)), axis=1)

    def scale(self, head_weights: paddle.Tensor) -> paddle.Tensor:
        return head_weights * self.heads**-0.5 * self.width**-0.5

    def score(self, query: paddle.Tensor, key: paddle.Tensor, head_weights: paddle.Tensor) -> paddle.Tensor:
        query, key, head_weights = (each.astype("float32") for each in (query, key, head_weights))
        per_head = self.activation(paddle.matmul(query.flatten(1, 2), key, transpose_y=True))
        return paddle.matmul(head_weights.unsqueeze(2), per_head.reshape([*query.shape[:3], -1])).squeeze(2)
