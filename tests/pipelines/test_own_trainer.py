"""A user's trainer on Paddle's pipeline, under `align capture`, against the same model on one rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from alignment.dump.reader import open_dump
from alignment.launch.setup import Environment

pytestmark = pytest.mark.stack
TRAINER = Path(__file__).with_name("train_pipe.py")


def capture(out, *arguments, flags=()):
    python = os.environ.get(Environment("paddle").variable) or Environment("paddle").python
    command = [sys.executable, "-m", "alignment", "capture", "--lift", "--out", out, *flags, "--", python, TRAINER]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [*command, *arguments], env=variables, cwd=out.parent, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return out


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return capture(tmp_path_factory.mktemp("pipeline") / "alone", "toy", "1")


def test_virtual_stages_with_a_shared_layer_are_merged_and_match_one_rank(cli, tmp_path, alone):
    done = cli("diff", alone, capture(tmp_path / "stages", "toy", "3"), "--json")
    assert done.status == 0, done.json["error"] or done.json["findings"]
    assert done.json["max_error"] < 1e-10 and done.json["compared"] == len(open_dump(alone).tensors)


def test_faults_on_two_stages_are_the_only_origins(cli, tmp_path, alone):
    faulty = capture(tmp_path / "stages", "toy", "3", "fault", flags=("--isolate", alone))
    result = cli("diff", alone, faulty, "--json").json
    assert [(each["phase"], each["name"]) for each in result["findings"]] == [("forward", "3"), ("forward", "4")]


def test_a_pipeline_of_paddleformers_matches_its_plain_model(cli, tmp_path):
    done = cli("diff", *(capture(tmp_path / ranks, "llama", ranks) for ranks in "12"), "--json")
    assert done.status == 0, done.json["error"] or done.json["findings"]
    assert done.json["max_error"] < 1e-10 and done.json["compared"] > 1000
