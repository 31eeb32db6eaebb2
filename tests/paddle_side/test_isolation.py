"""Every tap is a faithful cut: a run with faults has findings at those faults and nowhere else."""

import pytest

pytestmark = pytest.mark.stack


def origins(result):
    assert result["error"] is None
    return {(finding["phase"], finding["name"]) for finding in result["findings"]}


def test_faults_are_located_on_four_ranks_with_idle_experts(compare):
    patch = """
        layers = model.model.layers
        layers[0].self_attn.core_attention.indexer.k_norm.eps = 1e-3
        layers[1].self_attn.kv_a_layernorm.weight.sequence_parallel = False
        layers[2].transformer_layer.mlp.gate.route_scale = 1.0
    """
    result = compare(
        {"tiny": "glm_moe_dsa", "index_topk": 3, "n_routed_experts": 32, "num_experts_per_tok": 1},
        {"backend": "paddle"},
        {"backend": "paddle", "parallel": {"tp": 2, "sp": True, "ep": 2, "dp": 2}, "patch": patch},
        data={"length": 7},
        train={"steps": 2, "indexer_loss_weight": 0.01},
    )
    assert origins(result) == {
        ("forward", "model.layers.0.self_attn.indexer.k_norm"),
        ("backward", "model.layers.1.self_attn.kv_a_layernorm.weight"),
        ("forward", "model.layers.2.mlp.gate"),
    }


def test_faults_are_located_in_paddleformers(compare):
    patch = """
        model.model.layers[0].self_attn.k_norm.variance_epsilon = 1e-3
        model.model.layers[1].mlp.gate.norm_topk_prob = False
    """
    result = compare(
        {"tiny": "glm4_moe", "use_qk_norm": True}, {"backend": "paddle"}, {"backend": "paddleformers", "patch": patch}
    )
    assert origins(result) == {("forward", "model.layers.0.self_attn.k_norm"), ("forward", "model.layers.1.mlp.gate")}
    assert "epsilon" in result["findings"][0]["cause"]
