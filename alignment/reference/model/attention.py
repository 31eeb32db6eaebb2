"""Grouped-query attention and multi-head latent attention (MLA), the latter dense or sparse."""

from __future__ import annotations

import paddle
from paddle import nn

from alignment.errors import AlignError
from alignment.reference.model.config import Config
from alignment.reference.model.context import Context
from alignment.reference.model.functions import chosen, masked_softmax
from alignment.reference.model.indexer import Indexer
from alignment.reference.model.linear import column, replicated, row, summed_over
from alignment.reference.model.norms import RMSNorm
from alignment.reference.model.rope import Rotary, Yarn, rotate_leading


def _swap_heads(x: paddle.Tensor) -> paddle.Tensor:
    return x.transpose([0, 2, 1, 3])


def _repeat_heads(x: paddle.Tensor, times: int) -> paddle.Tensor:
    return x.unsqueeze(3).expand([-1, -1, -1, times, -1]).flatten(2, 3)


class CoreAttention(nn.Layer):
    """Causal attention over `[batch, sequence, heads, width]`, with its softmax in float32."""

    def __init__(self, softmax_scale: float) -> None:
        super().__init__()
        self.softmax_scale = softmax_scale

    def forward(
        self, query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, context: Context, *_: paddle.Tensor
    ) -> paddle.Tensor:
        return self.attend(self.logits(query, key), value, context.causal)

    def logits(self, query: paddle.Tensor, key: paddle.Tensor) -> paddle.Tensor:
        query, key = _swap_heads(query.astype("float32")), _swap_heads(key.astype("float32"))
        return paddle.matmul(query, key, transpose_y=True) * self.softmax_scale

    def attend(self, logits: paddle.Tensor, value: paddle.Tensor, allowed: paddle.Tensor) -> paddle.Tensor:
        weights = masked_softmax(logits, allowed.unsqueeze(1)).astype(value.dtype)
        return _swap_heads(paddle.matmul(weights, _swap_heads(value))).flatten(2)


class SparseMask(nn.Layer):
    def forward(self, choice: paddle.Tensor, causal: paddle.Tensor) -> paddle.Tensor:
        return chosen(choice, causal.shape[-1]).logical_and(causal)


class SparseAttention(CoreAttention):
    """Attention over the keys that the indexer of `source_layer` chose: this layer's own, or an earlier one's."""

    def __init__(self, softmax_scale: float, config: Config, layer: int) -> None:
        super().__init__(softmax_scale)
        owners = [number for number in range(layer + 1) if config.architecture.owns_indexer(number)]
        if not owners:
            raise AlignError(f"config.json: layer {layer} shares an indexer, but no earlier layer has one")
        self.layer, self.source_layer = layer, owners[-1]
        self.indexer = Indexer(config) if self.source_layer == layer else None
        self.mask = SparseMask()

    def forward(
        self, query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, context: Context, *sources: paddle.Tensor
    ) -> paddle.Tensor:
        """`sources` are the indexer's inputs. They are detached: only its own loss trains it, and nothing else."""
        logits = self.logits(query, key)
        if self.indexer is not None:
            scores, context.choices[self.layer] = self.indexer(*(each.detach() for each in sources), context)
            if self.indexer.loss is not None:
                dense = masked_softmax(logits.detach(), context.causal.unsqueeze(1))
                context.further_losses.append(self.indexer.loss(scores, dense, context.causal))
        return self.attend(logits, value, self.mask(context.choices[self.source_layer], context.causal))


class LatentAttention(nn.Layer):
    """Queries, keys and values come from low-rank latents; all heads share one RoPE key."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.mesh = mesh = config.mesh
        heads, eps = config.architecture.heads, config["rms_norm_eps"]
        q_rank, self.kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
        self.nope, self.rope, value = (config[f"{name}_head_dim"] for name in ("qk_nope", "qk_rope", "v"))
        self.heads = heads // mesh.tp.size
        self.q_a_proj = replicated(mesh, config.hidden, q_rank)
        self.q_a_layernorm = summed_over(mesh.sp, RMSNorm(q_rank, eps))
        self.q_b_proj = column(mesh, q_rank, heads * (self.nope + self.rope))
        self.kv_a_proj_with_mqa = replicated(mesh, config.hidden, self.kv_rank + self.rope)
        self.kv_a_layernorm = summed_over(mesh.sp, RMSNorm(self.kv_rank, eps))
        self.kv_b_proj = column(mesh, self.kv_rank, heads * (self.nope + value))
        self.q_rope, self.k_rope = (Rotary(config, self.rope, interleaved=config["rope_interleave"]) for _ in "qk")
        yarn = Yarn.of(config)
        scale = (self.nope + self.rope) ** -0.5 * (yarn.gain(yarn.mscale_all_dim) ** 2 if yarn else 1)
        sparse = config.architecture.family.indexer
        self.core_attention = SparseAttention(scale, config, layer) if sparse else CoreAttention(scale)
        self.o_proj = row(mesh, heads * value, config.hidden)

    def forward(self, x: paddle.Tensor, context: Context) -> paddle.Tensor:
        by_head = [0, 0, self.heads, -1]
        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        q_nope, q_rope = self.q_b_proj(q_latent).reshape(by_head).split([self.nope, self.rope], -1)
        kv_latent, k_rope = self.kv_a_proj_with_mqa(x).split([self.kv_rank, self.rope], -1)
        k_nope, value = self.kv_b_proj(self.kv_a_layernorm(kv_latent)).reshape(by_head).split([self.nope, -1], -1)

        query = paddle.concat([q_nope, self.q_rope(q_rope, context.positions)], -1)
        k_rope = self.k_rope(k_rope.unsqueeze(2), self.mesh.sp.piece(context.positions, axis=1))
        key = paddle.concat([k_nope, _repeat_heads(self.mesh.whole_sequence(k_rope), self.heads)], -1)
        return self.o_proj(self.core_attention(query, key, value, context, x, q_latent))


class GroupedAttention(nn.Layer):
    """`qkv_proj` is laid out by key-value head: that head's queries, then its key, then its value."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.mesh = mesh = config.mesh
        model, eps = config.architecture, config["rms_norm_eps"]
        self.width, self.qk_norm = model.head_dim, model.qk_norm
        self.group = model.heads // model.kv_heads
        channels = (model.heads + 2 * model.kv_heads) * self.width
        self.qkv_proj = column(mesh, config.hidden, channels, bias=bool(config.settings.get("attention_bias")))
        if self.qk_norm == "head":
            self.q_norm, self.k_norm = (summed_over(mesh.tp, RMSNorm(self.width, eps)) for _ in "qk")
        elif self.qk_norm == "projection":
            self.q_norm, self.k_norm = (RMSNorm(heads * self.width, eps) for heads in (model.heads, model.kv_heads))
        rotated = int(self.width * config["partial_rotary_factor"])
        self.q_rope, self.k_rope = (Rotary(config, rotated, interleaved=False) for _ in "qk")
        self.core_attention = CoreAttention(self.width**-0.5)
        self.o_proj = row(mesh, model.heads * self.width, config.hidden)

    def forward(self, x: paddle.Tensor, context: Context) -> paddle.Tensor:
        fused = self.qkv_proj(x).reshape([0, 0, -1, self.group + 2, self.width])
        query, key, value = (part.flatten(2, 3) for part in fused.split([self.group, 1, 1], 3))
        if self.qk_norm:
            query, key = self.normalize(self.q_norm, query), self.normalize(self.k_norm, key)
        query = rotate_leading(query, self.q_rope, context.positions)
        key = rotate_leading(key, self.k_rope, context.positions)
        key, value = _repeat_heads(key, self.group), _repeat_heads(value, self.group)
        return self.o_proj(self.core_attention(query, key, value, context))

    def normalize(self, norm: RMSNorm, x: paddle.Tensor) -> paddle.Tensor:
        if self.qk_norm == "head":
            return norm(x)
        tp = self.mesh.tp
        return tp.scatter(norm(tp.gather(x.flatten(2), axis=2)), axis=2).reshape(x.shape)
