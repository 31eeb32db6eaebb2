"""A case resolved into what each side is to do. Whatever cannot work is refused here, before anything starts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from alignment.capture.selection import Selection
from alignment.case.batches import write_batches
from alignment.case.layout import layout_problems, pad_multiple
from alignment.case.load import LoadedCase
from alignment.case.model_source import ModelSource, check_weights, link_checkpoint, model_source, override_config
from alignment.case.schema import Case, Side
from alignment.case.selection import selection_of
from alignment.errors import AlignError
from alignment.reference.architecture import Architecture
from alignment.spec.backends import BACKENDS
from alignment.spec.job import Parallel, Recipe
from alignment.validation import validate

_SHARED_TRAIN_KEYS = ("steps", "microbatches", "micro_batch_size")


@dataclass(frozen=True)
class SidePlan:
    name: str
    side: Side
    backend: str
    model: Architecture
    recipe: Recipe
    parallel: Parallel
    selection: Selection
    use_accuracy_compatible: bool
    deterministic_mode: bool


@dataclass(frozen=True)
class Plan:
    loaded: LoadedCase
    source: ModelSource
    sides: dict[str, SidePlan]  # the reference first
    pad_multiple: int

    @property
    def case(self) -> Case:
        return self.loaded.case

    def write_inputs(self, folder: Path) -> dict[str, str]:
        """Write the checkpoint views and batches. Returns the checkpoint tensors that are skipped, with reasons."""
        weights = self.source.write_weights(folder / "weights")
        skipped: dict[str, str] = {}
        for name, side in self.sides.items():
            skipped |= check_weights(side.model, weights)
            link_checkpoint(weights, side.model.config, folder / f"checkpoint.{name}")
        train = self.case.train
        vocab = min(side.model.size("vocab_size") for side in self.sides.values())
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
    source = model_source(case.model, loaded.path)
    multiple = case_padding(case)
    sides = {name: _plan_side(loaded, name, source, multiple) for name in case.sides}
    for side in sides.values():
        if side.side.command:
            continue
        if problems := [*_backend_problems(side, case), *layout_problems(side.parallel, side.model, side.recipe)]:
            raise AlignError(f"{loaded.path}: side {side.name} cannot run: " + "; ".join(problems))
    return Plan(loaded, source, sides, multiple)


def _plan_side(loaded: LoadedCase, name: str, source: ModelSource, multiple: int) -> SidePlan:
    case, where = loaded.case, loaded.path
    side = case.sides[name]
    model = Architecture(override_config(source.config, side.model, where, f"sides.{name}.model."), where)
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
    stock_padding = side.backend == "megatron" and not accurate
    padding = train.pad_multiple or (None if stock_padding else multiple)
    recipe = dataclasses.replace(train, pad_multiple=padding)
    selection = selection_of(loaded, model, recipe)
    return SidePlan(name, side, side.backend or "", model, recipe, side.parallel, selection, accurate, deterministic)


def _backend_problems(side: SidePlan, case: Case) -> Iterator[str]:
    backend, name = BACKENDS[side.backend], side.backend
    if side.model.model_type not in backend.model_types:
        yield f"backend {name} builds {', '.join(backend.model_types)}, not {side.model.model_type}"
    if unsupported := backend.unsupported(side.parallel):
        yield f"backend {name} does not support {', '.join(unsupported)}"
    if case.precision not in backend.precisions:
        yield f"backend {name} does not run in {case.precision}"
    if not backend.extra_losses and (side.model.mtp_layers or side.recipe.indexer_loss_weight):
        remedy = "--set model.num_nextn_predict_layers=0 --set train.indexer_loss_weight=0"
        yield f"backend {name} has neither MTP nor the indexer loss; use {remedy}"
    # numpy takes 32 bits. Megatron needs a positive seed, and adds 1009 to it for each pipeline stage.
    lowest, highest = (1, 2**32 - 1 - 1009 * (side.parallel.pp - 1)) if name == "megatron" else (0, 2**32 - 1)
    if not lowest <= side.recipe.seed <= highest:
        key = f"sides.{side.name}.train.seed" if "seed" in side.side.train else "train.seed"
        yield f"backend {name} needs a {key} from {lowest} to {highest}, not {side.recipe.seed}"
    if side.recipe.recompute and not backend.recompute:
        yield f"backend {name} does not recompute activations; set train.recompute on the other side only"
