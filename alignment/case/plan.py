"""A case resolved into what each side is to do. Whatever cannot work is refused here, before anything starts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from alignment.case.batches import write_batches
from alignment.case.features import idle_keys
from alignment.case.layout import layout_problems, pad_multiple, pipeline_problems
from alignment.case.load import LoadedCase
from alignment.case.model_source import (
    ModelSource,
    check_weights,
    copy_small_files,
    link_checkpoint,
    model_source,
    recipe_model,
)
from alignment.case.schema import Case, Side
from alignment.case.selection import selection_of
from alignment.errors import AlignError
from alignment.recipes.datasets import require_files
from alignment.reference.architecture import FAMILIES, Architecture
from alignment.spec.backends import BACKENDS
from alignment.spec.capture import Selection
from alignment.spec.job import Parallel, Recipe
from alignment.spec.model import ModelConfig
from alignment.validation import validate

DEFAULT_VOCABULARY = 256  # of the batches of a case that has no model

_SHARED_TRAIN_KEYS = ("steps", "microbatches", "micro_batch_size")


@dataclass(frozen=True)
class SidePlan:
    name: str
    side: Side
    backend: str
    model: ModelConfig | None  # an `Architecture` on the `paddle` backend; None if the case has no model
    recipe: Recipe
    parallel: Parallel
    selection: Selection
    use_accuracy_compatible: bool
    deterministic_mode: bool
    source: ModelSource | None = None  # the case's model, or else the one that its recipe names
    files: Path | None = None  # the folder that its recipe names, which has the tokenizer

    def checkpoint(self, inputs: Path) -> Path:
        """Its view of the model. ms-swift tells some models by their folder's name, so that is kept."""
        return inputs / f"checkpoint.{self.name}" / (self.files.name if self.files else "")


@dataclass(frozen=True)
class Plan:
    loaded: LoadedCase
    source: ModelSource | None  # None if the case has no model
    sides: dict[str, SidePlan]  # the reference first
    pad_multiple: int

    @property
    def case(self) -> Case:
        return self.loaded.case

    def write_inputs(self, folder: Path) -> dict[str, str]:
        """Write the checkpoint views and batches. Returns the checkpoint tensors that are skipped, with reasons."""
        source, train = self.source, self.case.train
        weights = source.write_weights(folder / "weights") if source else None
        models = {name: side.model for name, side in self.sides.items() if side.model}
        skipped: dict[str, str] = {}
        for name, model in models.items():
            side = self.sides[name]
            assert side.source
            own = weights or side.source.write_weights(folder / "weights")
            if isinstance(model, Architecture):  # a library's model is checked by its driver, as it loads
                check_weights(model, own)
            skipped |= {tensor: reason for tensor in side.source.tensors() if (reason := model.why_skipped(tensor))}
            link_checkpoint(own, model.config, side.checkpoint(folder))
            if side.files:
                copy_small_files(side.files, side.checkpoint(folder))
        if self.loaded.recipes:  # their batches are drawn by the trainers themselves
            return skipped
        vocab = min((model.vocab for model in models.values() if model.vocab), default=DEFAULT_VOCABULARY)
        vocab -= source.spare_ids if source else 0
        shape = (train.steps, train.microbatches, train.micro_batch_size)
        try:
            write_batches(self.case.data, shape, vocab, weights, folder / "batches.npz")
        except MemoryError:
            raise AlignError(f"{self.loaded.path}: the batches do not fit in memory; lower data.length") from None
        return skipped


def case_padding(case: Case) -> int:
    layouts = [side.parallel for side in case.sides.values()]
    return case.train.pad_multiple or math.lcm(*map(pad_multiple, layouts))


def make_plan(loaded: LoadedCase) -> Plan:
    case = loaded.case
    source = model_source(case, loaded.path)
    multiple = case_padding(case)
    sides = {name: _plan_side(loaded, name, source, multiple) for name in case.sides}
    for side in sides.values():
        if problems := problems_of(side, loaded):
            raise AlignError(f"{loaded.path}: side {side.name} cannot run: " + "; ".join(problems))
    return Plan(loaded, source, sides, multiple)


def problems_of(side: SidePlan, loaded: LoadedCase) -> list[str]:
    """Each reason why the side cannot run as planned."""
    if side.side.command:
        return []
    assert side.model
    if own := loaded.recipes.get(side.name):
        if side.recipe.resume_after and "resume_after" not in BACKENDS[side.backend].features:
            other = next(name for name in loaded.case.sides if name != side.name)
            hint = f"to resume only the other side, set sides.{other}.train.resume_after"
            return [f"`{BACKENDS[side.backend].workflow}` does not support train.resume_after; {hint}"]
        is_checked = side.parallel.vpp > 1 and own.has_equal_stages
        return list(pipeline_problems(side.parallel, side.model, side.recipe)) if is_checked else []
    layout = layout_problems(side.parallel, side.model, side.recipe)
    idle = idle_keys(side.recipe, side.model, side.source.tensors() if side.source else ())
    return [*_backend_problems(side, side.model, loaded.case), *_optimizer_problems(side), *layout, *idle]


def _plan_side(loaded: LoadedCase, name: str, source: ModelSource | None, multiple: int) -> SidePlan:
    case, where = loaded.case, loaded.path
    side = case.sides[name]
    files = None
    if own := loaded.recipes.get(name):
        require_files(own.recipe)
        if not (own.model or source):
            raise AlignError(f"{own.recipe.path}: names no model, and the case has none")
        if not source or (own.model and Path(own.model).is_dir()):
            named = recipe_model(own.model or "", f"{own.recipe.path}: the model")
            source, files = source or named, named.folder
    model = _side_model(side, name, source, where)
    train = validate(Recipe, vars(case.train) | side.train, where, f"sides.{name}.train.")
    for key in _SHARED_TRAIN_KEYS:
        if getattr(train, key) != getattr(case.train, key):
            raise AlignError(f"{where}: sides.{name}.train.{key}: both sides read the same batches; set train.{key}")
    if side.patch and not Path(side.patch).is_file():
        raise AlignError(f"{side.patch}: no such file (sides.{name}.patch)")
    accurate, deterministic = (
        getattr(case if getattr(side, key) is None else side, key)
        for key in ("use_accuracy_compatible", "deterministic_mode")
    )
    stock_padding = side.backend == "megatron" and not accurate and not loaded.recipes
    padding = train.pad_multiple or (None if stock_padding else multiple)
    recipe = dataclasses.replace(train, pad_multiple=padding)
    selection = selection_of(loaded, source, recipe)
    return SidePlan(
        name, side, side.backend or "", model, recipe, side.parallel, selection, accurate, deterministic, source, files
    )


def _side_model(side: Side, name: str, source: ModelSource | None, where: Path) -> ModelConfig | None:
    if source is None:
        uses = {
            f"is the backend {side.backend}": side.backend,
            "overrides keys of the model": side.model,
            "has {checkpoint} in its command": any("{checkpoint}" in word for word in side.command or ()),
        }
        if use := next((use for use, present in uses.items() if present), None):
            raise AlignError(f"{where}: missing key model, which is needed because side {name} {use}")
        return None
    config = source.config_with(side.model, f"sides.{name}.model.")
    if side.backend != "paddle":
        return ModelConfig(config, where)
    if (model_type := config.get("model_type")) not in FAMILIES:
        raise AlignError(
            f"{where}: side {name} cannot run: backend paddle is this project's reference model, which builds"
            f" {', '.join(FAMILIES)}, not {model_type}; the backend paddleformers builds what that library has"
        )
    return Architecture(config, where)


def _optimizer_problems(side: SidePlan) -> Iterator[str]:
    parallel, only_sharded = side.parallel, Parallel(dp=side.parallel.dp, sharded_optimizer=True)
    if side.side.optimizer and BACKENDS[side.backend].framework != "paddle":
        yield f"backend {side.backend} has its own optimizer; the key `optimizer` is for paddle and paddleformers"
    elif side.side.optimizer == "paddle" and parallel.world_size > 1 and parallel != only_sharded:
        yield (
            f"`optimizer: paddle` runs on one rank, and this layout has {parallel.world_size}; "
            "it also runs with `dp` and `sharded_optimizer` alone"
        )
    if parallel.sharded_optimizer and parallel.dp == 1 and side.backend != "megatron":  # its own runs on one rank too
        yield "sharded_optimizer needs ranks to shard over; set `dp` to 2 or more"


def _backend_problems(side: SidePlan, model: ModelConfig, case: Case) -> Iterator[str]:
    backend, name = BACKENDS[side.backend], side.backend
    if unsupported := backend.unsupported(side.parallel):
        yield f"backend {name} does not support {', '.join(unsupported)}"
    if case.precision not in backend.precisions:
        yield f"backend {name} does not run in {case.precision}"
    if not backend.extra_losses and (model.mtp_layers or side.recipe.indexer_loss_weight):
        remedy = (
            f"--set model.{model.key('mtp_layers') or 'num_nextn_predict_layers'}=0 --set train.indexer_loss_weight=0"
        )
        yield f"backend {name} has neither MTP nor the indexer loss; use {remedy}"
    # numpy takes 32 bits. Megatron needs a positive seed, and adds 1009 to it for each pipeline stage.
    lowest, highest = (1, 2**32 - 1 - 1009 * (side.parallel.pp - 1)) if name == "megatron" else (0, 2**32 - 1)
    if not lowest <= side.recipe.seed <= highest:
        key = f"sides.{side.name}.train.seed" if "seed" in side.side.train else "train.seed"
        yield f"backend {name} needs a {key} from {lowest} to {highest}, not {side.recipe.seed}"
    if side.recipe.lora and name == "paddle" and side.parallel.tp > 1:
        yield "train.lora needs tp: 1 on the backend paddle, whose parallel linears PaddleFormers' LoRA cannot replace"
    for feature in backend.lacks(side.recipe):
        able = [other for other, each in BACKENDS.items() if feature in each.features and not each.workflow]
        yield f"backend {name} does not support train.{feature}, which is for {', '.join(able)}"
