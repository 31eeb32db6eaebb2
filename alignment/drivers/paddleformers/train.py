"""Training a PaddleFormers model."""

from __future__ import annotations

from typing import Any

from alignment.drivers.paddle import loop, runtime
from alignment.drivers.paddleformers.library import Objective, load_model
from alignment.drivers.progress import Ready
from alignment.reference.mesh import Mesh
from alignment.spec.job import Job


def train(job: Job, ready: Ready) -> dict[str, Any]:
    facts = runtime.prepare(job)
    model = load_model(job)
    ready(model)
    loop.run(job, Mesh(), model, forward=Objective(model, job.recipe.aux_loss_weight))
    return facts
