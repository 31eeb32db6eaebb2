"""Megatron in parallel against Megatron in one process. benchmarks/layouts.py has the wider sweep."""

import json

import pytest

pytestmark = pytest.mark.stack
TP2_SP = {"tp": 2, "sp": True}


def passes(trace_file, rank):
    events = json.loads(trace_file.read_text())["traceEvents"]
    return sorted((event for event in events if event["pid"] == rank), key=lambda event: event["ts"])


def test_recompute_under_1f1b_matches_one_process_and_is_traced(compare, tmp_path):
    result = compare(
        {"tiny": "glm_moe_dsa", "num_hidden_layers": 4},
        {"parallel": {"pp": 2}, "train": {"recompute": True}},
        train={"microbatches": 3, "indexer_loss_weight": 0.01},
    )
    assert result["passed"], result["error"] or result["findings"]
    trace = tmp_path / "run" / result["sides"]["candidate"]["trace"]
    first, last = ([event for event in passes(trace, rank) if event["args"]["step"] == 2] for rank in (0, 1))
    order = [" ".join(f"{each['cat'][0]}{each['args']['microbatch']}" for each in stage) for stage in (first, last)]
    assert order == ["f0 f1 b0 f2 b1 b2", "f0 b0 f1 b1 f2 b2"]
    assert first[0]["ts"] + first[0]["dur"] <= last[0]["ts"]


def test_a_dense_tied_model_without_sequence_parallel_matches_one_process(compare):
    result = compare({"tiny": "llama", "tie_word_embeddings": True}, {"parallel": {"tp": 2, "dp": 2}})
    assert result["passed"], result["error"] or result["findings"]


def test_an_untagged_norm_is_the_only_origin_although_the_loss_matches(compare, places):
    result = compare(
        {"tiny": "glm_moe_dsa"},
        {
            "parallel": TP2_SP | {"ep": 2},
            "patch": "del model.decoder.layers[1].input_layernorm.weight.sequence_parallel",
        },
        train={"indexer_loss_weight": 0.01},
    )
    assert places(result) == [("backward", "model.layers.1.input_layernorm.weight")]
    reference, candidate = result["sides"].values()
    assert candidate["losses"]["1"] == pytest.approx(reference["losses"]["1"], rel=1e-13)
    assert candidate["info"]["padded_length"] == 24  # ms-swift's own rule gives 22


def test_megatrons_own_plain_mla_gradient_bug_is_found(compare, places):
    result = compare({"tiny": "deepseek_v3"}, {"parallel": TP2_SP})
    assert set(places(result)) == {("backward", f"model.layers.{layer}.self_attn") for layer in (0, 1)}


def test_the_trace_is_written_after_a_failure(compare, tmp_path):
    fail_in_second_microbatch = """
        calls = iter([None])
        if model.post_process:
            model.decoder.register_forward_pre_hook(lambda *_: next(calls))
    """
    result = compare({"tiny": "llama"}, {"parallel": {"pp": 2}, "patch": fail_in_second_microbatch})
    assert "StopIteration" in result["error"]
    events = passes(tmp_path / "run/candidate/trace.json", 1)
    assert [(event["name"], "failed" in event["args"]) for event in events] == [
        ("forward 0", False),
        ("backward 0", False),
        ("forward 1", True),
    ]
