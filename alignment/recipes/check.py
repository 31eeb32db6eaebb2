"""Comparing two recipes, setting by setting."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from alignment.dump.keys import PHASES
from alignment.errors import AlignError, did_you_mean
from alignment.recipes import model_config, paddle, swift
from alignment.recipes.accounting import account_for_keys
from alignment.recipes.effects import EFFECTS, first_step
from alignment.recipes.layout import Layout
from alignment.recipes.model_config import Config
from alignment.recipes.recipe import NO_EPOCHS, WHOLE_RUN, Recipe, Settings, Value
from alignment.recipes.report import Difference, Report

_DROPOUTS = ("hidden_dropout", "attention_dropout", "lora_dropout")
_OFF = Value(0, "")


def check_recipes(
    paddle_path: Path,
    swift_path: Path,
    *,
    world_size: int | None = None,
    config: Path | None = None,
    set_aside: Sequence[str] = (),
) -> Report:
    """`config` stands in for the config.json of a model folder that is not on this machine."""
    recipes = Recipe(paddle_path, "paddle"), Recipe(swift_path, "swift")
    return compare_recipes(recipes, world_size=world_size, config=config, set_aside=set_aside)


def compare_recipes(
    recipes: tuple[Recipe, Recipe],
    *,
    world_size: int | None = None,
    config: Path | None = None,
    set_aside: Sequence[str] = (),
) -> Report:
    """Paddle's recipe comes first."""
    layouts = Layout.of(recipes[0]), Layout.of(recipes[1])
    configs = model_config.find_config(recipes[0], config), model_config.find_config(recipes[1], config)
    model = configs[1] or configs[0]
    report = Report(least_world_size(recipes, world_size), set_aside=list(set_aside))
    a = paddle.resolve(recipes[0], layouts[0], report.world_size, configs[0] or model)
    b = swift.resolve(
        recipes[1], layouts[1], report.world_size, model, against_pretraining=a["objective"].value == "pt"
    )
    for name in EFFECTS:
        if name in a and name in b and _applies(name, a, b, model):
            _compare(name, a, b, report, doubt=None if model else _doubt_without_config(name, recipes))
    _compare_configs(configs, recipes, report)
    _account_for_other_rules(a, b, recipes, report)
    if world_size is None:
        report.warnings.append(
            f"the world size is taken as {report.world_size}, the smallest that fits; set --world-size"
        )
    report.warnings += _warnings(a, b, recipes, layouts)
    account_for_keys(recipes, report)
    report.findings.sort(key=lambda finding: (finding.step, PHASES.index(finding.phase)))
    _check_set_aside(set_aside, recipes, configs)
    return report


def _check_set_aside(names: Sequence[str], recipes: tuple[Recipe, Recipe], configs: tuple[Config, Config]) -> None:
    known = {*EFFECTS, *model_config.finding_names(*configs)}
    known |= {name for recipe in recipes for key in recipe.given for name in (key, recipe.spelling(key))}
    for name in names:
        if name not in known:
            raise AlignError(
                f"--ignore {name}: neither a setting nor a key of these recipes{did_you_mean(name, known)}"
            )


def _account_for_other_rules(a: Settings, b: Settings, recipes: tuple[Recipe, Recipe], report: Report) -> None:
    """Keys that matter only under some optimizers, losses and ways of packing."""
    for recipe, settings in zip(recipes, (a, b), strict=True):
        if settings["optimizer"].value == "adamw":
            recipe.mark_unused("muon_*", "sgd_momentum")
        if not settings["packing"].value and settings["objective"].value != "pt":
            recipe.mark_unused("packing_*", "truncate_packing", "binpacking", "greedy_intokens")
        if not a["aux_loss_weight"].value and not b["aux_loss_weight"].value:
            balancing = "moe_router_load_balancing_type"
            recipe.mark_unused(*[balancing] * ("sinkhorn" not in str(recipe.given.get(balancing))))
    if (optimizer := report.equal.get("optimizer", "adamw")) != "adamw":
        report.leave_open("optimizer", f"optimizer: both use {optimizer}, but only AdamW's own settings are compared")


def least_world_size(recipes: Sequence[Recipe], given: int | None) -> int:
    """The number that is given, or else the least that the layouts fit."""
    layouts = [Layout.of(recipe) for recipe in recipes]
    for recipe, layout in zip(recipes, layouts, strict=True):
        if given and given % layout.smallest_world:
            raise AlignError(f"{recipe.path}: {layout} needs a multiple of {layout.smallest_world} ranks, not {given}")
    return given or math.lcm(*(layout.smallest_world for layout in layouts))


def _applies(name: str, a: Settings, b: Settings, model: Config) -> bool:
    """False for a setting that cannot matter, given the others and the model."""
    precisions = {a["precision"].value, b["precision"].value}
    epochs = a["epochs"].value, b["epochs"].value
    return {
        "float32_gradients": "float32" not in precisions,
        "loss_gradient_dtype": precisions == {"float32"},
        "steps": a["steps"].value is not None or b["steps"].value is not None or NO_EPOCHS in epochs,
        "padding_free": max(a["micro_batch_size"].value, b["micro_batch_size"].value) > 1,
        "mtp_loss_weight": bool(a["mtp_layers"].value and b["mtp_layers"].value),
        "router_bias_rate": not model or model_config.has_router_bias(model),
        "indexer_loss_weight": not model or model_config.has_indexer(model),
    }.get(name, True)


def _doubt_without_config(name: str, recipes: tuple[Recipe, Recipe]) -> str | None:
    """For two different defaults that matter only to some models. If a recipe sets the key, it matters to this one."""
    key, part = {
        "router_bias_rate": ("moe_router_bias_update_rate", "routers with a selection bias"),
        "indexer_loss_weight": ("dsa_indexer_loss_coeff", "an indexer"),
    }.get(name, (None, None))
    return f"it matters if the model has {part}" if key and all(key not in r.given for r in recipes) else None


def _compare(name: str, a: Settings, b: Settings, report: Report, doubt: str | None) -> None:
    values = {"paddle": a[name], "swift": b[name]}
    unknown = [f"{side} ({value.source})" for side, value in values.items() if value.value in (None, WHOLE_RUN)]
    if name == "warmup_steps" and all(each.value for each in values.values()):
        shares = [f"{side} ({each.source})" for side, each in values.items() if isinstance(each.value, str)]
        unknown += shares if len(shares) == 1 else []  # a share of the run may equal the other side's steps
    if a[name].value is not None and a[name].value == b[name].value:
        report.equal[name] = a[name].value
    elif unknown:
        known = "".join(f"; {side} has {each.value}" for side, each in values.items() if each.value is not None)
        report.leave_open(name, f"{name}: only a run can find its value for {' and '.join(unknown)}{known}")
    elif doubt:
        report.not_compared.append(f"{name}: the defaults differ, {a[name].value} against {b[name].value}; {doubt}")
    else:
        effect = EFFECTS[name]
        report.add(Difference(first_step(name, a, b), effect.phase, name, effect.cause, values))


def _compare_configs(configs: tuple[Config, Config], recipes: tuple[Recipe, Recipe], report: Report) -> None:
    findings = [*model_config.read_differently(configs[1] or configs[0], recipes[1])]
    if all(configs):
        findings[:0] = model_config.unequal_keys(*configs)
    else:
        lacking = " or ".join(str(recipe.path) for recipe, config in zip(recipes, configs, strict=True) if not config)
        report.not_compared.append(f"config.json: not found for {lacking}; pass --config")
        models = recipes[0].get("model_name_or_path", str), recipes[1].get("model", str)
        if all(models) and Path(models[0]).name != Path(models[1]).name:
            report.leave_open("model", f"model: {models[0]} and {models[1]} may be different models")
    for finding in findings:
        report.add(finding)


def _warnings(
    a: Settings, b: Settings, recipes: tuple[Recipe, Recipe], layouts: tuple[Layout, Layout]
) -> Iterator[str]:
    models = recipes[0].get("model_name_or_path", str), recipes[1].get("model", str)
    if all(models) and Path(models[0]) != Path(models[1]):
        yield f"the sides load {models[0]} and {models[1]}; `align diff` compares two checkpoints' weights"
    if not paddle.is_for_cli(recipes[0]):
        yield "Paddle's recipe is read as one for the bare Trainer; paddleformers-cli defaults to LoRA and bfloat16"
    if layouts[0] != layouts[1]:
        yield f"the layouts differ ({layouts[0]}; {layouts[1]}), which changes rounding but not logic"
    if a["shuffle"].value and b["shuffle"].value:
        yield "both sides shuffle, each with its own generator, so they see different batches: turn shuffling off"
    if a["clip"].value and b["clip"].value:
        yield "both sides clip: Paddle by c / max(norm, c) and Megatron by c / (norm + 1e-6), so clipped steps differ"
    by_token = recipes[1].get("calculate_per_token_loss", bool) is not False
    if by_token and b["global_batch_size"].value > b["micro_batch_size"].value:
        yield (
            "ms-swift averages the loss over a step's tokens (calculate_per_token_loss), and Paddle's Trainer over its"
            " microbatches: they agree only where each microbatch has as many labelled tokens"
        )
    if depth := a["mtp_layers"].value:
        yield f"Paddle's SFT collator adds the MTP depth ({depth}) to the padded length, and ms-swift's does not"
    if any(a.get(name, _OFF).value and b.get(name, _OFF).value for name in _DROPOUTS):
        yield "both sides use dropout, each with its own generator, so their numbers differ: set it to 0"
    if "lora_rank" in a and "lora_rank" in b:
        yield "each side starts its adapters from its own random numbers, unless both load the same ones"
    if all(isinstance(side["warmup_steps"].value, str) for side in (a, b)):
        yield "Paddle rounds its warm-up down to whole steps and ms-swift does not: give it in steps on both sides"
