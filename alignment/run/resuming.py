"""A run with `train.resume_after`: two sets of workers, one after the other, that leave one dump."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from alignment.dump.joining import prepend
from alignment.files import read_json_object, write_atomic
from alignment.folders.directory import JOB_FILE
from alignment.spec.job import Job
from alignment.worker.code_state import code_file

EARLIER_PART = "before_resume"  # in a side's folder: the first workers' job and logs


def with_resume(job: Job) -> Job:
    """The job with its optimizer's state wanted where it resumes. A rerun that ends before then does not resume."""
    after = job.recipe.resume_after
    if after and after >= job.recipe.steps:
        job, after = dataclasses.replace(job, recipe=dataclasses.replace(job.recipe, resume_after=None)), None
    steps = {*job.state_steps, *([after + 1] if after else [])}
    return dataclasses.replace(job, state_steps=tuple(sorted(filter(job.has_step, steps))))


def parts_of(job: Job) -> Iterator[Path]:
    """Each folder whose job the caller is to run. After the last of them, the dump is complete."""
    folder, after = Path(job.out).parent, job.recipe.resume_after
    if not after:
        yield folder
        return
    earlier = folder / EARLIER_PART
    job = dataclasses.replace(job, handover=str(earlier / "checkpoint"))
    until, rest = (job.steps and tuple(s for s in job.steps if (s <= after) is early) for early in (True, False))
    first = dataclasses.replace(job, out=str(earlier / "dump"), last_step=after, steps=until)
    for part in (first, dataclasses.replace(job, first_step=after + 1, steps=rest)):
        write_atomic(Path(part.out).with_name(JOB_FILE), part.to_file())
        yield Path(part.out).parent
    prepend(Path(first.out), Path(job.out))
    for rank in range(job.parallel.world_size):
        both = [read_json_object(code_file(Path(part.out), rank)) for part in (first, job)]
        lists = {name: sorted({*both[0][name], *both[1][name]}) for name in both[1]}
        write_atomic(code_file(Path(job.out), rank), json.dumps(lists))
    for timeline in earlier.glob("trace.rank*.json"):
        timeline.rename(folder / f"{timeline.stem}.earlier.json")
    for used in (first.out, job.handover):
        shutil.rmtree(used, ignore_errors=True)
