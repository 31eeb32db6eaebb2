"""The adapter, the lift, the patches and the load proof. The checks themselves are in in_torch.py and like_forks.py."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import alignment
from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.launch.setup import Environment
from alignment.run.jobs import job_of

CHECKS = Path(__file__).with_name("in_torch.py")
SOURCE = CHECKS.read_text() + CHECKS.with_name("like_forks.py").read_text()
pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in_torch")
    plan = make_plan(load_case("glm52_fp32", ["train.steps=2", "model.num_hidden_layers=2", "data.length=21"]))
    plan.write_inputs(folder / "inputs")
    (folder / "job.json").write_text(job_of(plan, "torch", folder / "inputs", folder / "dump", "cpu").to_file())
    # Megatron catches only ImportError, so one look at any of these would end the process.
    for package in ("transformer_engine", "apex", "amp_C"):
        (folder / "site" / package).mkdir(parents=True)
        (folder / "site" / package / "__init__.py").write_text(f"raise SystemExit('{package} was imported')")
    torch = Environment("torch")
    path = os.pathsep.join([str(Path(alignment.__file__).parents[1]), str(folder / "site")])
    done = subprocess.run(
        [os.environ.get(torch.variable) or torch.python, CHECKS, folder / "job.json"],
        env={**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", re.findall(r"^def check_(\w+)", SOURCE, re.M))
def test_in_torch(failures, name):
    if failure := failures[f"check_{name}"]:
        pytest.fail(failure, pytrace=False)
