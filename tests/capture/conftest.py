import os
import subprocess
import sys
from pathlib import Path

import pytest

from alignment.dump.reader import open_dump
from alignment.launch.setup import Environment


@pytest.fixture(scope="session")
def pythons():
    environments = {name: Environment(name) for name in ("torch", "paddle")}
    return {name: Path(os.environ.get(each.variable) or each.python) for name, each in environments.items()}


@pytest.fixture(scope="session")
def capture():
    """`align capture --out OUT FLAGS -- COMMAND` as a user runs it, in OUT's parent folder."""

    def run(out, command, *flags, timeout=None, **variables):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": out.parent / "cache", "MODELSCOPE_CACHE": out.parent / "cache"}
        variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", **offline, **variables}
        return subprocess.run(
            [sys.executable, "-m", "alignment", "capture", "--out", out, *flags, "--", *command],
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            cwd=out.parent,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    return run


@pytest.fixture(scope="session")
def captured(capture):
    """The dump of a capture that has to succeed."""

    def run(out, *args, **variables):
        done = capture(out, *args, **variables)
        assert done.returncode == 0, done.stderr[-4000:]
        return open_dump(out)

    return run
