"""Holding two recipes against each other. Each key is compared, ignored as harmless, or listed as not compared."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterator
from pathlib import Path

from alignment.dump.keys import PHASES
from alignment.errors import AlignError, did_you_mean
from alignment.recipes import model_config, paddle, swift
from alignment.recipes.effects import EFFECTS, first_step
from alignment.recipes.layout import Layout
from alignment.recipes.model_config import Config
from alignment.recipes.recipe import Recipe, Settings
from alignment.recipes.report import Difference, Report

_HARMLESS = re.compile(
    r"(logging|save|no_save|ignore_save|eval|evaluation|wandb|swanlab|tensorboard)_.*"
    r"|(overwrite_)?output_dir|report_to|run_name|add_version|disable_tqdm|do_train|do_eval|per_device_eval_batch_size"
)


def check_recipes(
    paddle_path: Path, swift_path: Path, *, world_size: int | None = None, config: Path | None = None
) -> Report:
    """`config` stands in for the config.json of a model folder that is not on this machine."""
    recipes = Recipe(paddle_path, "paddle"), Recipe(swift_path, "swift")
    layouts = Layout.of(recipes[0]), Layout.of(recipes[1])
    configs = model_config.find_config(recipes[0], config), model_config.find_config(recipes[1], config)
    model = configs[1] or configs[0]
    report = Report(_world_size(recipes, layouts, world_size))
    a = paddle.resolve(recipes[0], layouts[0], report.world_size)
    b = swift.resolve(recipes[1], layouts[1], report.world_size, model)
    for name in EFFECTS:
        if name in a and name in b and _applies(name, a, b, model):
            _compare(name, a, b, report, doubt=None if model else _doubt_without_config(name, recipes))
    _compare_configs(configs, recipes, report)
    report.findings.sort(key=lambda finding: (finding.step, PHASES.index(finding.phase)))
    if world_size is None:
        report.warnings.append(f"the world size is taken as {report.world_size}, the least that fits; set --world-size")
    report.warnings += _warnings(a, b, recipes, layouts)
    for recipe in recipes:
        _account_for_keys(recipe, report)
    return report


def _world_size(recipes: tuple[Recipe, Recipe], layouts: tuple[Layout, Layout], given: int | None) -> int:
    for recipe, layout in zip(recipes, layouts, strict=True):
        if given and given % layout.smallest_world:
            raise AlignError(f"{recipe.path}: {layout} needs a multiple of {layout.smallest_world} ranks, not {given}")
    return given or math.lcm(*(layout.smallest_world for layout in layouts))


def _applies(name: str, a: Settings, b: Settings, model: Config) -> bool:
    """False for a setting that cannot matter, given the others and the model."""
    precisions = {a["precision"].value, b["precision"].value}
    return {
        "float32_gradients": "float32" not in precisions,
        "loss_gradient_dtype": precisions == {"float32"},
        "padding_free": max(a["micro_batch_size"].value, b["micro_batch_size"].value) > 1,
        "mtp_loss_weight": bool(a["mtp_layers"].value and b["mtp_layers"].value),
        "router_bias_rate": not model or model_config.has_router_bias(model),
        "indexer_loss_weight": not model or model_config.has_indexer(model),
    }.get(name, True)


def _doubt_without_config(name: str, recipes: tuple[Recipe, Recipe]) -> str | None:
    """Two defaults differ that matter only to some models. A recipe that sets one shows that this is such a model."""
    key, part = {
        "router_bias_rate": ("moe_router_bias_update_rate", "routers with a selection bias"),
        "indexer_loss_weight": ("dsa_indexer_loss_coeff", "an indexer"),
    }.get(name, (None, None))
    return f"it matters if the model has {part}" if key and all(key not in r.given for r in recipes) else None


def _compare(name: str, a: Settings, b: Settings, report: Report, doubt: str | None) -> None:
    values = {"paddle": a[name], "swift": b[name]}
    if unknown := [f"{side} ({value.source})" for side, value in values.items() if value.value is None]:
        report.not_compared.append(f"{name}: only a run can tell it for {' and '.join(unknown)}")
    elif a[name].value == b[name].value:
        report.equal[name] = a[name].value
    elif doubt:
        report.not_compared.append(f"{name}: the defaults differ, {a[name].value} against {b[name].value}; {doubt}")
    else:
        effect = EFFECTS[name]
        report.findings.append(Difference(first_step(name, a, b), effect.phase, name, effect.cause, values))


def _compare_configs(configs: tuple[Config, Config], recipes: tuple[Recipe, Recipe], report: Report) -> None:
    if all(configs):
        report.findings += model_config.unequal_keys(*configs)
    else:
        lacking = " or ".join(str(recipe.path) for recipe, config in zip(recipes, configs, strict=True) if not config)
        report.not_compared.append(f"config.json: not found for {lacking}; pass --config")
    report.findings += model_config.read_differently(configs[1] or configs[0], recipes[1])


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
        yield "both sides shuffle, each by its own generator, so they see different batches: turn shuffling off"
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


def _account_for_keys(recipe: Recipe, report: Report) -> None:
    for key in recipe.given:
        if key in recipe.read:
            continue
        label = f"{recipe.stack}: {recipe.spelling(key)}"
        if _HARMLESS.fullmatch(key):
            report.ignored.append(label)
        else:
            # Most unknown keys are real ones, so only a very near miss is called a slip.
            near = difflib.get_close_matches(key, recipe.defaults.keys() - recipe.given.keys(), cutoff=0.9)
            report.not_compared.append(label + did_you_mean(key, near))
