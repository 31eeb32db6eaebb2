"""What a Hugging Face config.json says about a decoder, whatever its family."""

from __future__ import annotations

import re
from typing import Any

from alignment.errors import AlignError

# How transformers' decoders spell each fact, the most specific first.
SPELLINGS = {
    "layers": (
        "num_hidden_layers",
        "num_layers",
        "n_layer",
        "n_layers",
        "decoder_layers",
        "num_decoder_layers",
        "num_blocks",
    ),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model", "emb_dim"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim",),
    "vocab": ("vocab_size",),
    "mlp_size": ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "decoder_ffn_dim"),
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "expert_size": ("moe_intermediate_size", "expert_ffn_hidden_size"),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"),
    "groups": ("n_group", "num_expert_group"),
    "mtp_layers": ("num_nextn_predict_layers", "mtp_num_layers", "num_mtp_layers", "mtp_num_hidden_layers"),
}
_MAY_BE_ZERO = ("head_dim", "mlp_size", "experts", "expert_size", "shared_experts", "top_k", "groups", "mtp_layers")

OTHER_TOWER = re.compile(r"vision|visual|audio|image|multi_?modal")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.(\d+)\.(.*)")
MTP_MODULE = re.compile(r"(?:^|\.)mtp(?:_\w+)?\.")
AUX_LOSS = "aux_loss"  # the name of a microbatch's auxiliary loss, over all routers and without its weight


class ModelConfig:
    """A fact that the config does not give as one number is None. MTP layers are numbered after the decoder's."""

    def __init__(self, config: dict[str, Any], where: object = "config.json") -> None:
        self.config, self.where = config, where
        self.model_type = str(config.get("model_type"))
        inner = config.get("text_config")
        self.text: dict[str, Any] = inner if isinstance(inner, dict) else config  # the decoder's own keys
        self.layers, self.hidden, self.heads = self.fact("layers"), self.fact("hidden"), self.fact("heads")
        self.vocab = self.fact("vocab")
        self.kv_heads = self.fact("kv_heads") if self.key("kv_heads") else self.heads
        self.head_dim = self.fact("head_dim") or (self.hidden // self.heads if self.hidden and self.heads else None)
        self.mtp_layers = self.fact("mtp_layers") or 0
        self.experts = self.fact("experts") if re.search("expert|moe", repr(self.text)) else 0
        self.shared_experts = self.fact("shared_experts") or 0
        self.expert_size = self.fact("expert_size") or self.fact("mlp_size")
        self.has_indexer = "index_topk" in self.text or "index_n_heads" in self.text
        tied = self.text.get("tie_word_embeddings", config.get("tie_word_embeddings"))
        self.tied = None if tied is None else bool(tied)

    def key(self, fact: str) -> str | None:
        """The key under which this config gives one of `SPELLINGS`."""
        return next((key for key in SPELLINGS[fact] if self.text.get(key) is not None), None)

    def fact(self, fact: str) -> int | None:
        key = self.key(fact)
        if key is None or isinstance(self.text[key], list):
            return None
        return self.size(key, 0 if fact in _MAY_BE_ZERO else None)

    def size(self, key: str, default: int | None = None) -> int:
        """A count from the config. Only a key whose default is 0 may be 0."""
        value = self.text.get(key)
        value = default if value is None else value
        if type(value) is not int or value < (0 if default == 0 else 1):
            raise AlignError(f"{self.where}: {key} must be a positive whole number, found {value!r}")
        return value

    def with_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        """The whole config, with these keys of the decoder's replaced."""
        text = self.text | keys
        return text if self.text is self.config else self.config | {"text_config": text}

    def layer_lists(self) -> dict[str, Any]:
        """The keys that hold an item for each layer, with or without the MTP layers."""
        lengths = (self.layers, self.layers + self.mtp_layers) if self.layers else ()
        return {
            key: value
            for key, value in self.text.items()
            if isinstance(value, list | str)
            and len(value) in lengths
            and re.search("pattern$" if isinstance(value, str) else r"layer|_(types|list|pattern|ratios)$", key)
            and key not in self.layer_numbers()
            and not key.startswith("mtp_")
        }

    def layer_numbers(self) -> dict[str, list[int]]:
        """The keys that name some layers by their numbers."""
        named = r"(only|moe|attn|attention|kda)_layers$|(layer|attn)_(ids|idxs|indices)$"
        return {
            key: value
            for key, value in self.text.items()
            if re.search(named, key) and isinstance(value, list) and all(type(item) is int for item in value)
            if not key.startswith("mtp_")
        }

    def owns_indexer(self, layer: int) -> bool:
        """False for a layer that reuses the choices of the last layer that owns one."""
        if not self.has_indexer or self.layers is None or layer >= self.layers:
            return self.has_indexer
        listed = self.text.get("indexer_types") or self.text.get("index_topk_pattern") or ()
        if not isinstance(listed, list | tuple | str):
            raise AlignError(f"{self.where}: indexer_types or index_topk_pattern must list layers, found {listed!r}")
        if layer < len(listed):
            return listed[layer] in ("full", "F")
        offset = self.size("index_skip_topk_offset", 0) if "index_skip_topk_offset" in self.text else 2
        return max(layer + 1 - max(offset, 1), 0) % self.size("index_topk_freq", 1) == 0

    @staticmethod
    def is_buffer(name: str) -> bool:
        """A router's selection bias: it has no gradient, and the optimizer leaves it alone."""
        return name.endswith("e_score_correction_bias")

    def why_skipped(self, name: str) -> str | None:
        """The reason that training does not read a checkpoint's tensor; None if there is none."""
        if self.text is not self.config and OTHER_TOWER.search(name):
            return "no part of the text model"
        if MTP_MODULE.search(name):
            return None if self.mtp_layers else "MTP is off"
        layer = _LAYER.search(name)
        if layer and self.layers and int(layer[1]) >= self.layers + self.mtp_layers:
            return "a layer beyond those trained"
        if layer and layer[2] in ("embed_tokens.weight", "shared_head.head.weight"):
            return "MTP's copy of a shared weight"
        if layer and ".indexer." in name and self.has_indexer and not self.owns_indexer(int(layer[1])):
            return "the layer shares another's indexer"
        if name.rpartition("language_model.")[2] == "lm_head.weight" and self.tied:
            return "tied to the embedding"
        return "computed from the config" if name.endswith("rotary_emb.inv_freq") else None


def tokens_ahead(layers: int, mtp_layers: int) -> dict[str, int]:
    """By module. An MTP layer is given the next token, and each further one a token more."""
    depths = range(mtp_layers)
    return {name: n + 1 for n in depths for name in (f"model.layers.{layers + n}", mtp_loss_name(n))}


def mtp_loss_name(depth: int) -> str:
    """The name of the loss of MTP layer `depth`, counted from 0."""
    return "mtp_loss" if depth == 0 else f"mtp_loss_{depth + 1}"
