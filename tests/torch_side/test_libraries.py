"""Real differences between the shipped libraries stay visible, and nothing else differs."""

import pytest

pytestmark = pytest.mark.stack
TRANSFORMERS = {"backend": "transformers"}
GLM = {"tiny": "glm_moe_dsa", "num_nextn_predict_layers": 0}


def test_transformers_differs_only_in_the_norms_whose_epsilon_it_fixes(compare, places):
    found = places(compare(GLM, TRANSFORMERS))
    assert found[0] == ("forward", "model.layers.0.self_attn.q_a_layernorm")
    assert {name.rpartition(".")[2] for _, name in found} == {"q_a_layernorm", "kv_a_layernorm", "k_norm"}


@pytest.mark.parametrize(
    ("model", "train"),
    [
        (GLM | {"rms_norm_eps": 1e-6}, {"steps": 4, "warmup_steps": 2, "lr_schedule": "linear", "schedule_steps": 5}),
        ({"tiny": "minimax_m2"}, {"clip_grad": 0}),
    ],
    ids=["glm_moe_dsa", "minimax_m2"],
)
def test_transformers_agrees_otherwise(compare, model, train):
    result = compare(model, TRANSFORMERS, train=train)
    assert result["passed"], result["error"] or result["findings"]


def test_fused_cross_entropy_shows_its_bf16_gradient_when_lifted(compare, places):
    result = compare({"tiny": "llama"}, {"options": {"cross_entropy_loss_fusion": True}})
    assert places(result) == [("backward", "loss")]
    assert "bfloat16" in result["findings"][0]["cause"]
