"""What a driver is given and what it prints."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from alignment.spec.job import Job
from alignment.spec.protocol import PROGRESS

Ready = Callable[[Any], None]  # to call on each model once its weights are loaded


def steps(job: Job) -> Iterator[int]:
    """The step numbers. Tells the harness that the run is alive."""
    for step in range(job.first_step, (job.last_step or job.recipe.steps) + 1):
        print(f"{PROGRESS}step {step}/{job.recipe.steps}", flush=True)
        yield step
