"""The effective settings of a PaddleFormers recipe. A setting that has no effect is left out."""

from __future__ import annotations

from typing import Any

from alignment.errors import AlignError
from alignment.recipes import tuning
from alignment.recipes.layout import Layout
from alignment.recipes.recipe import NO_EPOCHS, WHOLE_RUN, Recipe, Settings, Value, same, share_of_run

_PLAIN = {
    "seed": ("seed", int),
    "max_length": ("max_seq_len", int),
    "truncation": ("truncation_strategy", str),
    "hidden_dropout": ("hidden_dropout_prob", float),
    "packing": ("packing", bool),
    "padding_free": ("padding_free", bool),
    "learning_rate": ("learning_rate", float),
    "adam_beta1": ("adam_beta1", float),
    "adam_beta2": ("adam_beta2", float),
    "adam_epsilon": ("adam_epsilon", float),
    "weight_decay": ("weight_decay", float),
    "float32_gradients": ("amp_master_grad", bool),
    "mtp_loss_weight": ("mtp_loss_scaling_factor", float),
    "aux_loss_weight": ("router_aux_loss_coef", float),
    "indexer_loss_weight": ("dsa_indexer_loss_coeff", float),
    "router_bias_rate": ("moe_router_bias_update_rate", float),
    "deterministic_mode": ("deterministic_mode", bool),
    "use_accuracy_compatible": ("use_accuracy_compatible", bool),
}
# Keys that paddleformers-cli has and a script on the bare Trainer has not. The two default differently.
_CLI_KEYS = {"stage", "fine_tuning", "compute_type", "train_dataset_path", "train_dataset_type"}
_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


def is_for_cli(recipe: Recipe) -> bool:
    return bool(_CLI_KEYS & recipe.given.keys())


def resolve(recipe: Recipe, layout: Layout, world_size: int, config: dict[str, Any]) -> Settings:
    """`config` is the model's config.json, or empty."""
    settings = {name: recipe.value(key, kind) for name, (key, kind) in _PLAIN.items()}
    steps, epochs = recipe.get("max_steps", int), recipe.value("num_train_epochs", float)
    if same(recipe.given.get("do_train"), True):
        recipe.mark_unused("do_train")
    if same(recipe.given.get("train_dataset_prob"), 1):  # the share of the only data set
        recipe.mark_unused("train_dataset_prob")
    settings |= tuning.of_paddle(recipe, for_cli=is_for_cli(recipe)) | {
        "epochs": Value(NO_EPOCHS, "max_steps overrides num_train_epochs") if steps > 0 else epochs,
        "attention_dropout": recipe.or_config("attention_probs_dropout_prob", float, config, "attention_dropout"),
        "z_loss_weight": recipe.or_else("router_z_loss_coef", float, 0.0),
        "fp8": recipe.or_else("fp8", str, "off"),
        "precision": _precision(recipe),
        "steps": Value(steps if steps > 0 else None, recipe.source("max_steps")),
        "shuffle": _shuffle(recipe),
        "padding": _padding(recipe, layout),
        "mtp_layers": _mtp_layers(recipe),
        "optimizer": recipe.value("optim", str),
        "clip": Value(max(recipe.get("max_grad_norm", float), 0.0), recipe.source("max_grad_norm")),
        "loss_gradient_dtype": Value("float32", "its cross-entropy"),
    }
    return settings | _batch(recipe, layout.data_parallel(world_size)) | _schedule(recipe, settings["steps"])


def _shuffle(recipe: Recipe) -> Value:
    """`random_shuffle` belongs to the command's data sets, and `dataloader_shuffle` to the Trainer's sampler."""
    kind = recipe.get("dataset_type", str).lower()
    shuffled = {key: recipe.get(key, bool) for key in ("random_shuffle", "dataloader_shuffle")}
    # A script on the bare Trainer has the command's keys only if it gives them.
    has = {key: is_for_cli(recipe) or key in recipe.given for key in ("random_shuffle", "dataset_type")}
    if not has["random_shuffle"] or kind in ("pretrain", "offline"):
        del shuffled["random_shuffle"]
    if has["dataset_type"] and kind not in ("map", "pretrain", "offline"):
        reason = f"{recipe.source('random_shuffle')}; an iterable data set has no sampler for dataloader_shuffle"
        return Value(shuffled.get("random_shuffle", False), reason)
    return Value(any(shuffled.values()), recipe.source(*shuffled))


def _precision(recipe: Recipe) -> Value:
    bf16, fp16, compute_type = recipe.get("bf16", bool), recipe.get("fp16", bool), recipe.get("compute_type", str)
    if is_for_cli(recipe):
        source = f"{recipe.source('compute_type')}, by which paddleformers-cli overrides bf16 and fp16"
        return Value(_PRECISIONS.get(compute_type, compute_type), source)
    return Value("bfloat16" if bf16 else "float16" if fp16 else "float32", recipe.source("bf16", "fp16"))


def _batch(recipe: Recipe, data_parallel: int) -> Settings:
    rows, accumulated = recipe.count("per_device_train_batch_size"), recipe.count("gradient_accumulation_steps")
    source = f"per_device_train_batch_size {rows} x gradient_accumulation_steps {accumulated} x dp {data_parallel}"
    if recipe.get("global_batch_size", int) not in (-1, rows * accumulated * data_parallel):
        source += "; Paddle ignores its global_batch_size"
    return {
        "micro_batch_size": Value(rows, recipe.source("per_device_train_batch_size")),
        "global_batch_size": Value(rows * accumulated * data_parallel, source),
    }


def _padding(recipe: Recipe, layout: Layout) -> Value:
    """As `calc_padding_size`."""
    split = layout.cp * (layout.tp if layout.sp else 1)
    factor = 4 if recipe.get("fp8", str) else 2 if split > 1 else 1
    return Value(factor * split, f"{factor} x {split} sequence shards")


def _mtp_layers(recipe: Recipe) -> Value:
    depths = {
        key: recipe.get(key, int) for key in ("num_nextn_predict_layers", "mtp_num_layers") if key in recipe.given
    }
    if len(set(depths.values())) > 1:
        spelt = " conflicts with its alias ".join(f"{key} ({depth})" for key, depth in depths.items())
        raise AlignError(f"{recipe.path}: {spelt}")
    return recipe.value(next(iter(depths), "num_nextn_predict_layers"), int)


def _schedule(recipe: Recipe, steps: Value) -> Settings:
    style, ratio = recipe.get("lr_scheduler_type", str).lower(), recipe.get("warmup_ratio", float)
    warmup, decay, floor = (
        recipe.value("warmup_steps", int),
        recipe.value("decay_steps", int),
        recipe.value("min_lr", float),
    )
    if style == "constant":
        warmup = Value(0, "the constant schedule ignores warm-up; constant_with_warmup does not")
    elif warmup.value <= 0 and ratio:
        length = int(min(ratio, 1) * steps.value) if steps.value else share_of_run(ratio)
        warmup = Value(length, "warmup_ratio x max_steps, rounded down")
    settings = {
        "lr_schedule": Value(style.removesuffix("_with_warmup"), recipe.source("lr_scheduler_type")),
        "warmup_steps": warmup,
    }
    if not style.startswith("constant"):
        settings["decay_steps"] = decay if (decay.value or 0) > 0 else steps._replace(value=steps.value or WHOLE_RUN)
        settings["min_lr"] = floor if style == "cosine" else Value(0.0, "only the cosine schedule has a min_lr")
    return settings
