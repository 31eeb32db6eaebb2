"""A case resolved into what each side is to do. Whatever cannot work is refused here, before anything starts."""

from __future__ import annotations

import dataclasses
import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from alignment.backends.architecture import Architecture
from alignment.backends.job import Job, Parallel, Recipe
from alignment.backends.registry import BACKENDS
from alignment.capture.selection import Selection
from alignment.case.batches import write_batches
from alignment.case.layout import layout_problems, pad_multiple, resolve_layout
from alignment.case.load import LoadedCase
from alignment.case.model_source import ModelSource, check_weights, link_checkpoint, model_source, override_config
from alignment.case.schema import Case, Side, Train
from alignment.case.taps import taps_of
from alignment.errors import AlignError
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

    def wanted(self, name: str) -> Callable[[int, str, str], bool]:
        """Whether a side was asked for a tensor, by step, kind and name. A command has taps of its own."""
        side = self.sides[name]
        return (side.selection if side.backend else dataclasses.replace(side.selection, taps=None)).wants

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

    def job(self, name: str, inputs: Path, out: Path, device: str) -> Job:
        side = self.sides[name]
        return Job(
            side=name,
            backend=side.backend,
            run=uuid.uuid4().hex,
            checkpoint=str(inputs / f"checkpoint.{name}"),
            batches=str(inputs / "batches.npz"),
            out=str(out),
            precision=self.case.precision,
            device=device,
            recipe=side.recipe,
            parallel=side.parallel,
            selection=side.selection,
            use_accuracy_compatible=side.use_accuracy_compatible,
            deterministic_mode=side.deterministic_mode,
            options=side.side.options,
            patch=side.side.patch,
        )


def case_padding(case: Case) -> int:
    layouts = [resolve_layout(side.parallel) for side in case.sides.values()]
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
    train = validate(Train, case.train.model_dump() | side.train, where, f"sides.{name}.train.")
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
    recipe = Recipe(**train.model_dump(exclude={"pad_multiple"}), pad_multiple=padding)
    selection = _selection(loaded, model, recipe)
    layout = resolve_layout(side.parallel)
    return SidePlan(name, side, side.backend or "", model, recipe, layout, selection, accurate, deterministic)


def _selection(loaded: LoadedCase, model: Architecture, recipe: Recipe) -> Selection:
    capture, last = loaded.case.capture, recipe.steps
    chosen = range(1, last + 1) if capture.steps == "all" else capture.steps or (1, 2, 3, last)
    steps = tuple(sorted({step for step in chosen if step <= last}))
    if not steps or capture.steps == ():
        raise AlignError(f"{loaded.path}: capture.steps names none of the {last} steps that run")
    taps = tuple(taps_of(model, indexer_loss=recipe.indexer_loss_weight > 0))
    names = [*(tap.name for tap in taps), *model.tensors()]
    for pattern in capture.include:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise AlignError(f"{loaded.path}: capture.include {pattern!r} matches no module or parameter")
    selection = Selection(steps, capture.include, capture.exclude, taps)
    if not any(map(selection.has_name, names)):
        raise AlignError(f"{loaded.path}: capture.exclude leaves no module or parameter")
    return selection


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
