"""Each library's own sharded optimizer on two ranks, saved after a step and loaded in new processes."""

import json
from pathlib import Path

import pytest

from alignment.dump.keys import MOMENT_KINDS, STEP_COUNT, Key
from alignment.dump.reader import open_dump

pytestmark = pytest.mark.stack

PATCHES = Path(__file__).parents[2] / "benchmarks/faults/patches"
SHARDED = {"parallel": {"dp": 2, "sharded_optimizer": True}, "train": {"resume_after": 1}}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
GLM = {"tiny": "glm_moe_dsa", "num_hidden_layers": 2}


@pytest.fixture
def run(cli, tmp_path):
    def run(model, torch, paddle):
        case = {
            "model": model,
            "data": {"length": 21},
            "train": {"steps": 2, "microbatches": 4, "weight_decay": 0.1, "clip_grad": 1.0},
            "sides": {"torch": torch, "paddle": paddle},
        }
        (tmp_path / "case.yaml").write_text(json.dumps(case))
        return cli("run", tmp_path / "case.yaml", "--no-baseline", "--json", "--out", tmp_path / "run").json

    return run


@pytest.mark.parametrize(
    ("model", "backends"),
    [
        (GLM, ("megatron", "paddle")),
        ({"tiny": "qwen3_moe", "num_hidden_layers": 1, "norm_topk_prob": True}, ("transformers", "paddleformers")),
    ],
    ids=["megatron", "fsdp2"],
)
def test_it_aligns_with_paddles_stage_1(run, cli, tmp_path, model, backends):
    torch, paddle = ({"backend": backend, **SHARDED} for backend in backends)
    result = run(model, torch | {"options": OVERLAP if "megatron" in backends else {}}, paddle)
    assert result["passed"], result["error"] or result["findings"]
    assert result["precision"] == "lifted" and result["max_error"] < 1e-10
    for side in result["sides"]:
        dump = open_dump(tmp_path / "run" / side / "dump")
        assert (dump.info["optimizer_shards"], len(set(dump.info["processes"]))) == (2, 2)
        assert dump.tensors[Key(2, None, *STEP_COUNT)].read() == 1
        assert dump.tensors[Key(2, None, "optimizer", "optimizer.clip_factor")].read() < 1
        for kind in ("grad", "master", *MOMENT_KINDS):
            tensors = [tensor for key, tensor in dump.tensors.items() if key[:3] == (2, None, kind)]
            assert {piece.rank for each in tensors for piece in each.pieces} == {0, 1}
            assert not any(each.copies for each in tensors) and any(each.read().any() for each in tensors)
    again = cli("diff", tmp_path / "run/torch", tmp_path / "run/paddle", "--json").json
    assert (again["verdict"], again["compared"]) == (result["verdict"], result["compared"])


def test_a_late_reduction_and_a_wrong_load_are_both_named(run, tmp_path):
    files = [str(PATCHES / f"{name}.py") for name in ("last_microbatch_unreduced", "stale_weights_after_loading")]
    calls = "".join(f"    runpy.run_path({file!r})['patch'](model)\n" for file in files)
    (tmp_path / "faults.py").write_text(f"import runpy\ndef patch(model):\n{calls}")
    result = run(GLM, {"backend": "megatron", "patch": "faults.py", **SHARDED}, {"backend": "paddle"})
    found = [(each["step"], each["phase"], each["name"], each["sides_at_fault"]) for each in result["findings"]]
    assert found == [(1, "backward", "model", ["torch"]), (2, "load", "weights", ["torch"])], result["error"]
    late, stale = (each["cause"] for each in result["findings"])
    assert "in rank 0's part microbatch 3 is missing, and in rank 1's part microbatch 2 is missing" in late
    assert ".experts." in stale and stale.endswith("are those that training started from")
