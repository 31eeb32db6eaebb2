"""The case `glm52_fleet`: where PaddleFleet is absent, and on a stand-in for it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from alignment import locations
from alignment.case.load import load_case
from alignment.launch import optional, profiles
from alignment.launch.pins.receipt import Receipt

STAND_IN = Path(__file__).with_name("stand_in")
WITH_STAND_IN = f"--set=sides.paddle.env.PYTHONPATH={STAND_IN}"
CASE = locations.bundled() / "configs/glm52_fleet.yaml"
SAID = "glm52_fleet needs paddlefleet, which is not installed"


def run_pytest(*arguments, **variables):
    """The harness's own interpreter has no PaddleFleet."""
    variables = {**os.environ, "ALIGN_PADDLE_PYTHON": sys.executable, **variables}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=locations.PACKAGE.parent, env=variables, capture_output=True, text=True)


def test_pytest_deselects_it_and_says_so():
    done = run_pytest("alignment/", "-k", "glm52", "--collect-only")
    assert done.returncode == 0
    assert f"align: deselected, because {SAID}" in done.stdout
    assert "::glm52::" in done.stdout and "::glm52_fleet::" not in done.stdout


def test_pytest_says_so_with_workers_too():
    done = run_pytest("alignment/", "-k", "glm52", "--setup-plan", "-n1")
    assert done.returncode == 0 and SAID in done.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["alignment/", "-k", "glm52_fleet"],
        ["alignment/", "-k", "fleet or smollm2", "-n1"],
        ["alignment/suite.py::glm52_fleet", "alignment/suite.py::glm52"],
    ],
    ids=" ".join,
)
def test_asking_pytest_for_it_by_name_exits_2(arguments):
    done = run_pytest(*arguments, "--setup-plan")
    assert done.returncode == 2 and SAID in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr


def test_with_paddlefleet_it_is_selected_and_claims_no_baseline():
    path = os.pathsep.join([str(STAND_IN), str(locations.PACKAGE.parent)])
    lines = run_pytest("alignment/", "-k", "glm52_fleet", "--collect-only", PYTHONPATH=path).stdout.splitlines()
    assert [line for line in lines if "::" in line] == ["alignment/suite.py::glm52_fleet::sides_agree"]


def test_a_users_own_case_is_never_deselected(tmp_path):
    (tmp_path / "mine.yaml").write_text(CASE.read_text())
    assert "::mine::sides_agree" in run_pytest(f"--align-cases={tmp_path}", "--collect-only").stdout


def test_a_pinned_paddlefleet_is_never_left_untested(monkeypatch):
    monkeypatch.setenv("ALIGN_PADDLE_PYTHON", sys.executable)
    assert optional.absent_package(load_case(CASE).case) == "paddlefleet"
    monkeypatch.setattr(Receipt, "load", lambda: Receipt.model_construct(components={"paddlefleet": None}))
    assert optional.absent_package(load_case(CASE).case) is None


@pytest.mark.stack
def test_align_run_says_what_is_missing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(profiles.Platform, "detected", lambda platform: False)
    done = cli("run", "glm52_fleet", WITH_STAND_IN, "--json", "--out", tmp_path)
    assert (done.status, done.json["error"]) == (
        2,
        "side paddle needs a GPU for paddlefleet, and this machine has no GPU",
    )
    if optional.absent_package(load_case(CASE).case):
        done = cli("run", "glm52_fleet", "--json", "--out", tmp_path)
        assert done.status == 2 and "has no paddlefleet" in done.json["error"]


@pytest.mark.stack
def test_paddleformers_own_class_and_loader_agree_with_megatron_on_the_stand_in(cli, tmp_path):
    done = cli("run", "glm52_fleet", WITH_STAND_IN, "--set=sides.paddle.device=cpu", "--json", "--out", tmp_path).json
    assert (done["error"], done["findings"], done["passed"]) == (None, [], True)
    assert done["compared"] > 2000
    assert any("with no baseline" in note for note in done["notes"])
    info = done["sides"]["paddle"]["info"]
    assert "paddlefleet" in info["packages"]  # which is how the gate knows that a pin of it was tested
    assert "fused_norms.rms_norm_in_float64" in info["patches"]
