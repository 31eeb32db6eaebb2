"""What the project's reference model builds from a config.json. Absent keys take Hugging Face's defaults."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from alignment.dump.model import Shape
from alignment.errors import AlignError
from alignment.spec.model import ModelConfig


@dataclass(frozen=True)
class Family:
    latent_attention: bool = False
    indexer: bool = False
    moe: str | None = None  # the name of a layer's MoE block
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router_bias: str = "gate.e_score_correction_bias"
    qk_norm: str | None = None  # what `use_qk_norm` normalises: each "head", or the whole "projection"
    balances_rows: bool = False  # whether the auxiliary loss is of each row, and not of the whole microbatch


FAMILIES = {
    "glm_moe_dsa": Family(latent_attention=True, indexer=True, moe="mlp"),
    "deepseek_v3": Family(latent_attention=True, moe="mlp", balances_rows=True),
    "glm4_moe": Family(moe="mlp", qk_norm="head"),
    "minimax_m2": Family(
        moe="block_sparse_moe",
        expert_projections=("w1", "w3", "w2"),
        router_bias="e_score_correction_bias",
        qk_norm="projection",
    ),
    "llama": Family(),
}


class Architecture(ModelConfig):
    """A config of one of `FAMILIES`, of which every fact is known."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int
    expert_size: int

    def __init__(self, config: dict[str, Any], where: object = "config.json") -> None:
        super().__init__(config, where)
        if self.model_type not in FAMILIES:
            raise AlignError(f"{where}: the reference model builds {', '.join(FAMILIES)}, not {self.model_type!r}")
        self.family = FAMILIES[self.model_type]
        for needed in ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"):
            self.size(needed)
        self.experts = self.size("n_routed_experts", self.experts or None) if self.family.moe else 0
        self.has_indexer = self.family.indexer
        self.qk_norm = self.family.qk_norm if config.get("use_qk_norm", self.family.qk_norm == "projection") else None

    def is_moe(self, layer: int) -> bool:
        dense = self.size("first_k_dense_replace", 0)
        return bool(self.family.moe) and min(layer, self.layers - 1) >= dense

    def tensors(self) -> dict[str, Shape]:
        """Every parameter and buffer that training reads, under its checkpoint name."""
        vocab = self.size("vocab_size")
        shapes: dict[str, Shape] = {"model.embed_tokens.weight": (vocab, self.hidden)}
        for layer in range(self.layers + self.mtp_layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in self._layer(layer)}
        shapes["model.norm.weight"] = (self.hidden,)
        if not self.tied:
            shapes["lm_head.weight"] = (vocab, self.hidden)
        return shapes

    def _layer(self, layer: int) -> Iterator[tuple[str, Shape]]:
        hidden = self.hidden
        if layer >= self.layers:
            yield from ((f"{norm}.weight", (hidden,)) for norm in ("enorm", "hnorm", "shared_head.norm"))
            yield "eh_proj.weight", (hidden, 2 * hidden)
        yield "input_layernorm.weight", (hidden,)
        attention = self._latent_attention(layer) if self.family.latent_attention else self._grouped_attention()
        yield from ((f"self_attn.{name}", shape) for name, shape in attention)
        yield "post_attention_layernorm.weight", (hidden,)
        if not self.is_moe(layer):
            yield from self._mlp("mlp", self.size("intermediate_size"))
            return
        block = self.family.moe
        yield f"{block}.gate.weight", (self.experts, hidden)
        yield f"{block}.{self.family.router_bias}", (self.experts,)
        for expert in range(self.experts):
            yield from self._mlp(f"{block}.experts.{expert}", self.expert_size)
        if self.shared_experts:
            yield from self._mlp(f"{block}.shared_experts", self.expert_size * self.shared_experts)

    def _mlp(self, prefix: str, width: int) -> Iterator[tuple[str, Shape]]:
        gate, up, down = self.family.expert_projections
        yield f"{prefix}.{gate}.weight", (width, self.hidden)
        yield f"{prefix}.{up}.weight", (width, self.hidden)
        yield f"{prefix}.{down}.weight", (self.hidden, width)

    def _grouped_attention(self) -> Iterator[tuple[str, Shape]]:
        for name, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            width = heads * self.head_dim
            yield f"{name}_proj.weight", (width, self.hidden)
            if self.config.get("attention_bias"):
                yield f"{name}_proj.bias", (width,)
            if self.qk_norm and name != "v":
                yield f"{name}_norm.weight", (self.head_dim if self.qk_norm == "head" else width,)
        yield "o_proj.weight", (self.hidden, self.heads * self.head_dim)

    def _latent_attention(self, layer: int) -> Iterator[tuple[str, Shape]]:
        q_rank, kv_rank = self.size("q_lora_rank"), self.size("kv_lora_rank")
        nope, rope, value = (self.size(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
        yield "q_a_proj.weight", (q_rank, self.hidden)
        yield "q_a_layernorm.weight", (q_rank,)
        yield "q_b_proj.weight", (self.heads * (nope + rope), q_rank)
        yield "kv_a_proj_with_mqa.weight", (kv_rank + rope, self.hidden)
        yield "kv_a_layernorm.weight", (kv_rank,)
        yield "kv_b_proj.weight", (self.heads * (nope + value), kv_rank)
        yield "o_proj.weight", (self.hidden, self.heads * value)
        if self.owns_indexer(layer):
            heads, width = self.size("index_n_heads"), self.size("index_head_dim")
            yield "indexer.wq_b.weight", (heads * width, q_rank)
            yield "indexer.wk.weight", (width, self.hidden)
            yield "indexer.k_norm.weight", (width,)
            yield "indexer.k_norm.bias", (width,)
            yield "indexer.weights_proj.weight", (heads, self.hidden)
