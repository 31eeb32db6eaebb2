import pytest

pytestmark = pytest.mark.stack


@pytest.fixture
def run(cli, tmp_path):
    def one_step(*overrides):
        sets = [word for each in ("train.steps=1", *overrides) for word in ("--set", each)]
        return cli("run", "glm45_air", "--json", "--no-baseline", "--out", tmp_path, *sets)

    return one_step


def test_a_tap_that_only_the_reference_has_does_not_part_the_lifted_truths(run):
    done = run("model={tiny: qwen3_moe, norm_topk_prob: true}", "precision=float32")
    assert (done.status, done.json["findings"]) == (0, [])
    assert any("only torch has: model.layers.0.mlp.gate" in each for each in done.json["not_compared"])


def test_a_library_that_cannot_build_the_model_is_named_with_its_reason(run):
    done = run("model={tiny: minimax_m2}")
    assert done.status == 2
    assert "PaddleFormers cannot build minimax_m2: it has this model only through PaddleFleet" in done.json["error"]


def test_the_order_of_rotated_channels_is_no_difference(run):
    done = run("model={tiny: deepseek_v2}", "sides.paddle.backend=transformers")
    assert (done.status, done.json["findings"]) == (0, [])
