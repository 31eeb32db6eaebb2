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
    resumed = _resumed_steps(loaded)
    chosen = range(1, last + 1) if capture.steps == "all" else capture.steps or (1, 2, 3, last)
    steps = tuple(sorted({step for step in chosen if step <= last}))
    if not steps or capture.steps == ():
        raise AlignError(f"{loaded.path}: capture.steps names none of the {last} steps that run")
    steps = tuple(sorted({*steps, *resumed, *(step - 1 for step in resumed)}))
    selection = Selection(steps, capture.include, capture.exclude, resumed)
    has_own_names = any(side.command for side in loaded.case.sides.values())
    if source and not has_own_names and selection != Selection(steps, state_steps=resumed):
        _require_matches(selection, set(source.tensors()), loaded)
    return selection


def _resumed_steps(loaded: LoadedCase) -> tuple[int, ...]:
    """The first step after each side's resume. Both sides capture it, and the step before it."""
    case, steps = loaded.case, set()
    for name, side in case.sides.items():
        after = side.train.get("resume_after", case.train.resume_after)
        key = f"sides.{name}.train.resume_after" if "resume_after" in side.train else "train.resume_after"
        if type(after) is not int or after < 1:  # the side's own plan says what is wrong with it
            continue
        if side.command:
            raise AlignError(
                f"{loaded.path}: {key}: side {name} is a command, which align cannot make save and load; "
                "set sides.NAME.train.resume_after for the other side, or run the resumed command under `align capture`"
            )
        if after >= case.train.steps:
            raise AlignError(
                f"{loaded.path}: {key} is {after}, so none of the {case.train.steps} steps would follow it"
            )
        steps.add(after + 1)
    return tuple(sorted(steps))


def _require_matches(selection: Selection, tensors: set[str], loaded: LoadedCase) -> None:
    modules = {module for name in tensors for module in ancestors(name)}
    names = [*tensors, *modules, *_OUTSIDE, *(f"{module}.{tap}" for module in modules for tap in _INSIDE)]
    for pattern in selection.include:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise AlignError(f"{loaded.path}: capture.include {pattern!r} matches no module or parameter")
    if not any(map(selection.has_name, names)):
        raise AlignError(f"{loaded.path}: capture.exclude leaves no module or parameter")
