"""`align capture` and `align diff`: unmodified `megatron sft` against a script on PaddleFormers' Trainer."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from alignment.baseline.file import read_baseline
from alignment.files import read_json_object
from alignment.reference.architecture import Architecture

EXAMPLE = Path(__file__).parent / "commands"
pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm45")
    subprocess.run([sys.executable, EXAMPLE / "prepare.py"], cwd=folder, check=True)
    lines = (EXAMPLE / "paddle.yaml").read_text().splitlines(keepends=True)
    (folder / "default.yaml").write_text("".join(line for line in lines if not line.startswith("adam_beta2")))
    return folder


@pytest.fixture(scope="module")
def dumps(captured, pythons, folder):
    megatron = [pythons["torch"], EXAMPLE / "on_loopback.py", pythons["torch"].with_name("megatron")]
    paddle = [pythons["paddle"], EXAMPLE / "train_paddle.py"]
    with ThreadPoolExecutor(1) as pool:
        swift = pool.submit(captured, folder / "swift", [*megatron, "sft", EXAMPLE / "swift.yaml"], "--te-off")
        equal = captured(folder / "equal", [*paddle, EXAMPLE / "paddle.yaml"])
        default = captured(folder / "default", [*paddle, "default.yaml"])
    return {"swift": swift.result(), "equal": equal, "default": default}


def test_equal_recipes_align(cli, dumps):
    assert cli("check", EXAMPLE / "paddle.yaml", EXAMPLE / "swift.yaml").status == 0
    result = cli("diff", dumps["swift"].path, dumps["equal"].path, "--json").json
    assert (result["verdict"], result["compared"]) == ("rounding", len(dumps["equal"].tensors))


def test_each_side_records_every_tap_and_parameter(dumps, folder):
    """All that the backends gave when `glm45_air`, the same model with two more layers, was frozen."""
    frozen = read_baseline(EXAMPLE.parents[2] / "baselines" / "glm45_air.tsv").lines_for("torch")
    model = Architecture(read_json_object(folder / "model" / "config.json"))
    kinds = ("input", "output", "output_grad", "scores", "choice")
    wanted = {
        slot[1:] for slot in frozen if slot.step == 1 and slot.kind in kinds and not re.search(r"\.[23]\b", slot.name)
    }
    wanted |= {("updated", name) for name in model.tensors()}
    wanted |= {("optimizer", "optimizer.clip_factor"), ("loss", "objective"), ("output_grad", "loss")}
    for dump in dumps.values():
        assert wanted <= {(key.kind, key.name) for key in dump.tensors if key.step == 3}
        assert dump.info["notes"] == []


def test_default_betas_part_at_the_second_update_as_predicted(cli, dumps, folder):
    (predicted,) = cli("check", folder / "default.yaml", EXAMPLE / "swift.yaml", "--json").json["findings"]
    assert (predicted["step"], predicted["phase"], predicted["name"]) == (2, "update", "adam_beta2")
    first = cli("diff", dumps["swift"].path, dumps["default"].path, "--json").json["findings"][0]
    assert (first["step"], first["phase"]) == (2, "update")
    assert "beta2" in first["cause"]
