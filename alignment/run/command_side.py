"""A side that is the user's own training command, run under capture."""

from __future__ import annotations

import dataclasses
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import PositiveInt

from alignment.case.plan import Plan
from alignment.case.schema import Patterns
from alignment.dump.keys import PARAMETER_KINDS
from alignment.dump.model import Dump
from alignment.errors import AlignError
from alignment.launch.capturing import capture_environment, finish_capture
from alignment.launch.prepare import PreparedSide
from alignment.launch.workers import run_command
from alignment.pairing.name_maps import BUNDLED
from alignment.spec.capture import CaptureOptions
from alignment.spec.job import Job
from alignment.validation import Strict, validate


class CommandOptions(Strict):
    """The `options` of a side that is a command; `align capture` has the same."""

    te_off: bool = False
    pad_multiple: PositiveInt | None = None
    names: Patterns = ()


def run_captured(
    plan: Plan, job: Job, side: PreparedSide, on_progress: Callable[[str], None], cancel: threading.Event
) -> Dump:
    """The command runs in the case file's folder, and is told its inputs by placeholders and by variables."""
    folder, selection, home = Path(job.out).parent, job.selection, plan.loaded.path.parent
    chosen = validate(CommandOptions, job.options, plan.loaded.path, f"sides.{job.side}.options.")
    given = {
        "python": side.python,
        "checkpoint": job.checkpoint,
        "batches": job.batches,
        "steps": str(job.recipe.steps),
        "dtype": "float32" if job.lifted else job.precision,
        "workdir": str(folder),
    }
    placeholder = re.compile(r"\{(" + "|".join(given) + r")\}")
    argv = [placeholder.sub(lambda found: given[found[1]], word) for word in plan.case.sides[job.side].command or ()]
    options = CaptureOptions(
        out=job.out,
        run=job.run,
        side=job.side,
        steps=selection.steps,
        last_step=job.recipe.steps,
        include=selection.include,
        exclude=selection.exclude,
        lift=job.lifted,
        isolate=job.reference,
        te_off=chosen.te_off,
        pad_multiple=chosen.pad_multiple,
        names=tuple(name if name in BUNDLED else str(home / name) for name in chosen.names),
    )
    with capture_environment(options, side.environment.values()) as variables:
        variables |= {f"ALIGN_{name.upper()}": value for name, value in given.items()}
        timeout, logs = plan.case.timeout, folder / "logs"
        run_command(side, argv, variables, logs, timeout=timeout, on_progress=on_progress, cancel=cancel, cwd=home)
    dump = finish_capture(options)
    _require_steps(dump, job)
    return dump


def _require_steps(dump: Dump, job: Job) -> None:
    kinds = {(key.step, key.kind) for key in dump.tensors}
    for step in range(1, job.recipe.steps + 1):
        if step not in dump.steps:
            raise AlignError(f"side {job.side}: its command trained {step - 1} of the case's {job.recipe.steps} steps")
        for kind in ("grad", "updated") if job.selection.has_step(step) else ():
            if (step, kind) not in kinds:
                raise AlignError(f"side {job.side}: no `{kind}` tensor was captured in step {step}")


class CommonTaps:
    """Nobody can say beforehand which taps a user's trainer has, so the sides are compared on those that both do.

    Parameters are never left out.
    """

    def __init__(self, first: Sequence[Dump]) -> None:
        a, b = ({key[2:] for key in dump.tensors if key.kind not in PARAMETER_KINDS} for dump in first)
        self._one_sided = a ^ b

    def narrow(self, dump: Dump) -> Dump:
        kept = {key: tensor for key, tensor in dump.tensors.items() if key[2:] not in self._one_sided}
        return dataclasses.replace(dump, tensors=kept)

    @property
    def warnings(self) -> list[str]:
        names = sorted({name for _, name in self._one_sided})
        more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
        return [f"captured on one side only, and not compared: {', '.join(names[:8])}{more}"] if names else []
