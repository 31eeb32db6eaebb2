"""Sides that are a trainer's own recipe: what the rest of the case takes from those files."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.case.schema import Case, Side
from alignment.errors import AlignError
from alignment.recipes import model_config, paddle, swift
from alignment.recipes.check import least_world_size
from alignment.recipes.layout import Layout
from alignment.recipes.recipe import Recipe, Settings, same
from alignment.spec.job import Parallel

BACKEND_OF = {"swift": "swift_sft", "paddle": "paddleformers_cli"}
MODEL_KEY = {"swift": "model", "paddle": "model_name_or_path"}

_MOST_RANKS = 8  # a larger layout runs in one process
_LAUNCH = re.compile(r"NPROC_PER_NODE|NNODES|NODE_RANK|MASTER_\w+|\w+_VISIBLE_DEVICES")  # the launcher sets its own
_SECRET = re.compile(r"(hub|swanlab|wandb)_\w*(token|key|secret|url|password)")  # a run's folder gets shared
_OWN_STAGES = (
    "pipeline_model_parallel_layout",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
)
_FROM_THE_RECIPE = {"microbatches", "micro_batch_size"}


@dataclass(frozen=True)
class RecipeSide:
    recipe: Recipe
    settings: Settings  # on the number of ranks that it is written for

    @property
    def keys(self) -> dict[str, Any]:
        return {key: value for key, value in self.recipe.raw.items() if key != "ENV" and not _SECRET.fullmatch(key)}

    @property
    def has_equal_stages(self) -> bool:
        return not any(self.recipe.given.get(key) for key in _OWN_STAGES)

    @property
    def model(self) -> str | None:
        name: str | None = self.recipe.get(MODEL_KEY[self.recipe.stack], str)
        return name


def bind(case: Case, where: Path) -> tuple[Case, dict[str, RecipeSide]]:
    """The case with what its recipes determine filled in, and those recipes."""
    recipes = {name: _read(side, where) for name, side in case.sides.items() if side.recipe}
    if not recipes:
        if case.world_size:
            raise AlignError(f"{where}: world_size has no effect on a case without a recipe; use a side's `parallel`")
        return case, {}
    _refuse_unused_keys(case, where)
    world_size = least_world_size(list(recipes.values()), case.world_size or _stated_world_size(recipes))
    bound = {name: RecipeSide(recipe, _settings(recipe, world_size)) for name, recipe in recipes.items()}
    train = _train(case, bound, where)
    filled = {name: _side(case, case.sides[name], recipe, train["microbatches"]) for name, recipe in recipes.items()}
    update = {"sides": case.sides | filled, "train": dataclasses.replace(case.train, **train), "world_size": world_size}
    if "precision" not in case.model_fields_set:
        precisions = {each.settings["precision"].value for each in bound.values()} - {None}
        update["precision"] = precisions.pop() if precisions in ({"bfloat16"}, {"float32"}) else "lifted"
    return case.model_copy(update=update), bound


def _read(side: Side, where: Path) -> Recipe:
    path = Path(side.recipe or "")
    recipe = Recipe(path, options=side.options, folders=[where.parent, path.parent, Path.cwd()])
    if reason := next(_unsupported(recipe), None):
        raise AlignError(f"{path}: {reason}")
    return recipe


def _unsupported(recipe: Recipe) -> Iterator[str]:
    given = recipe.given
    if recipe.stack == "swift":
        if given.get("rlhf_type") or given.get("task_type", "causal_lm") != "causal_lm":
            yield "only the fine-tuning of a causal language model can be run; use `align capture` for this recipe"
        if (tuner := given.get("tuner_type", "full")) not in ("full", "lora"):
            yield f"tuner_type: {tuner} cannot be run; only full and lora can"
        return
    if str(given.get("stage", "SFT")) not in ("SFT", "PT") or given.get("dataset_type") == "pretrain":
        yield "only the stages SFT and PT on text can be run; use `align capture` for this recipe"
    if not paddle.is_for_cli(recipe):
        yield "has none of the keys of paddleformers-cli, such as `stage`; use `align capture` for your own script"
    if not same(given.get("do_train"), True) or same(given.get("make_offline_data"), True):
        yield "trains nothing; it needs `do_train: true`, and no make_offline_data"


def _refuse_unused_keys(case: Case, where: Path) -> None:
    if "data" in case.model_fields_set:
        raise AlignError(f"{where}: `data` has no effect, because the batches come from the recipe's own data")
    only_recipes = all(side.recipe for side in case.sides.values())
    if only_recipes and (unused := sorted(case.train.changed().keys() - {"steps", "pad_multiple", "resume_after"})):
        raise AlignError(f"{where}: train.{unused[0]} has no effect on a recipe; set its key in the side's `options`")


def _stated_world_size(recipes: dict[str, Recipe]) -> int | None:
    for recipe in recipes.values():
        ranks, nodes = (str(recipe.given.get(f"ENV.{name}", 1)) for name in ("NPROC_PER_NODE", "NNODES"))
        if "ENV.NPROC_PER_NODE" in recipe.given and ranks.isdecimal() and nodes.isdecimal():
            return int(ranks) * int(nodes)
    return None


def _settings(recipe: Recipe, world_size: int) -> Settings:
    resolve = swift.resolve if recipe.stack == "swift" else paddle.resolve
    return resolve(recipe, Layout.of(recipe), world_size, model_config.find_config(recipe, None))


def _train(case: Case, bound: dict[str, RecipeSide], where: Path) -> dict[str, Any]:
    """Both sides take the first recipe's batches."""
    first = next(iter(bound.values()))
    rows, total = (first.settings[name].value for name in ("micro_batch_size", "global_batch_size"))
    train = {"micro_batch_size": rows, "microbatches": total // rows}
    for key in _FROM_THE_RECIPE & case.train.changed().keys():
        if getattr(case.train, key) != train[key]:
            raise AlignError(f"{where}: train.{key} must be {train[key]}, as in {first.recipe.path}; leave it out")
    lengths = [each.settings["steps"].value for each in bound.values()]
    return train | {"steps": min([case.train.steps, *filter(None, lengths)])}


def _side(case: Case, side: Side, recipe: Recipe, microbatches: int) -> Side:
    variables = {key.removeprefix("ENV."): value for key, value in recipe.given.items() if key.startswith("ENV.")}
    variables = {name: str(value) for name, value in variables.items() if not _LAUNCH.fullmatch(name)}
    update: dict[str, Any] = {"backend": BACKEND_OF[recipe.stack], "env": variables | side.env}
    if side.use_accuracy_compatible is None and "use_accuracy_compatible" not in case.model_fields_set:
        update["use_accuracy_compatible"] = bool(recipe.get("use_accuracy_compatible", bool))
    if recipe.stack == "swift":
        layout = Layout.of(recipe)
        vpp = max(recipe.get("virtual_pipeline_model_parallel_size", int) or 1, 1) if layout.pp > 1 else 1
        parallel = Parallel(tp=layout.tp, sp=layout.sp, ep=layout.ep, pp=layout.pp, vpp=vpp, cp=layout.cp)
        if parallel.world_size <= _MOST_RANKS and not microbatches % parallel.dp:
            update["parallel"] = parallel
    return side.model_copy(update=update)
