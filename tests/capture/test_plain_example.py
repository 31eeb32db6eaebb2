"""examples/plain: two scripts for one model of no library, with no name map and no `model` key."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import alignment
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump

EXAMPLE = Path(__file__).parents[2] / "examples" / "plain"
pytestmark = pytest.mark.stack


@pytest.fixture
def run(cli, pythons, tmp_path):
    def call(*sets):
        sets = [*sets, "train.steps=2", *(f"sides.{name}.python={python}" for name, python in pythons.items())]
        words = [word for each in sets for word in ("--set", each)]
        return cli("run", EXAMPLE / "case.yaml", "--no-baseline", "--json", "--out", tmp_path / "run", *words)

    return call


def test_they_align_lifted_and_within_their_noise_and_show_says_what_was_paired(run, cli, tmp_path):
    done = run("precision=float32")
    assert any("noise against a lifted run" in note for note in done.json["notes"])
    assert done.status == 0, done.json["error"] or done.json["findings"]
    assert "by value, split" in cli("show", tmp_path / "run" / "paddle").out


def test_a_fault_in_one_is_located_and_explained(run):
    done = run("sides.paddle.env.FAULT=rope")
    [finding] = done.json["findings"]
    assert (done.status, finding["cause_kind"], finding["isolated"]) == (1, "rotary", True)
    assert finding["name"].endswith(".attention")
    places = finding["source"]["paddle"]
    assert {Path(place["file"]).name for place in places} == {"train_paddle.py"} and "cos" in places[0]["code"]
    assert Path(finding["source"]["torch"][0]["file"]).name == "train_torch.py"


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_capturing_changes_no_bit_of_the_run(pythons, tmp_path, framework):
    script = f"""
import hashlib, runpy, sys, {framework}
base = {framework}.nn.{"Module" if framework == "torch" else "Layer"}
models, call = [], base.__call__
base.__call__ = lambda self, *args, **kwargs: models.append(self) or call(self, *args, **kwargs)
sys.path.insert(0, {str(EXAMPLE)!r})
runpy.run_path({str(EXAMPLE / f"train_{framework}.py")!r}, run_name="__main__")
print(hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in models[0].parameters())).hexdigest())
"""
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [pythons[framework], "-c", script]
    capturing = [sys.executable, "-m", "alignment", "capture", "--out", tmp_path / "dump", "--", *command]
    plain, captured = (
        subprocess.run(each, env=variables, capture_output=True, text=True, check=True) for each in (command, capturing)
    )
    assert plain.stdout.split()[-1] == captured.stdout.split()[-1]


ATTENTION = """
import numpy, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.TransformerEncoderLayer(16, 2, 8, dropout=0.0))
x, y = (torch.from_numpy(numpy.random.default_rng(0).standard_normal((6, 3, n), "float32")) for n in (4, 16))
torch.nn.functional.mse_loss(model(x), y).backward()
torch.optim.SGD(model.parameters()).step()
print(model[0].weight.grad.numpy().tobytes().hex())
"""


def test_attention_that_is_given_one_tensor_thrice_keeps_its_bits(pythons, tmp_path):
    command = [pythons["torch"], "-c", ATTENTION]
    capturing = [sys.executable, "-m", "alignment", "capture", "--out", tmp_path / "dump", "--", *command]
    plain, captured = (subprocess.check_output(each, text=True).split()[-1] for each in (command, capturing))
    assert plain == captured


def test_the_lift_takes_float32_data_and_starts_from_float32_weights(cli, pythons, tmp_path):
    assert cli("capture", "--lift", "--out", tmp_path / "dump", "--", pythons["torch"], "-c", ATTENTION).status == 0
    tensors = open_dump(tmp_path / "dump").tensors
    first, updated = (tensors[Key(1, None, kind, "0.weight")].read() for kind in ("weight", "updated"))
    assert (first == first.astype("float32")).all()
    assert (updated != updated.astype("float32")).any()


def test_a_stack_is_added_in_one_file(pythons, tmp_path):
    """The stack of docs/architecture.md, for a library that keeps its gradients to itself."""
    shutil.copytree(Path(alignment.__file__).parent, tmp_path / "alignment")
    page = (EXAMPLE.parents[1] / "docs" / "architecture.md").read_text()
    (tmp_path / "alignment/capture/stacks/mylib.py").write_text(page.split("```python\n")[1].split("```")[0])
    (tmp_path / "mylib.py").write_text("import torch\n\nclass Model(torch.nn.Linear):\n    pass\n")
    script = """
import alignment, mylib, torch
model = mylib.Model(1, 1, bias=False)
with alignment.capture_model(model, "dump"):
    model(torch.ones(1)).backward()
    model.weight.kept_grad = model.weight.grad * 7
    torch.optim.SGD(model.parameters()).step()
"""
    subprocess.run([pythons["torch"], "-c", script], cwd=tmp_path, check=True)
    assert open_dump(tmp_path / "dump").tensors[Key(1, None, "grad", "weight")].read().item() == 7
