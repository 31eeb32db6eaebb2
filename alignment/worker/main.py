"""The program that each rank runs: `python -m alignment.worker.main JOB.json`."""

from __future__ import annotations

import dataclasses
import faulthandler
import functools
import importlib
import json
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from alignment.capture import current
from alignment.errors import AlignError, ExitStatus
from alignment.spec.backends import BACKENDS
from alignment.spec.job import Job
from alignment.spec.protocol import ERROR, PROGRESS
from alignment.worker.code_state import write_code_list
from alignment.worker.tuning import tune


def run(job: Job) -> None:
    """The driver trains, and is captured just as a user's command is."""
    backend = BACKENDS[job.backend]
    for module in backend.preload.modules if job.device == "cpu" else ():  # as a worker that is forked has them
        importlib.import_module(module)
    if not job.draw_to:
        importlib.import_module(f"alignment.capture.frameworks.{backend.framework}_hooks").search(job)
    driver = importlib.import_module(f"alignment.drivers.{job.backend}.train")
    facts = driver.train(job, functools.partial(_make_ready, job))
    if job.draw_to:
        return
    session = current.sessions[os.getpid()]
    session.info |= {"backend": job.backend, "parallel": dataclasses.asdict(job.parallel), **facts}
    session.info["precision"] = "lifted" if job.lift else job.dtype
    write_code_list(Path(job.out), session.stack.rank)
    session.finish()


def _make_ready(job: Job, model: Any) -> None:
    """Called after the weights are loaded, and before any tap, wrapper or optimizer."""
    tune(job, model)
    if job.lift:  # before the patch, so that what it makes is lifted too
        importlib.import_module(f"alignment.capture.frameworks.{BACKENDS[job.backend].framework}_lift").lift_model(
            model
        )
    if job.patch:
        _apply_patch(job.patch, model)


def _apply_patch(file: str, model: Any) -> None:
    try:
        function = runpy.run_path(file).get("patch")
        if not callable(function):
            raise AlignError(f"{file}: defines no function patch(model)")
        function(model)
    except AlignError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f"{file}, line {lines[-1]}" if lines else file
        raise AlignError(f"{where}: {type(error).__name__}: {error}") from error


def main(job_file: str) -> int:
    faulthandler.enable()
    try:
        job = Job.load(Path(job_file))
        print(f"{PROGRESS}importing {job.backend}", flush=True)
        run(job)
    except AlignError as error:
        message = str(error)
    except Exception as error:
        traceback.print_exc()
        message = f"{type(error).__name__}: {error}"
    else:
        return 0
    if session := current.sessions.get(os.getpid()):
        session.abandon()
    print(ERROR + json.dumps(message), flush=True)
    return ExitStatus.ERROR


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
