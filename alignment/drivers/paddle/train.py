"""Training the project's own Paddle model."""

from __future__ import annotations

from pathlib import Path

import paddle

from alignment.capture.paddle_adapter import PaddleAdapter
from alignment.capture.paddle_lift import lift
from alignment.drivers import session
from alignment.drivers.paddle import runtime
from alignment.drivers.paddle.loop import Trainer
from alignment.drivers.paddle.names import Names
from alignment.drivers.paddle.taps import Taps
from alignment.errors import AlignError
from alignment.reference import distributed
from alignment.reference.architecture import Architecture
from alignment.reference.checkpoint import load_weights
from alignment.reference.model.config import Config
from alignment.reference.model.decoder import CausalLM
from alignment.spec.job import Job


def train(job: Job) -> None:
    if job.options:
        raise AlignError(f"sides.{job.side}.options: the paddle backend takes none; found {', '.join(job.options)}")
    info = runtime.prepare(job)
    if job.lifted:
        lift()
    mesh = distributed.join(job.parallel, job.device)
    architecture = Architecture(job.config())
    names = Names(architecture, mesh)
    model = _build(Config(architecture, mesh, job.recipe.mtp_loss_weight, job.recipe.indexer_loss_weight), job)
    load_weights(model, names, Path(job.checkpoint))
    session.apply_user_patch(job, model)
    with session.recording(job, PaddleAdapter(), info, rank=mesh.world.rank) as recorder:
        Taps(recorder, names).attach(model)
        Trainer(job, recorder, names, model, forward=model).run(info)


def _build(config: Config, job: Job) -> CausalLM:
    """Paddle's layers, Fleet's included, create their parameters in the default dtype."""
    default = paddle.get_default_dtype()
    paddle.set_default_dtype("bfloat16" if job.precision == "bfloat16" else default)
    try:
        return CausalLM(config)
    finally:
        paddle.set_default_dtype(default)
