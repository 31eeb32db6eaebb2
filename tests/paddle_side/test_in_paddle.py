"""The adapter, the lift, the emulation and single blocks. The checks themselves are in in_paddle.py."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import alignment
from alignment.launch.setup import Environment

CHECKS = Path(__file__).with_name("in_paddle.py")
pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def failures():
    paddle = Environment("paddle")
    done = subprocess.run(
        [os.environ.get(paddle.variable) or paddle.python, CHECKS],
        env={**os.environ, "PYTHONPATH": str(Path(alignment.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", re.findall(r"^def check_(\w+)", CHECKS.read_text(), re.M))
def test_in_paddle(failures, name):
    if failure := failures[f"check_{name}"]:
        pytest.fail(failure, pytrace=False)
