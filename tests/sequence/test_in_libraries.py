"""Context parallel and packed rows in the real libraries, lifted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.stack
ROOT = Path(__file__).parents[2]
PACKED, CP2 = {"train": {"packing": True}}, {"parallel": {"cp": 2}}


@pytest.fixture
def run(cli, tmp_path):
    def run(torch, paddle, model=None, **train):
        case = {"precision": "lifted", "train": {"steps": 1, **train}, "sides": {"torch": torch, "paddle": paddle}}
        case |= {"model": {"num_hidden_layers": 2, **model}, "data": {"length": 25}} if model else {}
        (tmp_path / "case.yaml").write_text(json.dumps(case))
        return cli("run", tmp_path / "case.yaml", "--no-baseline", "--json", "--out", tmp_path / "run").json

    return run


def check_aligned(result, *, cp=None, packed):
    assert result["passed"], result["error"] or result["findings"]
    assert result["sides"]["torch"]["info"]["parallel"].get("cp") == cp
    assert [name for name, side in result["sides"].items() if side["info"].get("packed")] == packed


def test_sparse_attention_and_its_loss_with_packed_rows_under_context_parallel(run):
    model = {"tiny": "glm_moe_dsa", "num_nextn_predict_layers": 0}
    result = run({"backend": "megatron", **CP2}, {"backend": "paddle"}, model, packing=True, indexer_loss_weight=0.01)
    check_aligned(result, cp=2, packed=["torch", "paddle"])


def test_plain_attention_under_context_parallel_against_paddleformers_packed(run):
    result = run({"backend": "megatron", **CP2}, {"backend": "paddleformers", **PACKED}, {"tiny": "glm4_moe"})
    check_aligned(result, cp=2, packed=["paddle"])


def test_transformers_packed_against_padded_rows(run):
    result = run({"backend": "transformers", **PACKED}, {"backend": "paddle"}, {"tiny": "glm4_moe"})
    assert result["passed"], result["error"] or result["findings"]
    assert result["sides"]["torch"]["info"]["packed"]


def test_packed_against_padded_rows_ends_at_a_line_and_shows_the_loss_that_counts_padding(run):
    paddle = {"backend": "paddle", "patch": str(ROOT / "benchmarks/faults/patches/gelu_for_silu.py")}
    result = run({"backend": "megatron", **PACKED}, paddle, {"tiny": "glm_moe_dsa"}, indexer_loss_weight=0.01)
    assert [(each["name"], each["cause_kind"]) for each in result["findings"]] == [
        ("model.layers.0.self_attn.indexer", "padding"),
        ("model.layers.0.mlp", "activation"),
        ("model.layers.2.self_attn.indexer", "padding"),
    ]
    assert "F.gelu" in result["findings"][1]["source"]["paddle"][0]["code"]


def test_a_recipe_keeps_its_context_parallel_and_padding_free(run, tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/prepare.py", "qwen3_moe", tmp_path], check=True)
    options = ({"context_parallel_size": 2}, {"attention_backend": "unfused"})
    result = run(*({"recipe": "swift.yaml", "options": each} for each in options))
    check_aligned(result, cp=2, packed=["torch"])
    assert "padding_free" in {each["key"] for each in result["sides"]["paddle"]["changes"]}
