"""Two ordinary training scripts, on transformers and on PaddleFormers, and the ways in which such scripts differ."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import alignment
from alignment.launch.setup import Environment

pytestmark = pytest.mark.stack

HERE = Path(__file__).parent
BOTH = {"usual": {}, "frozen": {"frozen": "embed_tokens"}, "aux": {"aux": 0.001}, "slow": {"lr": 1e-5}}
RUNS = {
    "torch": BOTH | {"shallow": {"layers": 1}, "clipped": {"clip": 1.0}},
    "paddle": BOTH
    | {"means": {"means": True}, "undecayed": {"lr": 1e-5, "decay": 0}, "blunt": {"lr": 1e-5, "eps": 1e3}},
}
EMBEDDING = "model.embed_tokens.weight"


def python_of(side):
    return os.environ.get(Environment(side).variable) or str(Environment(side).python)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The checkpoint, and a float32 dump of each run."""
    folder = tmp_path_factory.mktemp("trainers")
    (folder / "path").mkdir()
    (folder / "path/alignment").symlink_to(Path(alignment.__file__).parent)
    variables = {"PYTHONPATH": str(folder / "path"), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    for side, runs in RUNS.items():
        each = json.dumps({f"{side}.{name}": options for name, options in runs.items()})
        command = [python_of(side), HERE / f"on_{side}.py", folder / "checkpoint", "--each", each]
        env = os.environ | variables | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.fixture
def diff(folder, cli):
    return lambda torch, paddle: cli("diff", folder / f"torch.{torch}", folder / f"paddle.{paddle}", "--json")


@pytest.mark.parametrize("run", ["usual", "slow"])
def test_equal_recipes_agree(diff, run):
    assert diff(run, run).status == 0


def test_a_parameter_frozen_on_both_sides(diff):
    done = diff("frozen", "frozen")
    assert done.status == 0 and any("frozen on both sides" in gap and EMBEDDING in gap for gap in done.json["untested"])


@pytest.mark.parametrize(
    ("torch", "paddle", "phase", "name", "kind", "cause"),
    [
        ("frozen", "usual", "backward", EMBEDDING, "frozen", "frozen on torch"),
        ("usual", "frozen", "backward", EMBEDDING, "frozen", "frozen on paddle"),
        ("shallow", "usual", "load", "model.layers.1", "absent", "torch has no model.layers.1 ("),
        ("aux", "aux", "forward", "objective", "term", "on torch includes 0.001 times aux_loss"),
        ("usual", "means", "backward", "loss", "averaging", "paddle weighs each microbatch equally"),
        ("clipped", "usual", "update", "optimizer", "clipping", "1 (no clipping) on paddle"),
        ("slow", "undecayed", "update", "optimizer", "decay", "0.1 on torch, 0 on paddle"),
        ("slow", "blunt", "update", "optimizer", "optimizer", "eps"),
    ],
)
def test_each_difference_is_one_finding(diff, torch, paddle, phase, name, kind, cause):
    done = diff(torch, paddle)
    found = done.json["findings"]
    assert [(each["phase"], each["name"], each["cause_kind"]) for each in found] == [(phase, name, kind)]
    assert done.status == 1 and cause in found[0]["cause"]


def test_a_lifted_run_accepts_what_is_known_of_paddle_and_holds_the_rest_to_the_limit(folder, cli, monkeypatch):
    def side(name, **options):
        command = ["{python}", str(HERE / f"on_{name}.py"), str(folder / "checkpoint"), json.dumps(options)]
        return {"python": python_of(name), "command": command, "env": {"HF_HUB_OFFLINE": "1"}}

    known = [
        {"name": "loss", "cause": "averaging", "reason": "a mean of means"},
        {"name": "optimizer", "phase": "update", "cause": "clipping", "bound": 1e-6, "reason": "Paddle's formula"},
    ]
    sides = {"torch": side("torch", clip=1.0), "paddle": side("paddle", clip=1.0, means=True)}
    (folder / "case.yaml").write_text(json.dumps({"train": {"steps": 3}, "sides": sides, "known": known}))
    monkeypatch.chdir(folder)
    done = cli("run", "case.yaml", "--no-baseline", "--json")
    assert done.status == 0, (done.json["findings"], done.json["error"])
    assert [each["cause_kind"] for each in done.json["accepted"]] == ["averaging", "clipping"]
    assert done.json["accepted_tensors"] == 9  # two shares and a clip factor in each step, and no gradient
    assert any("scalars in float32" in note for note in done.json["notes"])
