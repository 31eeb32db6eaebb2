"""What every backend does around its training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import runpy
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignment.capture.adapter import Adapter
from alignment.capture.isolation import Reference
from alignment.capture.provenance import process_facts
from alignment.capture.recorder import Recorder
from alignment.dump.reader import open_dump
from alignment.dump.writer import DumpWriter
from alignment.errors import AlignError
from alignment.patches import registry as patches
from alignment.spec.job import Job
from alignment.worker.code_state import write_code_list
from alignment.worker.protocol import PROGRESS

_OPTIMIZER_SETTINGS = ("weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "clip_grad")


def apply_user_patch(job: Job, model: Any) -> None:
    """Call the side's `patch(model)`: after the weights are loaded, before any tap, wrapper or optimizer."""
    if job.patch is None:
        return
    try:
        function = runpy.run_path(job.patch).get("patch")
        if not callable(function):
            raise AlignError(f"{job.patch}: defines no function patch(model)")
        function(model)
    except AlignError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == job.patch]
        where = f"{job.patch}, line {lines[-1]}" if lines else job.patch
        raise AlignError(f"{where}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def recording(job: Job, adapter: Adapter, info: dict[str, Any], *, rank: int = 0, stage: int = 0) -> Iterator[Recorder]:
    """A recorder for this rank. The dump is completed, with `info` as it then stands, only if the block ends well."""
    reference = Reference(open_dump(Path(job.reference))) if job.reference else None
    writer = DumpWriter(
        Path(job.out),
        rank=rank,
        world_size=job.parallel.world_size,
        stage=stage,
        run=job.run,
        digests_only=job.selection.digests_only,
    )
    recorder = Recorder(adapter, writer, job.selection, reference=reference, lifted=job.lifted)
    recorder.settings["optimizer"] = {name: getattr(job.recipe, name) for name in _OPTIMIZER_SETTINGS}
    try:
        yield recorder
    except BaseException:
        writer.abandon()
        raise
    about = {name: getattr(job, name) for name in ("side", "backend", "precision", "device")}
    about |= {"parallel": dataclasses.asdict(job.parallel), "isolated": reference is not None}
    write_code_list(Path(job.out), rank)
    writer.finish({**about, **process_facts(), "patches": patches.applied(), **info}, recorder.settings)


def steps(job: Job, recorder: Recorder) -> Iterator[int]:
    """The step numbers. Advances the recorder, and tells the harness that the run is alive."""
    for step in range(1, job.recipe.steps + 1):
        recorder.step, recorder.micro = step, None
        print(f"{PROGRESS}step {step}/{job.recipe.steps}", flush=True)
        yield step
