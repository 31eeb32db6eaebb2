"""Settings and layouts that no bundled case has, each against an implementation that shares no model code."""

import pytest

pytestmark = pytest.mark.stack

PADDLE = {"backend": "paddle"}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}


def assert_aligned(result):
    assert (result["error"], result["findings"], result["passed"]) == (None, [], True)
    assert result["compared"] > 300


@pytest.mark.parametrize(
    "model",
    [
        # transformers fixes the epsilon of the latent norms at 1e-6.
        {"tiny": "glm_moe_dsa", "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 0, "index_topk": 6},
        {
            "tiny": "deepseek_v3",
            "rope_interleave": False,
            "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
            "norm_topk_prob": False,
            **GROUPS,
        },
        {"tiny": "minimax_m2", "rotary_dim": 8, "rope_scaling": YARN},
    ],
    ids=lambda model: model["tiny"],
)
def test_the_model_matches_transformers(compare, model):
    assert_aligned(compare(model, {"backend": "transformers"}, PADDLE))


def test_two_mtp_layers_and_an_untrained_indexer_match_megatron(compare):
    model = {"tiny": "glm_moe_dsa", "num_nextn_predict_layers": 2, "index_topk": 6, "index_topk_freq": 1}
    model |= {**GROUPS, "num_experts_per_tok": 6}  # Megatron ranks these groups by three scores, transformers by two
    train = {"steps": 2, "warmup_steps": 1, "clip_grad": 0}
    assert_aligned(compare(model, {"backend": "megatron"}, PADDLE, train=train))


def test_tied_embeddings_under_tensor_parallel_match_paddleformers(compare):
    # A wider model would have token losses above 64, where the library's cross-entropy clamps them.
    model = {"tiny": "llama", "tie_word_embeddings": True, "hidden_size": 32}
    assert_aligned(compare(model, {"backend": "paddleformers"}, {**PADDLE, "parallel": {"tp": 2}}))


def test_bfloat16_is_emulated_under_sequence_and_expert_parallel(compare):
    parallel = {**PADDLE, "device": "cpu", "parallel": {"tp": 2, "sp": True, "ep": 2}}
    result = compare({"tiny": "minimax_m2"}, PADDLE, parallel, precision="bfloat16")
    assert_aligned(result)
    assert result["sides"]["candidate"]["info"]["emulated"] is True
