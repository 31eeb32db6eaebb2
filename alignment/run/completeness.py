"""What a side's dump must hold. Two sides that both left something out would otherwise agree."""

from __future__ import annotations

from collections.abc import Iterator

from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.model import Dump
from alignment.errors import AlignError
from alignment.reference.architecture import Architecture, mtp_loss_name
from alignment.spec.job import Batch, Job
from alignment.spec.model import ModelConfig

_OPTIMIZER_SCALARS = ("optimizer.grad_norm", "optimizer.clip_factor", "optimizer.lr")


def expected_keys(job: Job, config: ModelConfig | None) -> Iterator[Key]:
    model = Architecture(config.config if config else {})
    per_micro = [("batch", name) for name in Batch._fields]
    per_micro += [
        (kind, f"{tap.name}.loss" if kind == "loss" else tap.name)
        for tap in job.selection.taps or ()
        for kind in tap.kinds
    ]
    per_micro += [("loss", mtp_loss_name(depth)) for depth in range(model.mtp_layers)]
    per_step = [("loss", "loss"), *(("optimizer", name) for name in _OPTIMIZER_SCALARS)]
    per_step += [
        (kind, name)
        for name in model.tensors()
        for kind in PARAMETER_KINDS
        if kind != "grad" or not model.is_buffer(name)
    ]
    for step in range(1, job.recipe.steps + 1):
        yield from (Key(step, None, kind, name) for kind, name in per_step if job.selection.wants(step, kind, name))
        for kind, name in per_micro:
            if job.selection.wants(step, kind, name):
                yield from (Key(step, micro, kind, name) for micro in range(job.recipe.microbatches))


def require_complete(dump: Dump, job: Job, model: ModelConfig | None) -> set[Key]:
    """Raise if a tensor is missing, but for activation gradients, which are returned: a cut graph is a finding."""
    missing = [key for key in expected_keys(job, model) if key not in dump.tensors]
    if lacking := [key for key in missing if key.kind not in ("input_grad", "output_grad")]:
        more = f" and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
        raise AlignError(f"{dump.path}: side {job.side} did not produce {lacking[0]}{more}")
    return set(missing)
