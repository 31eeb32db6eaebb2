"""Saving and resuming on Torch: each rank's own state dicts, through `torch.save`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from alignment.drivers.failures import done_by
from alignment.drivers.progress import steps
from alignment.spec.job import Job


def resumed_steps(job: Job, rank: int, **holders: Any) -> Iterator[int]:
    """The step numbers, with a load before them or a save after them if the job asks for one."""
    if folder := job.load_from:
        with done_by("torch", "load the checkpoint that it saved"):
            for name, holder in holders.items():
                holder.load_state_dict(torch.load(folder / f"{name}.rank{rank}.pt"))
    yield from steps(job)
    if folder := job.save_to:
        with done_by("torch", "save a checkpoint"):
            folder.mkdir(parents=True, exist_ok=True)
            for name, holder in holders.items():
                torch.save(holder.state_dict(), folder / f"{name}.rank{rank}.pt")
