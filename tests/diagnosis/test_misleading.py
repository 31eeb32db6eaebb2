"""No coincidence is a cause, and none is inferred from inputs that already differ."""

import math
import re

import numpy as np
import pytest

from alignment.compare.findings import first_divergence, origins
from alignment.compare.judge import judge
from alignment.dump.keys import Key

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("factor", [2, 0.5, 4, 0.25])
def test_a_whole_factor_is_not_put_down_to_a_size_that_equals_it(scene, factor):
    scene.dumps[1].info["parallel"] = {"tp": 2, "ep": 4}
    scene.settings("m", {"top_k": 2, "route_scale": 4.0})
    for micro in (0, 1):
        scene.batch(micro=micro)
    scene.add("optimizer", "optimizer.clip_factor", 0.5)
    a = scene.normal(32, 16)
    scene.add("grad", "m.weight", a, factor * a)
    assert scene.cause().text == f"constant factor: paddle is {factor} times torch"


def _scaled_in_each_microbatch(scene, factor):
    for micro, lengths in enumerate([(13, 13), (21, 21)]):
        tokens, a = scene.batch(lengths, micro=micro).sum(), scene.normal(2, 24, 16)
        scene.add("output_grad", "m", a, a * factor(tokens), micro=micro)
    return scene.cause().text


def test_a_count_is_named_if_the_factor_changes_with_it(lifted):
    assert _scaled_in_each_microbatch(lifted, lambda n: 1 + 1 / n).endswith("N = 16 labelled tokens in the microbatch")


@pytest.mark.parametrize("factor", [16, 17 / 16, 26 / 25])
def test_a_count_is_not_named_if_the_factor_stays_when_it_changes(lifted, factor):
    assert "equals" not in _scaled_in_each_microbatch(lifted, lambda _: factor)


@pytest.mark.parametrize(("setting", "named"), [("route_scale", True), ("rope_theta", False)])
def test_only_a_scale_explains_a_factor(lifted, setting, named):
    a = lifted.normal(2, 24, 16)
    lifted.add("output", "m", a, 2.5 * a)
    lifted.settings("m", {setting: 2.5})
    assert (setting in lifted.cause().text) == named
    lifted.settings("m", {setting: 1.0}, {setting: 2.5})
    assert lifted.cause().kind == ("setting" if named else "factor")


@pytest.mark.parametrize("size", [4e-8, 3e-4, 2e-3])
def test_an_error_of_the_size_of_one_rounding_is_no_cast(lifted, size):
    a = lifted.normal(2, 24, 16)
    lifted.add("output", "m", a, a + size * lifted.normal(2, 24, 16))
    assert re.fullmatch(r"unknown; \d+ of 768 elements differ", lifted.cause().text)


def test_twice_the_rate_in_a_warm_up_is_not_a_step_ahead(lifted):
    for step in (1, 2):
        lifted.add("optimizer", "optimizer.lr", step * 1e-3, step * 2e-3, step=step, exact=True)
    assert lifted.cause("optimizer").text == "learning rate: 0.001 on torch, 0.002 on paddle"


def test_a_mask_that_starts_later_is_no_shift(lifted):
    mask = lifted.batch((24, 24))
    lifted.add("output_grad", "loss.per_token", 1.0 * mask, 1.0 * mask * (np.arange(24) > 5), exact=True)
    assert lifted.cause("loss").kind == "mask"


def test_a_weight_of_ones_is_not_taken_from_another_norm(lifted):
    lifted.add("weight", "other.weight", np.ones(16), exact=True)
    lifted.add("weight", "m.weight", lifted.normal(16), np.ones(16), exact=True)
    assert lifted.cause().kind == "unknown"


@pytest.mark.parametrize("side", [0, 1])
def test_passing_an_output_on_unchanged_is_no_cause(lifted, side):
    passed = lifted.add("output", "norm", lifted.normal(2, 24, 16))
    lifted.add("input", "m", *np.roll([passed, np.tanh(passed)], side, 0))
    cause = lifted.cause("model")
    assert cause.kind == "unknown"
    assert cause.text.endswith(f"on {('torch', 'paddle')[side]} it is a copy of the output of norm")


@pytest.mark.parametrize("kind", ["output", "choice"])
def test_a_later_copy_is_no_source(lifted, kind):
    values = lifted.normal(2, 2, 24, 8)
    for name in ("m.last", "parent"):
        lifted.add(kind, name, *(values if kind == "output" else values.argsort()[..., :2]), exact=True)
    for text in (lifted.cause("m.last").text, free(lifted)["m.last"]):
        assert text.startswith("unknown") and "parent" not in text


def test_a_setting_that_changes_nothing_in_another_module_is_not_blamed(lifted):
    for name in ("a", "b"):
        lifted.settings(name, {"softmax_scale": 1.0}, {"softmax_scale": 0.25})
    lifted.add("output", "a", *lifted.normal(2, 2, 24, 8))
    assert lifted.cause("a").kind == "setting"
    lifted.add("output", "b", lifted.normal(2, 24, 8))
    assert lifted.cause("a").kind == "unknown"


def test_a_gradient_norm_that_is_merely_smaller_matches_no_group_by_chance(make_scene):
    scene = make_scene("float32")
    squares = [np.square(scene.add("grad", f"layers.{n}.weight", scene.normal(16, 8))).sum() for n in range(200)]
    for left_out in np.random.default_rng(1).uniform(110, 150, 12):
        scene.add("optimizer", "optimizer.grad_norm", math.sqrt(sum(squares)), math.sqrt(sum(squares) - left_out))
        assert scene.cause("optimizer").kind == "unknown"


def test_an_objective_that_is_scaled_has_no_missing_term(lifted):
    for micro in (0, 1):
        losses = lifted.add("output", "loss.per_token", lifted.rng.uniform(1, 5, (2, 24)), micro=micro)
        lifted.add("loss", "objective", losses.mean(), 1.5 * losses.mean(), micro=micro)
    assert lifted.cause("objective").kind == "factor"


def test_a_factor_on_all_gradients_is_not_the_cause_of_one_that_differs_otherwise(scene):
    for layer in range(8):
        a = scene.normal(16, 8)
        scene.add("grad", f"layers.{layer}.weight", a, 126 * (scene.normal(16, 8) if layer == 5 else a))
    found = origins(*scene.dumps, judge(*scene.dumps), ("torch", "paddle"))
    assert [(each.name, each.cause_kind) for each in found] == [("model", "factor"), ("layers.5.weight", "unknown")]


def rms(x, eps=1e-5):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


def _norm(scene, scale=1.0):
    x = scene.normal(2, 24, 32) * np.geomspace(0.003, 0.03, 24)[:, None]
    scene.add("weight", "norm.weight", np.ones(32), exact=True)
    scene.add("output", "embed", x, x * scale, exact=True)
    scene.add("input", "norm", x, x * scale, exact=True)
    scene.settings("norm", {"eps": 1e-5})
    return x


def free(scene):
    findings = first_divergence(*scene.dumps, judge(*scene.dumps), ("torch", "paddle"))
    return {each.name: each.cause for each in findings}


def test_a_scaled_input_is_not_called_another_epsilon(wide):
    """The record of the input does not show the scale here, and 1e-5 / 1.001**2 is 9.98e-6."""
    x = _norm(wide)
    wide.add("output", "norm", rms(x), rms(x * 1.001))
    assert wide.cause("norm").kind == "row-factors"


def test_what_follows_a_difference_in_free_runs_gets_no_cause(wide):
    x = _norm(wide, 1.001)
    wide.add("output", "norm", rms(x), rms(x * 1.001))
    wide.add("output", "untapped", x @ np.ones((32, 4)), 1.001 * x @ np.ones((32, 4)))
    wide.add("grad", "head.weight", x[0], 1.001 * x[0])
    causes = free(wide)
    assert causes.pop("embed") == "constant factor: paddle is 1.001 times torch"
    assert set(causes) >= {"norm", "untapped", "head.weight"}
    assert set(causes.values()) == {"unknown; its inputs already differ, so it may only follow from embed"}


def test_a_module_with_a_wrong_weight_gets_no_second_cause(lifted):
    x, weight = lifted.add("input", "m", lifted.normal(2, 24, 8)), lifted.normal(8, 8)
    lifted.add("weight", "m.weight", weight, 3 * weight)
    lifted.add("output", "m", x @ weight.T, 3 * x @ weight.T)
    lifted.add("output", "next", x @ weight.T, 3 * x @ weight.T)
    assert free(lifted)["next"].endswith("may only follow from m.weight")


def test_faults_that_do_not_feed_each_other_keep_their_causes_in_free_runs(lifted):
    x = lifted.normal(2, 24, 8)
    for name, factor in (("q", 2), ("k", 3)):
        weight = lifted.add("weight", f"{name}.weight", lifted.normal(8, 8))
        lifted.add("input", name, x)
        lifted.add("output", name, x @ weight.T, factor * x @ weight.T)
    assert list(free(lifted).values()) == [f"constant factor: paddle is {n} times torch" for n in (2, 3)]


def test_two_wrong_gradients_keep_their_causes_in_free_runs(lifted):
    a = lifted.normal(8, 8)
    lifted.add("grad", "q.weight", a, -a)
    lifted.add("grad", "k.weight", a + 1, 0 * a)
    assert list(free(lifted).values()) == ["the sign is reversed", "the gradient is zero on paddle, and not on torch"]


def test_a_far_smaller_earlier_difference_hides_no_cause(lifted):
    a = lifted.normal(2, 24, 8)
    lifted.add("output", "first", a, a * (1 + 1e-8))
    lifted.add("output", "second", a + 1, -a - 1)
    assert free(lifted)["second"] == "the sign is reversed"


def test_one_formula_on_unequal_gradients_is_no_other_optimizer(lifted):
    """The betas do differ, but they cancel in the first step."""
    lifted.settings("optimizer", {"adam_beta2": 0.95}, {"adam_beta2": 0.999})
    weight, grads = lifted.add("weight", "m.weight", lifted.normal(8, 8)), lifted.normal(2, 8, 8)
    lifted.add("grad", "m.weight", *grads, exact=True)
    lifted.add("optimizer", "optimizer.lr", 0.01, exact=True)
    lifted.add("updated", "m.weight", *(weight - 0.01 * grads / (np.abs(grads) + 1e-8)), exact=True)
    row = next(row for row in judge(*lifted.dumps, lambda *_: 1e-10) if row.key == Key(1, None, "updated", "m.weight"))
    (finding,) = first_divergence(*lifted.dumps, [row._replace(status="diverged")], ("torch", "paddle"))
    assert finding.cause_kind == "unknown"
