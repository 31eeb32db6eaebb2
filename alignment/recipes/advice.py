"""From a finding to the recipes' keys that it follows from, and from a difference in the recipes to a finding."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from alignment.recipes.recipe import Recipe, Stack
from alignment.recipes.report import Difference
from alignment.result import Finding, RecipeKey

PREFIX = "recipe."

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
        ("lora_rank", "lora_rank", "lora_rank"),
    )
}
# The settings whose difference a cause shows. A finding is tied only to those that really differ.
_SHOWN_BY = {
    "decay": ("weight_decay",),
    "clipping": ("clip",),
    "schedule": ("learning_rate", "lr_schedule", "warmup_steps", "decay_steps", "min_lr"),
    "order": ("shuffle",),
    "truncation": ("max_length", "truncation"),
}
# One cause covers all of Adam's formula, and its text names the parts that differ.
_ADAM = {"adam_beta1": "beta1", "adam_beta2": "beta2", "adam_epsilon": "eps", "weight_decay": "decay"}
# Where the libraries differ although the recipes agree: the keys, each with the value that takes the difference away.
_BUILT_IN: dict[str, dict[Stack, dict[str, Any]]] = {
    "averaging": {"swift": {"calculate_per_token_loss": False}},
    "clipping": {"swift": {"clip_grad": 0}, "paddle": {"max_grad_norm": 0}},
    "order": {
        "swift": {"dataset_shuffle": False, "train_dataloader_shuffle": False},
        "paddle": {"random_shuffle": False, "dataloader_shuffle": False},
    },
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
# These change no logic by themselves. What they do change, the run shows.
_HARMLESS = {"seed", "padding_free", "deterministic_mode", "use_accuracy_compatible"}


def is_harmless(difference: Difference) -> bool:
    return difference.name in _HARMLESS


def is_overruled(difference: Difference, stack: Stack, settled: Mapping[str, Any]) -> bool:
    """Whether a library ignores its recipe's key, for a value in `settled` that happens to be the other side's."""
    key = _KEYS.get(difference.name, {}).get(stack, "").rpartition(".")[2]
    return key in settled and all(each.value == settled[key] for who, each in difference.values.items() if who != stack)


def advise(
    findings: Sequence[Finding], differences: Sequence[Difference], recipes: Mapping[str, Recipe]
) -> Iterator[Finding]:
    """Give the findings their keys, and yield a finding for each difference that none of them shows."""
    shown: set[str] = set()
    for finding in findings:
        related = [each for each in differences if _shows(finding, each)]
        if related and finding.cause_kind != "order":
            finding.recipe = _keys(related[0], recipes)
        elif not finding.recipe:
            finding.recipe = _built_in(finding.cause_kind, recipes)
        shown.update(each.name for each in related[:1])
    for each in differences:
        if each.name not in shown and not is_harmless(each):
            sides = {str(recipe.stack): side for side, recipe in recipes.items()}
            values = " and ".join(f"{value.value} on {sides.get(who, who)}" for who, value in each.values.items())
            finding = Finding(step=each.step, phase=each.phase, name=PREFIX + each.name, cause_kind="recipe", cause="")
            finding.cause, finding.recipe = f"the recipes give {values}: {each.cause}", _keys(each, recipes)
            yield finding


def _shows(finding: Finding, difference: Difference) -> bool:
    if difference.name == "router_bias_rate":
        return finding.phase == "update" and finding.tensor.endswith("_bias") and ".gate." in finding.tensor
    if finding.cause_kind == "optimizer":
        return difference.name in _ADAM and _ADAM[difference.name] in finding.cause
    in_time = difference.phase == "load" or difference.step <= finding.step
    return in_time and difference.name in _SHOWN_BY.get(finding.cause_kind, ())


def _keys(difference: Difference, recipes: Mapping[str, Recipe]) -> dict[str, RecipeKey]:
    keys = {}
    for side, recipe in recipes.items():
        if (own := difference.values.get(recipe.stack)) and own.source:
            others = [each.value for who, each in difference.values.items() if who != recipe.stack]
            if key := _KEYS.get(difference.name, {}).get(recipe.stack):
                bare = key.rpartition(".")[2]
                is_own = bare in re.findall(r"\w+", own.source)
                is_possible = not difference.name.endswith("_steps") or isinstance(others[0], int)
                keys[side] = RecipeKey(key=key if is_own else f"{key} (now from {own.source})", value=own.value)
                keys[side].default = is_own and bare not in recipe.given
                keys[side].aligned = others[0] if is_possible else None
            elif plain := re.fullmatch(r"(default )?([\w.]+)", own.source):
                value = recipe.given.get(plain[2], recipe.defaults.get(plain[2], own.value))
                keys[side] = RecipeKey(key=plain[2], value=value, default=bool(plain[1]))
            else:
                keys[side] = RecipeKey(key=f"{difference.name} ({own.source})", value=own.value)
    return keys


def _built_in(kind: str, recipes: Mapping[str, Recipe]) -> dict[str, RecipeKey]:
    keys = {}
    if len({recipe.stack for recipe in recipes.values()}) < 2:
        return {}
    for side, recipe in recipes.items():
        wanted = _BUILT_IN.get(kind, {}).get(recipe.stack, {})
        if shaping := _OF_ROWS[recipe.stack].get(kind):
            wanted = dict.fromkeys([*(key for key in shaping.split() if key in recipe.given), "template"])
        now = {key: recipe.given.get(key, recipe.defaults.get(key)) for key in wanted}
        if unmet := [key for key, value in wanted.items() if value is None or str(now[key]) != str(value)]:
            first = unmet[0]
            name, default = first + "".join(f" (with {key})" for key in unmet[1:]), first not in recipe.given
            keys[side] = RecipeKey(key=name, value=now[first], default=default, aligned=wanted[first])
    return keys
