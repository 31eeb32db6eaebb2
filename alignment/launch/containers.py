"""Running a command in Docker or Apptainer. Every folder is mounted at the path that it has on the host.

The run directory, checkpoint, patch and hooks are mounted. The host's search paths stay outside. Docker runs as the
calling user, with the host's network and IPC, and Apptainer with a clean environment and no home folder. Docker starts
outside a Slurm job's cgroup, where the job's CUDA_VISIBLE_DEVICES would mean other GPUs. So under Slurm it gets only
the GPUs that `nvidia-smi` shows to the step, and the device files that the step may open.
"""

from __future__ import annotations

import csv
import io
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from alignment import locations
from alignment.case.launch_options import Runtime
from alignment.launch.agents import allocated
from alignment.launch.agents.orders import ORDERS
from alignment.launch.agents.redact import Redactor
from alignment.launch.processes import KEEPER, Command

# Slurm sets these anew on each node.
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_IN_SLURM = ("SLURM_JOB_ID", "SLURM_JOB_NODELIST")


@dataclass(frozen=True)
class Container:
    runtime: Runtime
    image: str
    python: str
    arguments: tuple[str, ...]
    mounts: tuple[Path, ...]

    def wrap(self, command: Command, paths: Iterable[Path] = ()) -> Command:
        """`command.env` is all that enters. The keeper inside puts our package ahead of the image's PYTHONPATH."""
        writable = _outermost([*self.mounts, command.cwd, *paths])
        mounts = [_mount(path) for path in writable]
        if not any(map(locations.PACKAGE.is_relative_to, writable)):
            mounts.append(_mount(locations.PACKAGE, "readonly"))
        options, env = self._docker(command) if self.runtime == "docker" else self._apptainer(command)
        inside = [self.python, "-I", "-S", KEEPER, *command.argv]
        argv = [self.runtime, *options, *mounts, *self.arguments, self.image, *inside]
        if self.runtime == "docker" and self.arguments and any(name in os.environ for name in _IN_SLURM):
            argv = [sys.executable, "-I", "-S", allocated.__file__, *argv]
        return Command(argv, env, command.cwd)

    def _docker(self, command: Command) -> tuple[list[str], dict[str, str]]:
        # The caller is in no passwd file of the image, and libraries ask who and where the user is.
        variables = {"USER": os.environ.get("USER", "align"), "HOME": "/tmp", **command.env}
        redact = Redactor(command.env)
        # A bare name makes Docker copy its own value, which keeps a secret out of the process list.
        by_name = {
            name: value
            for name, value in variables.items()
            if name in (ORDERS, *VISIBLE_DEVICES) or redact.variable(name, value) != value
        }
        options = ["run", "--rm", "--interactive", "--init", "--ipc=host", "--network=host", "--entrypoint="]
        options += [f"--user={os.getuid()}:{os.getgid()}", f"--workdir={command.cwd}"]
        options += [f"--env={name}" if name in by_name else f"--env={name}={variables[name]}" for name in variables]
        return options, {**os.environ, **by_name}

    def _apptainer(self, command: Command) -> tuple[list[str], dict[str, str]]:
        # Without --no-eval a `$` in a value is expanded; without --no-home ~/.local shadows the image's packages.
        options = ["exec", "--cleanenv", "--no-eval", "--no-home", f"--pwd={command.cwd}"]
        smuggling = ("APPTAINERENV_", "SINGULARITYENV_")
        host = {name: value for name, value in os.environ.items() if not name.startswith(smuggling)}
        return options, host | {f"APPTAINERENV_{name}": value for name, value in command.env.items()}


def runtime_for(image: str) -> Runtime:
    return "apptainer" if image.endswith(".sif") or "://" in image else "docker"


def _outermost(paths: list[Path]) -> list[Path]:
    unique = sorted({*paths, *(path.resolve() for path in paths)})
    return [path for path in unique if not any(parent in unique for parent in path.parents)]


def _mount(path: Path, *flags: str) -> str:
    """Both runtimes read this option as a row of CSV, so a path may hold commas, colons and quotes."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(["type=bind", f"source={path}", f"destination={path}", *flags])
    return f"--mount={row.getvalue()}"
