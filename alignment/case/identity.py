"""What a baseline belongs to: the model, data, recipe and precision, but never the code."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.case.load import load_case
from alignment.case.model_source import ModelSource, model_source
from alignment.case.plan import Plan, case_padding
from alignment.case.schema import Case
from alignment.dump.checkpoint import weight_files
from alignment.dump.digest import digest_of_files
from alignment.errors import AlignError
from alignment.files import read_text

_DIGESTED = ("model", "data", "recipe")
_PART_OF_SECTION = {"model": "model", "data": "data", "train": "recipe", "precision": "precision"}
_NO_PART = ("steps", "pad_multiple", "resume_after")  # of the recipe
_REACH_A_COMMAND = ("microbatches", "micro_batch_size")  # through its batches


@dataclass(frozen=True)
class Written:
    """A case as its file has it, without `--set`."""

    identity: dict[str, str]
    steps: int
    changed: list[str]  # the parts in which `--set` makes it another case


def identity(plan: Plan) -> dict[str, str]:
    return _digests(_parts(plan.case, plan.source, _weights(plan.source)))


def as_written(plan: Plan) -> Written:
    loaded, weights = plan.loaded, _weights(plan.source)
    now = _parts(plan.case, plan.source, weights)
    if not loaded.overrides:
        return Written(_digests(now), plan.case.train.steps, [])
    try:
        case = load_case(loaded.path, backend=loaded.backend).case
        source = plan.source if repr(case.model) == repr(plan.case.model) else model_source(case, loaded.path)
        same_folder = source and plan.source and source.folder and source.folder == plan.source.folder
        before = _parts(case, source, weights if same_folder else _weights(source))
    except AlignError:  # the file works only with its overrides, as when they say where its model is
        keys = [override.partition("=")[0].strip() for override in loaded.overrides]
        sections = {key.partition(".")[0] for key in keys if key != "train.steps"}
        changed = [part for section, part in _PART_OF_SECTION.items() if section in sections]
        return Written(_digests(now), plan.case.train.steps, changed)
    ours, theirs = _in_effect(now, plan.case), _in_effect(before, plan.case)
    return Written(_digests(before), case.train.steps, [name for name in ours if ours[name] != theirs[name]])


def _weights(source: ModelSource | None) -> str | int:
    if source is None:
        return 0
    return digest_of_files(weight_files(source.folder)) if source.folder else source.seed


def _parts(case: Case, source: ModelSource | None, weights: str | int) -> dict[str, Any]:
    """Keys that are at their defaults are left out, so that a key added in a later release makes nothing stale."""
    config = {key: value for key, value in (source.config if source else {}).items() if key != "transformers_version"}
    samples = [line.strip() for line in read_text(Path(case.data.path)).split("\n")] if case.data.path else None
    return {
        "model": [config, weights],
        "data": [list(filter(None, samples)) if samples else case.data.seed, case.data.length],
        "recipe": {key: value for key, value in case.train.changed().items() if key not in _NO_PART},
        "padding": str(case_padding(case)),
        "precision": case.precision,
    }


def _in_effect(parts: dict[str, Any], case: Case) -> dict[str, Any]:
    """Without the keys of the recipe that cannot change this case's numbers."""
    recipe = {key: value for key, value in parts["recipe"].items() if key != "recompute"}
    if all(side.command for side in case.sides.values()):
        recipe = {key: value for key, value in recipe.items() if key in _REACH_A_COMMAND}
    return parts | {"recipe": recipe}


def _digests(parts: dict[str, Any]) -> dict[str, str]:
    texts = {name: json.dumps(parts[name], sort_keys=True) for name in _DIGESTED}
    return parts | {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}
