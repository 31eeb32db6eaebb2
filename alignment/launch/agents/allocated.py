"""`python allocated.py docker run ...`: run Docker with only the GPUs of this Slurm step.

Slurm hides other jobs' GPUs with a cgroup, and numbers the rest from 0. Docker's daemon is outside that cgroup. A
container that is shown exactly what the step sees gives `CUDA_VISIBLE_DEVICES` the same meaning as the step does.
This file is run by its path on each node, and imports nothing of ours.
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
from pathlib import Path

_NO_DEVICES = 6  # nvidia-smi's exit status


def _nvidia_option() -> str:
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    unknown = "cannot tell which GPUs belong to this job, so Docker was not started: nvidia-smi"
    try:
        done = subprocess.run(query, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    except OSError as error:
        sys.exit(f"{unknown}: {error.strerror}")
    if done.returncode not in (0, _NO_DEVICES):
        sys.exit(f"{unknown}: {(done.stderr or done.stdout).strip()}")
    gpus = [word for word in done.stdout.split() if word.startswith("GPU-")]
    # Docker reads the value as a row of CSV. Many images ask for every GPU through the variable.
    return f'--gpus="device={",".join(gpus)}"' if gpus else "--env=NVIDIA_VISIBLE_DEVICES=void"


def _is_forbidden(option: str) -> bool:
    path = option.removeprefix("--device=")
    return path != option and Path(path).exists() and not os.access(path, os.R_OK | os.W_OK)


def narrowed(argv: list[str]) -> list[str]:
    options = list(itertools.takewhile(lambda word: word.startswith("--"), argv[2:]))
    kept = [_nvidia_option() if each == "--gpus=all" else each for each in options if not _is_forbidden(each)]
    return [*argv[:2], *kept, *argv[2 + len(options) :]]


if __name__ == "__main__":
    os.execvp(sys.argv[1], narrowed(sys.argv[1:]))
