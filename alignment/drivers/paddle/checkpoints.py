"""Saving and resuming on Paddle: each rank's own state dicts, through `paddle.save`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle

from alignment.drivers.failures import done_by
from alignment.drivers.progress import steps
from alignment.spec.job import Job


def resumed_steps(job: Job, model: paddle.nn.Layer, optimizer: Any) -> Iterator[int]:
    """The step numbers, with a load before them or a save after them if the job asks for one."""
    rank = paddle.distributed.get_rank()
    files = {f"rank{rank}.pdparams": model, f"rank{rank}.pdopt": optimizer}
    if folder := job.load_from:
        with done_by("Paddle", "load the checkpoint that it saved"):
            for name, holder in files.items():
                holder.set_state_dict(paddle.load(str(folder / name)))
    yield from steps(job)
    if folder := job.save_to:
        with done_by("Paddle", "save a checkpoint"):
            for name, holder in files.items():
                paddle.save(holder.state_dict(), str(folder / name))
