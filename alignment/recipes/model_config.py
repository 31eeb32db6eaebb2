"""The model's config.json: as each side finds it, and where the stacks read the same file differently.

Each side's is looked for in its model folder, from the working directory and from the recipe's. Where these keys are
absent, transformers and Megatron build different models:

- GLM-5, `indexer_rope_interleave`: interleaved in transformers, and not in Megatron.
- GLM-5, `index_skip_topk_offset`: 2, or as `indexer_types` says, in transformers; 0 in Megatron, which ignores those.
- DeepSeek-V3, Kimi-K2 and MiniMax-M2, `scoring_func`: sigmoid in transformers, and softmax in Megatron.
- MiniMax-M2, `use_qk_norm`: on in transformers, and off in Megatron.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignment.files import read_json_object
from alignment.recipes.recipe import Recipe, Value, defaults
from alignment.recipes.report import Difference
from alignment.spec.indexers import FREQUENCY, OFFSET, listed_owners, megatron_owners, spell
from alignment.spec.model import ModelConfig

Config = dict[str, Any]

# Keys by which a Paddle recipe overrides the config.
_OVERRIDES = (
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok", "hidden_size"),
    *("intermediate_size", "n_routed_experts", "use_qk_norm", "tie_word_embeddings"),
)
_BOOKKEEPING = {"_name_or_path", "architectures", "auto_map", "use_cache", "dtype", "torch_dtype"}
_SIGMOID_ROUTERS = ("deepseek_v3", "kimi_k2", "minimax_m2")
# Model types; the key; what the architecture is without it; Megatron's name for it; what Megatron then does.
_ABSENT_KEYS = (
    (
        ("glm_moe_dsa",),
        "indexer_rope_interleave",
        True,
        "dsa_indexer_rotary_interleaved",
        "pairs the indexer's RoPE otherwise",
    ),
    (_SIGMOID_ROUTERS, "scoring_func", "sigmoid", "moe_router_score_function", "scores experts by softmax"),
    (("minimax_m2",), "use_qk_norm", True, "qk_layernorm", "does not normalise queries and keys"),
)


def find_config(recipe: Recipe, fallback: Path | None) -> Config:
    """The config in the recipe's model folder, else the one at `fallback`, else an empty one."""
    name = recipe.get("model_name_or_path" if recipe.stack == "paddle" else "model", str)
    found = [Path(name, "config.json"), recipe.path.parent / name / "config.json"] if name else []
    path = next((path for path in found if path.is_file()), fallback)
    if path is None:
        return {}
    config = read_json_object(path / "config.json" if path.is_dir() else path)
    if recipe.stack == "paddle":
        recipe.read.update(_OVERRIDES)
        config |= {key: recipe.given[key] for key in _OVERRIDES if key in recipe.given}
    return config


def has_router_bias(config: Config) -> bool:
    model_types = (*_SIGMOID_ROUTERS, "glm4_moe", "glm_moe_dsa")
    return config.get("model_type") in model_types or config.get("scoring_func") == "sigmoid"


def has_indexer(config: Config) -> bool:
    return config.get("model_type") == "glm_moe_dsa" or "index_topk" in config


def finding_names(*configs: Config) -> set[str]:
    keys = {OFFSET, *(row[1] for row in _ABSENT_KEYS), *(key for config in configs for key in config)}
    return {f"config.{key}" for key in keys}


def unequal_keys(paddle: Config, swift: Config) -> Iterator[Difference]:
    for key in sorted((paddle.keys() | swift.keys()) - _BOOKKEEPING):
        if paddle.get(key) != swift.get(key) and not key.endswith("_version"):
            values = {
                side: Value(config.get(key, "absent"), "its config.json, or its recipe")
                for side, config in (("paddle", paddle), ("swift", swift))
            }
            yield Difference(1, "load", f"config.{key}", "the two sides are told to build different models", values)


def read_differently(config: Config, recipe: Recipe) -> Iterator[Difference]:
    """Where Megatron, under `recipe`, would build another model than the config describes to transformers."""
    for model_types, key, meant, megatron_key, effect in _ABSENT_KEYS:
        if config.get("model_type") in model_types and config.get(key) is None:
            value = recipe.get(megatron_key, type(defaults()["swift_model"][megatron_key]))
            if value != meant:
                values = {"transformers": Value(meant, "built in"), "swift": Value(value, recipe.source(megatron_key))}
                yield Difference(1, "forward", f"config.{key}", f"the key is absent, so Megatron {effect}", values)
    if config.get("model_type") == "glm_moe_dsa":
        model = ModelConfig(config, f"the config.json of {recipe.path}")
        listed, periodic = listed_owners(model), megatron_owners(model)
        if listed != periodic:
            values = {
                "transformers": Value(
                    spell(listed), f"indexer_types, else {FREQUENCY} and an offset that defaults to 2"
                ),
                "swift": Value(spell(periodic), f"{FREQUENCY} and an offset that defaults to 0"),
            }
            cause = "other layers own an indexer (F) or share one (S), so the weights do not load"
            yield Difference(1, "load", f"config.{OFFSET}", cause, values)
