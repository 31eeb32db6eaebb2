"""Training a PaddleFormers model."""

from __future__ import annotations

from typing import Any

import paddle

from alignment.drivers.paddle import loop, runtime
from alignment.drivers.paddleformers.library import Objective, load_model
from alignment.drivers.progress import Ready
from alignment.reference import distributed
from alignment.spec.job import Job


def train(job: Job, ready: Ready) -> dict[str, Any]:
    facts = runtime.prepare(job)
    mesh = distributed.join(job.parallel, job.device)
    model = load_model(job)
    ready(model)
    loop.run(job, mesh, model, forward=Objective(model, job.recipe.aux_loss_weight, packed=job.recipe.packing))
    if mesh.world.size > 1:  # the first rank has the store
        paddle.distributed.barrier()
    return facts
