"""The effective settings of an ms-swift recipe for `megatron sft`. A setting that has no effect is left out."""

from __future__ import annotations

from typing import Any

from alignment.errors import AlignError
from alignment.recipes import tuning
from alignment.recipes.layout import Layout
from alignment.recipes.recipe import NO_EPOCHS, WHOLE_RUN, Recipe, Settings, Value, share_of_run

_PLAIN = {
    "seed": ("seed", int),
    "hidden_dropout": ("hidden_dropout", float),
    "packing": ("packing", bool),
    "adam_beta1": ("adam_beta1", float),
    "adam_beta2": ("adam_beta2", float),
    "adam_epsilon": ("adam_eps", float),
    "weight_decay": ("weight_decay", float),
    "mtp_loss_weight": ("mtp_loss_scaling_factor", float),
    "aux_loss_weight": ("moe_aux_loss_coeff", float),
    "indexer_loss_weight": ("dsa_indexer_loss_coeff", float),
    "deterministic_mode": ("deterministic_mode", bool),
    "use_accuracy_compatible": ("use_accuracy_compatible", bool),
}


def resolve(
    recipe: Recipe, layout: Layout, world_size: int, config: dict[str, Any], *, against_pretraining: bool = False
) -> Settings:
    """`config` is the model's config.json, or empty."""
    settings = {name: recipe.value(key, kind) for name, (key, kind) in _PLAIN.items()}
    optimizer, precision = recipe.get("optimizer", str), _precision(recipe, config)
    fused = recipe.get("cross_entropy_loss_fusion", bool)
    settings |= tuning.of_swift(recipe, against_pretraining=against_pretraining) | {
        "precision": precision,
        "float32_gradients": _float32_gradients(recipe, precision.value),
        **_length(recipe),
        "truncation": recipe.or_else("truncation_strategy", str, "delete"),
        "attention_dropout": recipe.or_config("attention_dropout", float, config, "attention_dropout"),
        "z_loss_weight": recipe.or_else("moe_z_loss_coeff", float, 0.0),
        "fp8": recipe.or_else("fp8_format", str, "off"),
        "max_length": recipe.or_config("max_length", int, config, "max_position_embeddings"),
        "shuffle": _shuffle(recipe),
        "padding": _padding(recipe, layout),
        "padding_free": Value(
            recipe.get("padding_free", bool) or settings["packing"].value, recipe.source("padding_free")
        ),
        "mtp_layers": Value(recipe.get("mtp_num_layers", int) or 0, recipe.source("mtp_num_layers")),
        "router_bias_rate": recipe.or_config("moe_router_bias_update_rate", float, config, "aux_loss_alpha"),
        "optimizer": Value("adamw" if optimizer == "adam" else optimizer, recipe.source("optimizer")),
        "clip": Value(max(recipe.get("clip_grad", float), 0.0), recipe.source("clip_grad")),
        "loss_gradient_dtype": Value("bfloat16" if fused else "float32", recipe.source("cross_entropy_loss_fusion")),
    }
    return settings | _batch(recipe, layout.data_parallel(world_size)) | _schedule(recipe, settings["steps"])


def _length(recipe: Recipe) -> Settings:
    steps, epochs = recipe.value("train_iters", int), recipe.value("num_train_epochs", float)
    if not epochs.value or recipe.get("streaming", bool):
        return {"steps": steps, "epochs": Value(NO_EPOCHS, steps.source)}
    return {"steps": Value(None, "num_train_epochs, which overrides train_iters"), "epochs": epochs}


def _shuffle(recipe: Recipe) -> Value:
    shuffled = {key: recipe.get(key, bool) for key in ("dataset_shuffle", "train_dataloader_shuffle")}
    if recipe.get("streaming", bool):  # a stream has no sampler
        del shuffled["train_dataloader_shuffle"]
    return Value(any(shuffled.values()), recipe.source(*shuffled))


def _precision(recipe: Recipe, config: dict[str, Any]) -> Value:
    bf16, fp16 = recipe.get("bf16", bool), recipe.get("fp16", bool)
    dtype = recipe.get("torch_dtype", str) or config.get("dtype") or config.get("torch_dtype")
    source = "torch_dtype" if "torch_dtype" in recipe.given else "the dtype in config.json"
    if fp16 or bf16:
        return Value("float16", "fp16") if fp16 else Value("bfloat16", "bf16")
    if dtype == "float32" and fp16 is None:
        return Value("float16", f"{source} is float32, for which ms-swift turns fp16 on unless told `fp16: false`")
    return Value(dtype, source)


def _float32_gradients(recipe: Recipe, precision: str | None) -> Value:
    asked, main = recipe.value("accumulate_allreduce_grads_in_fp32", bool), recipe.get("main_grads_dtype", str)
    if asked.value or main != "fp32" or precision == "float16":
        return asked
    return Value(precision and True, f"{recipe.source('main_grads_dtype')} is fp32, which forces it in bfloat16")


def _batch(recipe: Recipe, data_parallel: int) -> Settings:
    rows, total = recipe.count("micro_batch_size"), recipe.count("global_batch_size")
    if total % (rows * data_parallel):
        raise AlignError(
            f"{recipe.path}: global_batch_size ({total}) is not a multiple of micro_batch_size ({rows})"
            f" x {data_parallel} data-parallel ranks"
        )
    return {name: recipe.value(name, int) for name in ("micro_batch_size", "global_batch_size")}


def _padding(recipe: Recipe, layout: Layout) -> Value:
    """As `get_padding_to`."""
    split = layout.cp * (layout.tp if layout.sp else 1)
    fp8 = 16 if recipe.get("fp8_format", str) else 1
    factor = {"blockwise": 128, "mxfp8": 32}.get(recipe.get("fp8_recipe", str), fp8)
    factor = max(factor, 64 if recipe.get("attention_backend", str) == "fused" else 1)
    return Value(factor * split, f"{factor} x {split} sequence shards")


def _schedule(recipe: Recipe, steps: Value) -> Settings:
    rate, style = recipe.value("lr", float), recipe.value("lr_decay_style", str)
    warmup, decay, floor = (
        recipe.value("lr_warmup_iters", int),
        recipe.value("lr_decay_iters", int),
        recipe.value("min_lr", float),
    )
    if rate.value is None:
        rate = rate._replace(value=1e-5 if recipe.get("tuner_type", str) == "full" else 1e-4)
    decay = steps._replace(value=steps.value or WHOLE_RUN) if decay.value is None else decay
    if (fraction := recipe.get("lr_warmup_fraction", float)) is not None:
        length = share_of_run(fraction) if decay.value == WHOLE_RUN else round(fraction * decay.value, 9)
        warmup = Value(length, "lr_warmup_fraction x the schedule's length, not rounded")
    settings = {"learning_rate": rate, "lr_schedule": style, "warmup_steps": warmup}
    return settings if style.value == "constant" else settings | {"decay_steps": decay, "min_lr": floor}
