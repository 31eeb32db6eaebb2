"""What a case asks each side to capture."""

from __future__ import annotations

from fnmatch import fnmatchcase

from alignment.case.load import LoadedCase
from alignment.case.model_source import ModelSource
from alignment.errors import AlignError
from alignment.pairing.words import ancestors
from alignment.spec.capture import Selection
from alignment.spec.job import Recipe

# Taps that no tensor of a checkpoint is named after: by themselves, and inside some module.
_OUTSIDE = ("lm_head", "loss.per_token", "mtp_loss.per_token")
_INSIDE = ("q_rope", "k_rope", "embed_tokens", "shared_head.head")


def selection_of(loaded: LoadedCase, source: ModelSource | None, recipe: Recipe) -> Selection:
    capture, last = loaded.case.capture, recipe.steps
    chosen = range(1, last + 1) if capture.steps == "all" else capture.steps or (1, 2, 3, last)
    steps = tuple(sorted({step for step in chosen if step <= last}))
    if not steps or capture.steps == ():
        raise AlignError(f"{loaded.path}: capture.steps names none of the {last} steps that run")
    selection = Selection(steps, capture.include, capture.exclude)
    has_own_names = any(side.command for side in loaded.case.sides.values())
    if source and not has_own_names and selection != Selection(steps):
        _require_matches(selection, set(source.tensors()), loaded)
    return selection


def _require_matches(selection: Selection, tensors: set[str], loaded: LoadedCase) -> None:
    modules = {module for name in tensors for module in ancestors(name)}
    names = [*tensors, *modules, *_OUTSIDE, *(f"{module}.{tap}" for module in modules for tap in _INSIDE)]
    for pattern in selection.include:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise AlignError(f"{loaded.path}: capture.include {pattern!r} matches no module or parameter")
    if not any(map(selection.has_name, names)):
        raise AlignError(f"{loaded.path}: capture.exclude leaves no module or parameter")
