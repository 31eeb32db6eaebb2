"""A script for the Torch environment: it reads a question as JSON, and prints what transformers answers.

    miniature TYPE OVERRIDES   a shrunken config, and the tensors of its checkpoint
    describe CONFIG            the config with the defaults filled in, and the tensors of its checkpoint
    keys TYPE                  the keys that the type's config takes

It imports nothing of the harness. The rules know config keys, and no family.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

ANSWER = "align-answer: "
Config = dict[str, Any]

VOCABULARY, LAYERS, POSITIONS = 288, 4, 1024
MAX_PARAMETERS = 500_000_000
# The first pattern that matches a whole key gives its value, if its default is a number above 0.
_SIZES = {
    r".*(?<!type_)vocab(_size.*)?": VOCABULARY,
    r"(num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(decoder|encoder)_layers|num_layers_per_stack": LAYERS,
    r"hidden_size|n_embd|d_model|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width": 64,
    r".*(key_value|kv|kv_n)_heads|num_query_groups|linear_num_key_heads": 2,
    r"index_n_heads": 32,  # with few heads ReLU leaves many scores at exactly zero, and ties decide
    r"mamba_(n|num)_heads": 8,
    r".*heads|n_head": 4,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"qk_nope_head_dim|query_pre_attn_scalar": 24,
    r"v_head_dim|q_lora_rank|o_lora_rank|.*(router_hidden|latent)_size": 32,
    r".*head_?dim|d_head|dim_head|mamba_d_head|kv_channels|attention_head_size|.*_rank|.*lowrank": 16,
    r".*state_size|mamba_d_state|.*chunk_size|index_topk|hidden_size_per_layer_input": 16,
    r".*shared.*intermediate_size": 48,
    r"moe_intermediate_size|expert_ffn_hidden_size": 32,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|[nd]_inner|dff|dim_ff|feed_forward_size": 96,
    r"mamba_d_ssm": 128,
    r".*shared_experts": 1,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|zero_expert_num": 2,
    r"n_routed_experts|.*num_(local_)?experts": 8,
    r"topk_group|(mamba_)?n_?groups|first_k_dense_replace|num_dense_layers|.*_layer_offset": 1,
    r"n_group|num_expert_group|o_groups|max_window_layers|num_kv_shared_layers|.*_layer_period": 2,
    r"sliding_window(_size)?|(attention_)?window_size|local_attention|keep_window_size": 8,
    r"n_positions|n_ctx|max_seq_len|max_target_positions|context_length": POSITIONS,
}
_NEVER_RAISED = re.compile(r".*(groups?|_offset|_period|_per_tok)")
_OFF = re.compile(r".*(dropout(_prob|_p)?|pdrop|layerdrop|jitter_noise|jitter_eps)")
_MTP = re.compile(r"num_nextn_predict_layers|num_mtp_layers|mtp_num_(hidden_)?layers")
_ROUTE_SCALE = re.compile(r".*route[dr]?_scal(e|ing_factor)")
# For a key that has no default, where the class computes none either.
_UNSET: Config = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "num_key_value_heads": 2}
_UNSET |= {"head_dim": 16, "indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_UNSET |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
# transformers has these built in for a router with groups and a selection bias. Other stacks must be told.
_GROUPED_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_LEGACY_ROPE = ("rope_theta", "rope_scaling", "partial_rotary_factor")


class Refused(Exception):
    pass


def _fields(kind: Any) -> Config:
    """The keys that a config class declares, with their defaults before it derives any."""
    if not dataclasses.is_dataclass(kind):
        found = inspect.signature(kind.__init__).parameters.values()
        return {each.name: each.default for each in found if each.default is not each.empty}
    return {
        each.name: None if each.default is dataclasses.MISSING else each.default for each in dataclasses.fields(kind)
    }


def _keys(kind: Any) -> set[str]:
    """Older spellings too, which a class takes from its further arguments."""
    older = re.findall(r'kwargs\.(?:pop|get|setdefault)\(\s*"(\w+)"', inspect.getsource(kind))
    keys = {*_fields(kind), *older, *kind.attribute_map, *kind.attribute_map.values()}
    if "rope_parameters" in keys:
        keys.update(_LEGACY_ROPE)
    if "n_group" in keys:
        keys.update(_GROUPED_ROUTER)
    with contextlib.suppress(Exception):
        keys.update(kind().to_dict())
    return keys


def _decoder_class(model_type: str) -> Any:
    """For a model of text and images, the class of its text model's config."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as DECODERS

    if model_type not in DECODERS:
        raise Refused({"types": sorted(DECODERS)})
    kind = CONFIG_MAPPING[model_type]
    if "text_config" in kind.sub_configs and (inner := kind().text_config) and inner.model_type in DECODERS:
        return type(inner)
    return kind


def _small_value(key: str, value: Any) -> Any:
    if re.fullmatch(r".*_token_(id|index)", key) and value is not None:
        return 256
    if key in ("is_decoder", "use_cache"):
        return key == "is_decoder"
    if type(value) not in (int, float):
        return value
    if _OFF.fullmatch(key) or _MTP.fullmatch(key):
        return type(value)(0)
    if _ROUTE_SCALE.fullmatch(key):
        return 2.5
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
    if size is None or value <= 0:
        return value
    return type(value)(min(size, value) if _NEVER_RAISED.fullmatch(key) else size)


def _shrink(full: Any, padding: int | None) -> Config:
    """Arguments for a small config of the class of `full`. What the class derives is left to it."""
    declared, resolved = _fields(type(full)), full.to_dict()
    small = {key: new for key, value in declared.items() if (new := _small_value(key, value)) != value}
    small |= {key: size for key, size in _UNSET.items() if key in declared and resolved.get(key, 0) is None}
    small |= {key: _shrink(inner, padding) for key in full.sub_configs if (inner := getattr(full, key, None))}
    small |= {"pad_token_id": padding} if "pad_token_id" in declared else {}
    rope = resolved.get("rope_parameters") or {}
    if "max_position_embeddings" in declared and "factor" not in json.dumps(rope).replace("partial_rotary_factor", ""):
        small |= {key: POSITIONS for key in declared if key.endswith("max_position_embeddings")}
    if "kv_lora_rank" in declared:  # latent attention has a key for each head, and `head_dim` is its RoPE part
        small |= {key: size for key, size in (("num_key_value_heads", 4), ("head_dim", 8)) if key in small}
        small |= {"qk_head_dim": 32} if "qk_head_dim" in small else {}
    if "attention_types" in declared:  # kinds of layer, and how often they repeat
        small["attention_types"] = [[kinds, LAYERS // len(kinds)] for kinds, _ in resolved["attention_types"]]
    if "axial_pos_embds_dim" in declared:
        small |= {"axial_pos_embds_dim": [32, 32], "axial_pos_embds": False}
    if "expand" in declared and "num_heads" in small:  # a state-space model's heads share its expanded width
        small["num_heads"] *= declared["expand"]
    return small


def _layer_lists(full: Any, count: int) -> Config:
    """Each list by layer, for `count` of the full model's layers among which every kind occurs."""
    layers, declared = getattr(full, "num_hidden_layers", None), _fields(type(full))
    lists = {
        key: list(value)
        for key, value in full.to_dict().items()
        if isinstance(value, list | tuple) and len(value) == layers and re.search("layer|types$|pattern$", key)
        if key in declared and list(value) != list(range(len(value)))
    }
    kinds = list(zip(*lists.values(), strict=True))
    firsts = [layer for layer, kind in enumerate(kinds) if kinds.index(kind) == layer]
    chosen = sorted([*firsts, *(layer for layer in range(len(kinds)) if layer not in firsts)][:count])
    return {key: [value[chosen[layer % len(chosen)]] for layer in range(count)] for key, value in lists.items()}


def _configure(kind: Any, arguments: Config, overrides: Config) -> Any:
    """Use the class's own rule for its layers, unless at this size it fails or leaves out a kind of layer."""
    count_key = kind.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    count = {key: value for key, value in (arguments | overrides).items() if key == count_key}
    lists = _layer_lists(kind(), count.get(count_key, LAYERS))
    with contextlib.suppress(Exception):
        plain, asked = (kind(**copy.deepcopy(arguments | more)).to_dict() for more in (count, overrides))
        lists = {
            key: value
            for key, value in lists.items()
            if len(asked[key]) != len(value) or (asked[key] == plain[key] and any(x not in asked[key] for x in value))
        }
    config = kind(**copy.deepcopy(arguments | lists | overrides))
    if "layer_types" in _fields(kind) and "conv_bias" in _fields(kind) and config.layer_types is None:
        config.layer_types = [("conv", "full_attention")[layer % 2] for layer in range(config.num_hidden_layers)]
    return config


def _model(config: Any, device: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device(device):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)


def _saved(model: Any) -> dict[str, Any]:
    """The tensors that `save_pretrained` writes: under the hub's names, and a tied weight once."""
    tied = getattr(model, "all_tied_weights_keys", None)
    if tied is None:
        tied = model._tied_weights_keys or () if model.config.tie_word_embeddings else ()
    ignored = {*tied, *(model._keys_to_ignore_on_save or ())}
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in ignored}
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # before version 5 a model has the hub's names itself
        return state
    return revert_weight_conversion(model, state)


def _as_json(config: Any) -> Config:
    return json.loads(config.to_json_string(use_diff=False))


def _from_json(kind: Any, written: Config) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(written))
        return kind.from_pretrained(folder)


def _as_on_the_hub(config: Any, tensors: dict[str, Any]) -> Config:
    """Every key spelt out, because stacks default them differently, and under the names that all stacks read."""
    from transformers import PretrainedConfig

    kind = type(config)
    declared, general = _fields(kind), _as_json(PretrainedConfig())
    whole = _as_json(config)
    written = {key: value for key, value in whole.items() if key not in general or value != general[key]}
    written |= {key: whole[key] for key in ("tie_word_embeddings", "pad_token_id") if key in whole}
    for key, stored in kind.attribute_map.items():
        if key in declared and stored not in declared and stored in written and not _MTP.fullmatch(key):
            written[key] = written.pop(stored)
    if "n_group" in written and any(name.endswith("e_score_correction_bias") for name in tensors):
        written = _GROUPED_ROUTER | written
    kinds = written.get("mlp_layer_types") or []
    if (dense := kinds.count("dense")) and kinds == ["dense"] * dense + ["sparse"] * (len(kinds) - dense):
        written.setdefault("first_k_dense_replace", dense)
    rope = dict(written.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return written
    legacy = {key: value for key, value in written.items() if key != "rope_parameters"}
    legacy |= {key: rope.pop(key) for key in _LEGACY_ROPE if key in rope}
    if rope != {"rope_type": "default"}:
        legacy["rope_scaling"] = rope
    same = _from_json(kind, legacy).rope_parameters == config.rope_parameters
    return legacy if same else written


def miniature(model_type: str, overrides: Config) -> Config:
    import torch

    kind = _decoder_class(model_type)
    keys, declared = _keys(kind), _fields(kind)
    spelling = {stored: key for key, stored in kind.attribute_map.items() if key in declared and stored not in declared}
    spelling |= {key: stored for key, stored in kind.attribute_map.items() if key not in declared}
    overrides = {spelling.get(key, key): value for key, value in overrides.items()}

    def build(padding: int | None) -> Any:
        config = _configure(kind, _shrink(kind(), padding), overrides)
        if (count := _model(config, "meta").num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{count:,} parameters is above the limit of {MAX_PARAMETERS:,}; use model.path")
        model = _model(config, "cpu").train()
        model(input_ids=torch.arange(3, 27)[None], use_cache=False)
        config.architectures = [type(model).__name__]
        return config, _saved(model)

    spare_ids = 0
    try:
        config, tensors = build(None)
    except Exception as error:
        try:  # some models need a padding id. It is the last, which no batch then uses
            (config, tensors), spare_ids = build(overrides.get("vocab_size", VOCABULARY) - 1), 1
        except Exception:
            raise error from None
    return {
        "config": _as_on_the_hub(config, tensors),
        "keys": sorted(keys),
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        "tables": {name: tensor.tolist() for name, tensor in tensors.items() if not tensor.is_floating_point()},
        "spare_ids": spare_ids,
    }


def describe(config: Config) -> Config:
    from transformers import CONFIG_MAPPING

    _decoder_class(config["model_type"])
    whole = _from_json(CONFIG_MAPPING[config["model_type"]], config)
    shapes = {name: list(tensor.shape) for name, tensor in _saved(_model(whole, "meta")).items()}
    return {"config": _as_json(whole), "shapes": shapes}


def keys(model_type: str) -> Config:
    return {"keys": sorted(_keys(_decoder_class(model_type)))}


def answer(question: str, *arguments: Any) -> Config:
    """With `types` for a type that is not among them, or with `problem`."""
    questions: dict[str, Any] = {"miniature": miniature, "describe": describe, "keys": keys}
    try:
        return questions[question](*arguments)
    except Refused as refusal:
        return refusal.args[0]
    except Exception as error:  # a model's code may raise anything
        return {"problem": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}


if __name__ == "__main__":
    print(f"\n{ANSWER}{json.dumps(answer(*json.load(sys.stdin)))}")
