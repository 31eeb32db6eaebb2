"""A side that is the user's own training command, run under capture."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from pathlib import Path

from alignment.case.plan import Plan
from alignment.dump.model import Dump
from alignment.launch.capturing import capture_environment, finish_capture
from alignment.launch.prepare import PreparedSide
from alignment.launch.workers import run_command
from alignment.spec.job import Job


def run_captured(
    plan: Plan, job: Job, side: PreparedSide, on_progress: Callable[[str], None], cancel: threading.Event
) -> Dump:
    """The command runs in the case file's folder, and is told its inputs by placeholders and by variables."""
    folder, home = Path(job.out).parent, plan.loaded.path.parent
    given = {
        "python": side.python,
        "checkpoint": job.checkpoint,
        "batches": job.batches,
        "steps": str(job.recipe.steps),
        "dtype": job.dtype,
        "workdir": str(folder),
    }
    placeholder = re.compile(r"\{(" + "|".join(given) + r")\}")
    argv = [placeholder.sub(lambda found: given[found[1]], word) for word in plan.case.sides[job.side].command or ()]
    with capture_environment(job, side.environment.values()) as variables:
        variables |= {f"ALIGN_{name.upper()}": value for name, value in given.items() if value}
        timeout, logs = plan.case.timeout, folder / "logs"
        run_command(side, argv, variables, logs, timeout=timeout, on_progress=on_progress, cancel=cancel, cwd=home)
    return finish_capture(job)
