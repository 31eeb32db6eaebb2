import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from alignment.case.model_source import link_checkpoint
from alignment.folders.directory import run_directory

WORKFLOWS = Path(__file__).resolve().parents[2] / ".github/workflows"


def read(name):
    workflow = yaml.safe_load((WORKFLOWS / f"{name}.yml").read_text())
    return workflow, [step for job in workflow["jobs"].values() for step in job["steps"]]


@pytest.mark.parametrize("name", sorted(path.stem for path in WORKFLOWS.iterdir()))
def test_workflows_keep_the_rules_that_actionlint_does_not_know(name):
    workflow, steps = read(name)
    assert workflow["permissions"] == {"contents": "read"}
    for step in steps:
        assert "uses" not in step or re.fullmatch(r"[\w/-]+@[0-9a-f]{40}", step["uses"])
        assert not re.search(r"\$\{\{|\bsudo\b", step.get("run", ""))
    uploads = [step["if"] for step in steps if "upload-artifact" in step.get("uses", "")]
    assert any(re.search(r"(always|failure)\(\)", condition) for condition in uploads)


def test_dispatch_inputs_reach_align_pin_as_text(envs, tmp_path):
    (step,) = (step for step in read("pinned")[1] if "align pin" in step.get("run", ""))
    (tmp_path / ".venv").symlink_to(sys.prefix)
    inputs = {**dict.fromkeys(step["env"], ""), "MS_SWIFT": 'not a "commit" $HOME'}
    done = subprocess.run(["bash", "-e", "-c", step["run"]], env={**os.environ, **inputs}, check=False)
    receipt = json.loads((tmp_path / "build/evidence/pin-receipt.json").read_text())
    assert (done.returncode, receipt["stage"], list(receipt["components"])) == (2, "request", ["ms-swift"])
    assert repr(inputs["MS_SWIFT"]) in receipt["error"]


@pytest.mark.parametrize("name", sorted(path.stem for path in WORKFLOWS.iterdir()))
def test_the_evidence_holds_no_checkpoint_and_each_run_once(name, tmp_path):
    *_, before, upload = read(name)[1]
    assert f"steps.{before['id']}.outcome == 'success'" in upload["if"]
    evidence, weights = tmp_path / upload["with"]["path"], tmp_path / "hub/model.safetensors"
    weights.parent.mkdir()
    weights.write_text("real weights")
    with run_directory("case", root=evidence / "runs") as run:
        link_checkpoint(weights.parent, {}, run / "inputs/checkpoint.torch")

    def uploaded():
        return [file for _, _, files in os.walk(evidence, followlinks=True) for file in files if file[0] != "."]

    assert sorted(uploaded()) == ["config.json"] * 2 + [weights.name] * 2
    subprocess.run(["bash", "-e", "-c", before["run"]], cwd=tmp_path, check=True)
    assert uploaded() == ["config.json"]
    assert weights.read_text() == "real weights"
