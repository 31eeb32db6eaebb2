"""`align run swift.yaml paddle.yaml` on the examples: both libraries' own training commands."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.stack

GELU = """\
import paddle

def patch(model):
    mlp = model.model.layers[0].mlp
    def forward(x):
        gate, up = paddle.chunk(mlp.up_gate_proj(x), 2, axis=-1)
        return mlp.down_proj(paddle.nn.functional.gelu(gate) * up)
    mlp.forward = forward
"""
ALIGNED_KEYS = {
    "torch": {"template": "qwen3_nothinking", "calculate_per_token_loss": False, "pipeline_model_parallel_size": 2},
    "paddle": {"template": "qwen3_nothink", "adam_beta2": 0.95, "gradient_accumulation_steps": 1},
}
ALIGNED_KEYS["paddle"] |= {"dataset_type": "map", "dataloader_shuffle": False}


@pytest.fixture
def example(tmp_path, monkeypatch):
    def prepare(name):
        subprocess.run([sys.executable, EXAMPLES / "prepare.py", name, tmp_path], check=True)
        monkeypatch.chdir(tmp_path)

    return prepare


def files_of_the_user():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.parts[0] != "runs"}


def test_ordinary_bf16_recipes_give_their_real_differences_and_no_other(cli, example):
    example("qwen3_moe")
    before = files_of_the_user()
    done = cli("run", "paddle.yaml", "swift.yaml", "--json")
    findings = {finding["cause_kind"]: finding for finding in done.json["findings"]}
    assert (done.status, len(done.json["findings"])) == (1, 5)
    assert list(findings) == ["masking", "averaging", "clipping", "optimizer", "repetition"]
    assert findings["repetition"]["recipe"]["paddle"]["aligned"] == "map"
    assert findings["masking"]["text"]["torch"].endswith('"<think>\\n\\n</think>\\n\\nAir scatters "... (masked)')
    assert findings["averaging"]["recipe"]["torch"]["key"] == "calculate_per_token_loss"
    assert findings["optimizer"]["recipe"]["paddle"] == {
        "key": "adam_beta2", "value": 0.999, "default": True, "aligned": 0.95, "also": {},
    }  # fmt: skip
    sides = done.json["sides"]
    assert (done.json["precision"], sides["paddle"]["info"]["emulated"]) == ("bfloat16", True)
    changed = {(side, each["key"]) for side in sides for each in sides[side]["changes"]}
    assert {("torch", "cross_entropy_loss_fusion"), ("paddle", "device")} <= changed
    assert sides["torch"]["info"]["packed"]  # ms-swift's default
    assert not changed & {("torch", "train_iters"), ("paddle", "max_steps")}
    assert files_of_the_user() == before


def test_a_fault_is_found_behind_another_order_and_template(cli, example):
    example("glm45")
    Path("gelu.py").write_text(GELU)
    settings = ["precision=lifted", "train.steps=1", "sides.paddle.patch=gelu.py"]
    settings += ["sides.torch.options.dataset_shuffle=true", "sides.paddle.options.num_cycles=3"]
    done = cli("run", "swift.yaml", "paddle.yaml", "--json", *(word for each in settings for word in ("--set", each)))
    order, template, masking, fault, *later = done.json["findings"]
    assert [each["cause_kind"] for each in later if each["name"] == "data"] == ["repetition"]
    assert [each["cause_kind"] for each in (order, template, masking)] == ["order", "template", "masking"]
    assert ("recipe.learning_rates", 4) in [(each["name"], each["step"]) for each in later]
    assert template["text"]["paddle"].startswith('"[gMASK]<sop>" >> "[gMASK]<sop><|user|>')
    assert (fault["phase"], fault["name"], fault["isolated"]) == ("forward", "model.layers.0.mlp", True)


def test_a_case_of_recipes_passes_once_they_agree_and_its_baseline_says_which_moved(cli, example):
    example("qwen3_moe")
    sides = {"torch": {"recipe": "swift.yaml"}, "paddle": {"recipe": "paddle.yaml"}}
    case = {
        "precision": "lifted",
        "world_size": 2,
        "train": {"steps": 2},
        "sides": {name: side | {"options": ALIGNED_KEYS[name]} for name, side in sides.items()},
        "known": [{"name": "optimizer", "cause": "clipping", "bound": 1e-6, "reason": "the two formulas"}],
    }
    Path("mine.yaml").write_text(json.dumps(case))
    assert cli("freeze", "mine.yaml").status == 0
    done = cli("run", "mine.yaml", "--json", "--set", "sides.paddle.options.weight_decay=0")
    (finding,) = done.json["findings"]
    assert (done.status, finding["cause_kind"], finding["sides_at_fault"]) == (1, "decay", ["paddle"])
    assert finding["recipe"]["paddle"]["aligned"] == 0.1
