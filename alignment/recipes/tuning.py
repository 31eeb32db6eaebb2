"""What each recipe trains: its objective, its adapters and its frozen parts."""

from __future__ import annotations

from alignment.recipes.recipe import Recipe, Settings, Value, same

_LORA_KEYS = ("lora", "lora_*", "rslora*", "use_rslora", "target_modules", "target_regex", "modules_to_save")
_ALL_LINEAR = "all-linear"
_MEGATRON_LINEARS = ["linear_fc1", "linear_fc2", "linear_proj", "linear_qkv"]
_FREEZING = {
    "paddle": ("freeze_config", "freeze_training", "train_mtp_only"),
    "swift": ("freeze_llm", "freeze_parameters", "freeze_parameters_regex", "freeze_parameters_ratio"),
}


def of_paddle(recipe: Recipe, *, for_cli: bool) -> Settings:
    is_lora = for_cli and recipe.get("fine_tuning", str).lower() == "lora"
    stage = recipe.get("stage", str).lower().removeprefix("vl-")
    settings = {"tuning": Value("lora" if is_lora else "full", recipe.source("fine_tuning"))}
    settings |= _objective(recipe, Value(stage, recipe.source("stage"))) | _frozen(recipe)
    if not is_lora:
        if for_cli:  # a script on the bare Trainer may make adapters by itself
            recipe.mark_unused(*_LORA_KEYS)
        return settings
    recipe.mark_unused("lora", "lora_alpha")
    rank, rslora = recipe.value("lora_rank", int), recipe.value("rslora", bool)
    rule = "4 under rslora" if rslora.value else "2 x lora_rank"
    return settings | {
        "lora_rank": rank,
        "rslora": rslora,
        "lora_alpha": Value(4 if rslora.value else 2 * rank.value, f"{rule}; paddleformers-cli ignores lora_alpha"),
        "lora_dropout": recipe.value("lora_dropout", float),
        "lora_targets": _targets(recipe),
    }


def of_swift(recipe: Recipe, *, against_pretraining: bool) -> Settings:
    """Only the command says that a recipe is for `megatron pt`, so one that trains on plain text may be either."""
    objective = Value(recipe.get("rlhf_type", str) or "sft", recipe.source("rlhf_type"))
    if against_pretraining and objective.value == "sft":
        if recipe.given.get("loss_scale") == "all":
            objective = Value("pt", recipe.value("loss_scale", str).source)
        elif same(recipe.given.get("use_chat_template"), False):
            objective = Value("pt", "use_chat_template")
    settings = {"tuning": recipe.value("tuner_type", str)} | _objective(recipe, objective) | _frozen(recipe)
    if settings["tuning"].value == "full":
        recipe.mark_unused(*_LORA_KEYS)
        return settings
    regex = recipe.value("target_regex", str)
    targets = _targets(recipe)
    return settings | {
        "lora_rank": recipe.value("lora_rank", int),
        "rslora": recipe.value("use_rslora", bool),
        "lora_alpha": recipe.value("lora_alpha", float),
        "lora_dropout": recipe.value("lora_dropout", float),
        "lora_targets": regex if regex.value else targets,
    }


def _objective(recipe: Recipe, objective: Value) -> Settings:
    settings = {"objective": objective, "label_smoothing": recipe.value("label_smoothing", float)}
    if objective.value == "dpo":
        beta, loss = recipe.value("beta", float), recipe.value("loss_type", str)
        settings["dpo_beta"] = beta._replace(value=0.1) if beta.value is None else beta
        settings["dpo_loss"] = loss._replace(value=loss.value or "sigmoid")
    return settings


def _targets(recipe: Recipe) -> Value:
    names = recipe.get("target_modules", list)
    return Value(_ALL_LINEAR if names == _MEGATRON_LINEARS else " ".join(names), recipe.source("target_modules"))


def _frozen(recipe: Recipe) -> Settings:
    keys = _FREEZING[recipe.stack]
    recipe.read.update(keys)
    chosen = {key: recipe.given[key] for key in keys if key in recipe.given}
    chosen = {key: value for key, value in chosen.items() if value and not same(value, False)}
    parts = [
        key if same(value, True) else str(value) if key == "freeze_config" else f"{key}: {value}"
        for key, value in chosen.items()
    ]
    return {"frozen": Value(", ".join(parts) or "nothing", recipe.source(*chosen or keys[:1]))}
