"""What one run of one side is told."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Callable
from pathlib import Path

from alignment.case.plan import Plan
from alignment.spec.job import Job


def job_of(plan: Plan, name: str, inputs: Path, out: Path, device: str) -> Job:
    side = plan.sides[name]
    return Job(
        side=name,
        backend=side.backend,
        run=uuid.uuid4().hex,
        checkpoint=str(inputs / f"checkpoint.{name}"),
        batches=str(inputs / "batches.npz"),
        out=str(out),
        precision=plan.case.precision,
        device=device,
        recipe=side.recipe,
        parallel=side.parallel,
        selection=side.selection,
        use_accuracy_compatible=side.use_accuracy_compatible,
        deterministic_mode=side.deterministic_mode,
        options=side.side.options,
        patch=side.side.patch,
    )


def wanted(plan: Plan, name: str) -> Callable[[int, str, str], bool]:
    side = plan.sides[name]
    return (side.selection if side.backend else dataclasses.replace(side.selection, taps=None)).wants
