"""What a case asks each side to capture."""

from __future__ import annotations

from fnmatch import fnmatchcase

from alignment.capture.selection import Selection
from alignment.case.load import LoadedCase
from alignment.case.taps import taps_of
from alignment.errors import AlignError
from alignment.reference.architecture import FAMILIES, Architecture
from alignment.spec.job import Recipe
from alignment.spec.model import ModelConfig


def selection_of(loaded: LoadedCase, model: ModelConfig | None, recipe: Recipe) -> Selection:
    capture, last = loaded.case.capture, recipe.steps
    chosen = range(1, last + 1) if capture.steps == "all" else capture.steps or (1, 2, 3, last)
    steps = tuple(sorted({step for step in chosen if step <= last}))
    if not steps or capture.steps == ():
        raise AlignError(f"{loaded.path}: capture.steps names none of the {last} steps that run")
    if model is None or model.model_type not in FAMILIES:
        return Selection(steps, capture.include, capture.exclude, ())
    model = Architecture(model.config, loaded.path)
    taps = tuple(taps_of(model, indexer_loss=recipe.indexer_loss_weight > 0))
    names = [*(tap.name for tap in taps), *model.tensors()]
    for pattern in capture.include:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise AlignError(f"{loaded.path}: capture.include {pattern!r} matches no module or parameter")
    selection = Selection(steps, capture.include, capture.exclude, taps)
    if not any(map(selection.has_name, names)):
        raise AlignError(f"{loaded.path}: capture.exclude leaves no module or parameter")
    return selection
