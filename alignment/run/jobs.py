"""What one run of one side is told."""

from __future__ import annotations

import dataclasses
import uuid
from pathlib import Path
from typing import Any

from alignment.case.plan import Plan
from alignment.errors import AlignError, did_you_mean
from alignment.pairing.name_maps import BUNDLED
from alignment.spec.capture import CaptureOptions
from alignment.spec.job import Job
from alignment.validation import validate

_COMMAND_OPTIONS = ("te_off", "pad_multiple", "names")


def job_of(plan: Plan, name: str, inputs: Path, out: Path, device: str) -> Job:
    side, precision = plan.sides[name], plan.case.precision
    own = plan.loaded.recipes.get(name)
    packs = side.recipe.packing and not own  # a recipe's own keys decide
    options = {"options": own.keys if own else side.side.options, "keep_bits": False, "packed": packs}
    return Job(
        **dataclasses.asdict(side.selection),
        **(_command_options(plan, name) if side.side.command else options),
        side=name,
        backend=side.backend,
        run=uuid.uuid4().hex,
        checkpoint=str(side.checkpoint(inputs)) if side.model else "",
        batches=str(inputs / "batches.npz"),
        out=str(out),
        last_step=side.recipe.steps,
        lift=precision == "lifted",
        dtype="float32" if precision == "lifted" else precision,
        device=device,
        recipe=side.recipe,
        parallel=side.parallel,
        use_accuracy_compatible=side.use_accuracy_compatible,
        deterministic_mode=side.deterministic_mode,
        optimizer=side.side.optimizer or "reference",
        patch=side.side.patch,
    )


def _command_options(plan: Plan, name: str) -> dict[str, Any]:
    """A command's `options` are flags of `align capture`."""
    given, where, prefix = dict(plan.sides[name].side.options), plan.loaded.path, f"sides.{name}.options."
    if unknown := [key for key in given if key not in _COMMAND_OPTIONS]:
        raise AlignError(f"{where}: unknown key {prefix}{unknown[0]}{did_you_mean(unknown[0], _COMMAND_OPTIONS)}")
    if isinstance(given.get("names"), str):
        given["names"] = [given["names"]]
    chosen = validate(CaptureOptions, given | {"out": ""}, where, prefix)
    names = tuple(each if each in BUNDLED else str(where.parent / each) for each in chosen.names)
    return {"te_off": chosen.te_off, "pad_multiple": chosen.pad_multiple, "names": names}
