"""Training a PaddleFormers model."""

from __future__ import annotations

from pathlib import Path

from alignment.capture.paddle_adapter import PaddleAdapter
from alignment.drivers import session
from alignment.drivers.paddle import runtime
from alignment.drivers.paddle.loop import Trainer
from alignment.drivers.paddle.names import Names
from alignment.drivers.paddleformers.library import Objective, lift_loaded, load_model
from alignment.drivers.paddleformers.taps import LibraryTaps
from alignment.reference.architecture import Architecture
from alignment.reference.checkpoint import verify_weights
from alignment.reference.mesh import Mesh
from alignment.spec.job import Job


def train(job: Job) -> None:
    info = runtime.prepare(job)
    names = Names(Architecture(job.config()), Mesh())
    model = load_model(job, names.architecture.model_type)
    verify_weights(model, names, Path(job.checkpoint))
    if job.lifted:
        lift_loaded(model)
    session.apply_user_patch(job, model)
    objective = Objective(model)
    with session.recording(job, PaddleAdapter(), info) as recorder:
        taps = LibraryTaps(recorder, names)
        taps.attach(model)
        taps.watch("loss.per_token", objective.loss.per_token)
        Trainer(job, recorder, names, model, forward=objective).run(info)
