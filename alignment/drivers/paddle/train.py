"""Training the project's own Paddle model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paddle

from alignment.drivers.paddle import loop, runtime
from alignment.drivers.progress import Ready
from alignment.errors import AlignError
from alignment.reference import distributed, pipeline
from alignment.reference.architecture import Architecture
from alignment.reference.checkpoint import load_weights
from alignment.reference.model.config import Config
from alignment.reference.model.decoder import CausalLM
from alignment.spec.job import Job


def train(job: Job, ready: Ready) -> dict[str, Any]:
    if job.options:
        raise AlignError(f"sides.{job.side}.options: the paddle backend takes none; found {', '.join(job.options)}")
    facts = runtime.prepare(job)
    mesh = distributed.join(job.parallel, job.device)
    terms = ("mtp_loss_weight", "indexer_loss_weight", "aux_loss_weight", "router_bias_update_rate", "packing")
    config = Config(Architecture(job.config()), mesh, **{name: getattr(job.recipe, name) for name in terms})
    model = _build(config, job)
    load_weights(model, config, Path(job.checkpoint))
    ready(model)
    if mesh.pp.size > 1:
        pipeline.keep_own_stage(model)
    loop.run(job, mesh, model, forward=model)
    if mesh.world.size > 1:  # the first rank has the store, through which the others may still be talking
        paddle.distributed.barrier()
    return facts


def _build(config: Config, job: Job) -> CausalLM:
    """Paddle's layers, Fleet's included, create their parameters in the default dtype."""
    default = paddle.get_default_dtype()
    paddle.set_default_dtype(job.dtype)
    try:
        return CausalLM(config)
    finally:
        paddle.set_default_dtype(default)
