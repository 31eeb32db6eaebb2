"""What a side's dump must hold. Two sides that both left something out would otherwise agree."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from alignment.dump.keys import MOMENT_KINDS, STEP_COUNT, Key
from alignment.dump.model import Dump
from alignment.errors import AlignError
from alignment.spec.job import Batch, Job


def expected_keys(dump: Dump, job: Job) -> Iterator[Key]:
    """A backend must record the same tensors in every microbatch. A command's loop is unknown, so it need not."""
    per_step = [
        (kind, name)
        for name, facts in dump.parameters.items()
        for kind in ("weight", *["grad"] * (facts.get("role") == "trained"), "updated")
    ]
    per_micro = []
    if job.backend:
        per_step += [("loss", "loss"), ("optimizer", "optimizer.lr")]
        per_micro = [*(("batch", name) for name in Batch._fields), ("output", "loss.per_token")]
        per_micro += {key[2:]: None for key in dump.tensors if key.micro is not None and key.phase == "forward"}
        per_micro = [each for each in per_micro if each != ("loss", "objective")]  # a microbatch may have no label
    trained = [name for name, facts in dump.parameters.items() if facts.get("role") == "trained"]
    state = [STEP_COUNT, *((kind, name) for name in trained for kind in (*MOMENT_KINDS, "master"))]
    for step in job.state_steps if job.backend else ():
        yield from (Key(step, None, kind, name) for kind, name in state if job.wants(step, kind, name))
    for step in range(1, job.recipe.steps + 1):
        yield from (Key(step, None, kind, name) for kind, name in per_step if job.wants(step, kind, name))
        for kind, name in per_micro:
            if job.wants(step, kind, name):
                yield from (Key(step, micro, kind, name) for micro in range(job.recipe.microbatches))


def require_complete(dump: Dump, job: Job) -> None:
    if absent := [step for step in range(1, job.recipe.steps + 1) if step not in dump.steps]:
        raise AlignError(f"side {job.side}: it trained {absent[0] - 1} of the case's {job.recipe.steps} steps")
    if missing := [key for key in expected_keys(dump, job) if key not in dump.tensors]:
        more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise AlignError(f"{dump.path}: side {job.side} did not produce {missing[0]}{more}")
    loaded = (key for key in dump.tensors if key.micro is None and key.phase == "load")
    if unsaved := [key for key in loaded if key.step - 1 == job.recipe.resume_after and key not in dump.saved]:
        raise AlignError(f"{dump.path}: side {job.side} did not record {unsaved[0]} before it saved")


def require_checkpoint_used(dumps: Sequence[Dump], tensors: Collection[str]) -> None:
    """A tensor that only one backend has is a finding. One that neither has would go unseen."""
    if unused := [name for name in tensors if not any(name in dump.parameters for dump in dumps)]:
        more = f" and {len(unused) - 1:,} more" if len(unused) > 1 else ""
        raise AlignError(f"neither side's model holds the checkpoint's tensor {unused[0]}{more}")
