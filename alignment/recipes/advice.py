"""From a finding to the recipes' keys that it follows from, and from a difference in the recipes to a finding."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from alignment.recipes.recipe import Recipe, Stack, Value, same
from alignment.recipes.report import Difference
from alignment.result import Finding, RecipeKey

PREFIX = "recipe."
SCHEDULE = ("learning_rate", "lr_schedule", "warmup_steps", "decay_steps", "min_lr", "learning_rates")
IN_ORDER: dict[Stack, dict[str, Any]] = {
    "swift": {"dataset_shuffle": False, "train_dataloader_shuffle": False},
    "paddle": {"random_shuffle": False, "dataloader_shuffle": False},
}

# Settings that each recipe gives in one key and in the same unit, so that either side can take the other's value.
_KEYS: dict[str, dict[Stack, str]] = {
    name: {"paddle": paddle, "swift": swift}
    for name, paddle, swift in (
        ("adam_beta1", "adam_beta1", "adam_beta1"),
        ("adam_beta2", "adam_beta2", "adam_beta2"),
        ("adam_epsilon", "adam_epsilon", "adam_eps"),
        ("weight_decay", "weight_decay", "weight_decay"),
        ("clip", "max_grad_norm", "clip_grad"),
        ("learning_rate", "learning_rate", "lr"),
        ("min_lr", "min_lr", "min_lr"),
        ("warmup_steps", "warmup_steps", "lr_warmup_iters"),
        ("steps", "max_steps", "train_iters"),
        ("total_steps", "max_steps", "train_iters"),
        ("decay_steps", "decay_steps", "lr_decay_iters"),
        ("max_length", "max_seq_len", "max_length"),
        ("truncation", "truncation_strategy", "truncation_strategy"),
        ("micro_batch_size", "per_device_train_batch_size", "micro_batch_size"),
        ("packing", "packing", "packing"),
        ("aux_loss_weight", "router_aux_loss_coef", "moe_aux_loss_coeff"),
        ("z_loss_weight", "router_z_loss_coef", "moe_z_loss_coeff"),
        ("indexer_loss_weight", "dsa_indexer_loss_coeff", "dsa_indexer_loss_coeff"),
        ("mtp_layers", "num_nextn_predict_layers", "mtp_num_layers"),
        ("mtp_loss_weight", "mtp_loss_scaling_factor", "mtp_loss_scaling_factor"),
        ("router_bias_rate", "moe_router_bias_update_rate", "megatron_extra_kwargs.moe_router_bias_update_rate"),
        ("hidden_dropout", "hidden_dropout_prob", "hidden_dropout"),
        ("global_batch_size", "", "global_batch_size"),
        ("lora_rank", "lora_rank", "lora_rank"),
        ("lora_alpha", "", "lora_alpha"),
        ("lora_dropout", "", "lora_dropout"),
    )
}
# ms-swift ignores each of these keys while the recipe has the other.
_OVERRIDDEN_BY = {"lr_warmup_iters": "lr_warmup_fraction", "train_iters": "num_train_epochs"}
# Only some of a library's model classes have these terms. Any can do without them, so that is what is advised.
_ONLY_OFF = {"aux_loss_weight", "z_loss_weight", "indexer_loss_weight", "router_bias_rate", "mtp_layers"}
# The settings whose difference a cause shows. A finding is tied only to those that really differ.
_SHOWN_BY = {
    "decay": ("weight_decay",),
    "clipping": ("clip",),
    "schedule": SCHEDULE,
    "auxiliary_loss": ("aux_loss_weight",),
    "order": ("shuffle",),
    "router_bias": ("router_bias_rate",),
    "loss_gradient_dtype": ("loss_gradient_dtype",),
    "truncation": ("max_length", "truncation"),
}
# One cause covers all of Adam's formula, and its text names the parts that differ.
_ADAM = {"adam_beta1": "beta1", "adam_beta2": "beta2", "adam_epsilon": "eps", "weight_decay": "decay"}
# Where the libraries differ although the recipes agree: the keys, each with the value that takes the difference away.
_BUILT_IN: dict[str, dict[Stack, dict[str, Any]]] = {
    "averaging": {"swift": {"calculate_per_token_loss": False}},
    "clipping": {"swift": {"clip_grad": 0}, "paddle": {"max_grad_norm": 0}},
    "order": IN_ORDER,
    "last_sample_twice": {"paddle": {"dataset_type": "map", "dataloader_shuffle": False}},
    "auxiliary_loss": {"swift": {"moe_aux_loss_coeff": 0}, "paddle": {"router_aux_loss_coef": 0}},
    "router_bias": {"swift": {"megatron_extra_kwargs.moe_router_bias_update_rate": 0}},
    "loss_gradient_dtype": {"swift": {"cross_entropy_loss_fusion": False}},
    "checkpoint": {"swift": {"model": None}, "paddle": {"model_name_or_path": None}},
    "truncation": {"swift": {"truncation_strategy": None}, "paddle": {"truncation_strategy": None}},
}
# The keys that shape a row. Those that a recipe sets are named before its template.
_OF_ROWS: dict[Stack, dict[str, str]] = {
    "swift": {
        "template": "system response_prefix use_chat_template template_backend add_non_thinking_prefix enable_thinking",
        "masking": "loss_scale use_chat_template template_backend response_prefix",
    },
    "paddle": {
        "template": "use_template template_backend enable_thinking custom_register_path",
        "masking": "use_template template_backend split_multi_turn encode_one_turn mask_history_eos",
    },
}
_OTHER_TERMS = ("mtp_num_layers", "num_nextn_predict_layers", "dsa_indexer_loss_coeff", "moe_z_loss_coeff")
# These change no logic by themselves. What they do change, the run shows.
_HARMLESS = {"seed", "padding_free", "deterministic_mode", "use_accuracy_compatible"}


def is_overruled(difference: Difference, stack: Stack, settled: Mapping[str, Any]) -> bool:
    """Whether a library replaces its recipe's value with one in `settled` that equals the other side's."""
    key = _KEYS.get(difference.name, {}).get(stack, "").rpartition(".")[2]
    return key in settled and all(each.value == settled[key] for who, each in difference.values.items() if who != stack)


def advise(
    findings: Sequence[Finding], differences: Sequence[Difference], recipes: Mapping[str, Recipe]
) -> Iterator[Finding]:
    """Give the findings their keys, and yield a finding for each difference that none of them shows."""
    shown: set[str] = set()
    for finding in findings:
        topic = _topic(finding, recipes)
        if related := next((each for each in differences if _shows(finding, topic, each)), None):
            finding.recipe = _keys(related, recipes)
            shown.add(related.name)
        elif not finding.recipe:
            finding.recipe = _built_in(topic, recipes)
    sides = {str(recipe.stack): side for side, recipe in recipes.items()}
    for each in differences:
        if each.name not in shown | _HARMLESS:
            values = " and ".join(f"{value.value} on {sides.get(who, who)}" for who, value in each.values.items())
            finding = Finding(step=each.step, phase=each.phase, name=PREFIX + each.name, cause_kind="recipe", cause="")
            finding.cause, finding.recipe = f"the recipes give {values}: {each.cause}", _keys(each, recipes)
            yield finding


def _topic(finding: Finding, recipes: Mapping[str, Recipe]) -> str:
    """Its cause, or something narrower where the place matters too."""
    if finding.cause_kind == "buffer" and finding.tensor.endswith(("correction_bias", "expert_bias")):
        return "router_bias"
    if (finding.cause_kind, finding.name, finding.phase) == ("narrow-dtype", "loss", "backward"):
        return "loss_gradient_dtype"
    paddle = (side for side, each in recipes.items() if each.stack == "paddle")
    if finding.cause_kind == "repetition" and any(f": {side} repeats" in finding.cause for side in paddle):
        return "last_sample_twice"
    has_other_terms = any(not same(each.given.get(key, 0), 0) for each in recipes.values() for key in _OTHER_TERMS)
    return "auxiliary_loss" if finding.cause_kind == "term" and not has_other_terms else finding.cause_kind


def _shows(finding: Finding, topic: str, difference: Difference) -> bool:
    if finding.cause_kind == "optimizer":
        return difference.name in _ADAM and _ADAM[difference.name] in finding.cause
    in_time = topic != "schedule" or difference.step <= finding.step
    return in_time and difference.name in _SHOWN_BY.get(topic, ())


def _keys(difference: Difference, recipes: Mapping[str, Recipe]) -> dict[str, RecipeKey]:
    if topic := {"shuffle": "order", "loss_gradient_dtype": "loss_gradient_dtype"}.get(difference.name):
        return _built_in(topic, recipes)
    own = {side: difference.values.get(recipe.stack) for side, recipe in recipes.items()}
    return {side: _key(difference, value, recipes[side]) for side, value in own.items() if value and value.source}


def _key(difference: Difference, own: Value, recipe: Recipe) -> RecipeKey:
    if key := _KEYS.get(difference.name, {}).get(recipe.stack):
        bare, other = key.rpartition(".")[2], next(each.value for each in difference.values.values() if each is not own)
        is_own = bare in re.findall(r"\w+", own.source)
        is_fraction = difference.name.endswith("_steps") and not isinstance(other, int)
        return RecipeKey(
            key=key if is_own else f"{key} (now from {own.source})",
            value=own.value,
            default=is_own and bare not in recipe.given,
            aligned=None if is_fraction or (difference.name in _ONLY_OFF and other) else other,
            also={overriding: None} if (overriding := _OVERRIDDEN_BY.get(key, "")) in recipe.given else {},
        )
    if plain := re.fullmatch(r"(default )?([\w.]+)", own.source):
        value = recipe.given.get(plain[2], recipe.defaults.get(plain[2], own.value))
        return RecipeKey(key=plain[2], value=value, default=bool(plain[1]))
    return RecipeKey(key=f"the resulting {difference.name} ({own.source})", value=own.value)


def _built_in(topic: str, recipes: Mapping[str, Recipe]) -> dict[str, RecipeKey]:
    """Only between the two trainers: nothing is known of what a command or a patch does."""
    keys = {}
    for side, recipe in recipes.items() if len({each.stack for each in recipes.values()}) == 2 else ():
        wanted = _BUILT_IN.get(topic, {}).get(recipe.stack, {})
        if shaping := _OF_ROWS[recipe.stack].get(topic):
            wanted = dict.fromkeys([*(key for key in shaping.split() if key in recipe.given), "template"])
        bare = {key: key.rpartition(".")[2] for key in wanted}
        now = {key: recipe.given.get(bare[key], recipe.defaults.get(bare[key])) for key in wanted}
        if unmet := [key for key, value in wanted.items() if value is None or not same(now[key], value)]:
            first, also = unmet[0], {key: wanted[key] for key in unmet[1:] if wanted[key] is not None}
            name = first + "".join(f" (with {key})" for key in unmet[1:] if key not in also)
            default = bare[first] not in recipe.given
            keys[side] = RecipeKey(key=name, value=now[first], default=default, aligned=wanted[first], also=also)
    return keys
