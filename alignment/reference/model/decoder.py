"""The blocks put together: decoder layers, multi-token prediction (MTP) and the whole model."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace

import paddle
from paddle import nn

from alignment.reference.model.attention import GroupedAttention, LatentAttention
from alignment.reference.model.config import Config
from alignment.reference.model.context import Context
from alignment.reference.model.linear import Embedding, LMHead, replicated, summed_over
from alignment.reference.model.losses import CrossEntropy, LanguageLoss, Losses, Unfinished
from alignment.reference.model.mlp import MLP, MoE
from alignment.reference.model.norms import RMSNorm
from alignment.spec.job import IGNORED_LABEL
from alignment.spec.model import mtp_loss_name


def _hidden_norm(config: Config) -> nn.Layer:
    return summed_over(config.mesh.sp, RMSNorm(config.hidden, config["rms_norm_eps"]))


def _advance(x: paddle.Tensor, packed: paddle.Tensor | None = None) -> paddle.Tensor:
    """`[batch, sequence]` one token on. Like Megatron, it puts 0 in the last slot of each document.

    `packed` has the positions of a packed row.
    """
    x = x if packed is None else x * (packed > 0).astype(x.dtype)
    return paddle.concat([x[:, 1:], paddle.zeros_like(x[:, :1])], 1)


class DecoderLayer(nn.Layer):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        model = config.architecture
        self.input_layernorm = _hidden_norm(config)
        self.self_attn = LatentAttention(config, layer) if model.family.latent_attention else GroupedAttention(config)
        self.post_attention_layernorm = _hidden_norm(config)
        self.mlp = MoE(config) if model.is_moe(layer) else MLP(config.mesh, config.hidden, config["intermediate_size"])
        self.balances = model.is_moe(layer) and self.mlp.gate.balance is not None

    def forward(self, x: paddle.Tensor, context: Context) -> paddle.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context)
        return x + self.mlp(self.post_attention_layernorm(x), *[context] * self.balances)


class MTPLayer(nn.Layer):
    """Looks one token further, from the hidden states of the depth before and the next token's embedding."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.enorm, self.hnorm = _hidden_norm(config), _hidden_norm(config)
        self.eh_proj = replicated(config.mesh, 2 * config.hidden, config.hidden)
        self.transformer_layer = DecoderLayer(config, layer)
        self.norm = _hidden_norm(config)

    def forward(self, x: paddle.Tensor, embedded: paddle.Tensor, context: Context) -> paddle.Tensor:
        x = self.eh_proj(paddle.concat([self.enorm(embedded), self.hnorm(x)], -1))
        return self.norm(self.transformer_layer(x, context))


class Decoder(nn.Layer):
    """`layers` ends with the MTP layers, as in a checkpoint. `forward` runs the others."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.depth = config.architecture.layers
        self.held = range(self.depth)  # in a pipeline, this stage's layers
        self.embedding = Embedding(config)
        self.layers = nn.LayerList(
            (DecoderLayer if layer < self.depth else MTPLayer)(config, layer)
            for layer in range(self.depth + config.architecture.mtp_layers)
        )
        self.norm = _hidden_norm(config)
        self.lm_head = LMHead(config, self.embedding)

    def forward(self, input_ids: paddle.Tensor, context: Context) -> paddle.Tensor:
        x = self.embedding(input_ids) if context.received is None else context.received
        for layer in self.held:
            x = self.layers[layer](x, context)
        return x if self.norm is None else self.norm(x)


class CausalLM(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        model = config.architecture
        self.config = SimpleNamespace(
            num_attention_heads=model.heads, num_key_value_heads=model.kv_heads, head_dim=model.head_dim
        )
        self.mtp_depth, self.mtp_loss_weight = config.architecture.mtp_layers, config.mtp_loss_weight
        self.mesh, self.model, self.packing = config.mesh, Decoder(config), config.packing
        for name in ("loss", *map(mtp_loss_name, range(self.mtp_depth))):
            self.add_sublayer(name, LanguageLoss(CrossEntropy(config.mesh.tp)))

    def forward(
        self,
        input_ids: paddle.Tensor,
        labels: paddle.Tensor,
        position_ids: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        *,
        received: paddle.Tensor | None = None,
    ) -> Losses | Unfinished:
        """Attention is causal only. The mask is for routers that count their tokens."""
        model, context = self.model, Context.of(position_ids, attention_mask, packed=self.packing)
        mask = (labels != IGNORED_LABEL).astype("int64")
        context.received = received
        x = model(input_ids, context)
        if model.lm_head is None:
            return Unfinished(sum(context.trained_losses()), x)
        main = self.loss(model.lm_head(x), labels, mask)
        objective, packed = main.total, position_ids if self.packing else None
        for depth in range(self.mtp_depth):
            input_ids, labels, mask = (_advance(each, packed) for each in (input_ids, labels, mask))
            positions = _advance(context.positions, packed) if self.packing else context.positions.roll(-1, axis=1)
            context = dataclasses.replace(context, positions=positions)
            x = model.layers[model.depth + depth](x, model.embedding(input_ids), context)
            mtp = getattr(self, mtp_loss_name(depth))(model.lm_head(x), labels, mask)
            objective = objective + mtp.total * self.mtp_scale(main.labels, mtp.labels)
        return Losses(sum(context.trained_losses(), objective), main)

    def mtp_scale(self, main_labels: int, mtp_labels: int) -> float:
        """Gradients are later divided by the main label count, and MTP may have fewer."""
        return self.mtp_loss_weight / self.mtp_depth * main_labels / max(mtp_labels, 1)
