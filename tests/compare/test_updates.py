"""An update is judged by the change in the weight."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.compare.diff import diff_dumps
from alignment.dump.dtypes import encode
from alignment.dump.keys import Key
from alignment.dump.model import Tensor

WEIGHT, BIAS, GAIN = "net.proj.weight", "net.proj.bias", "net.norm.weight"


def first(result):
    return result.exit_status, result.findings[0].step, result.findings[0].phase, result.findings[0].cause_kind


def change(dump, key, function, dtype=None):
    dtype = dtype or dump.tensors[key].dtype
    dump.tensors[key] = Tensor.of(key, encode(function(dump.tensors[key].read().astype(np.float64)), dtype), dtype)
    return dump


def without(dump, unwanted):
    dump.tensors = {key: tensor for key, tensor in dump.tensors.items() if not unwanted(key)}
    return dump


@settings(max_examples=60)
@given(
    st.sampled_from(["float64", "float32", "bfloat16"]),
    st.sampled_from([0.0, 1e-9, 1e-6, 1e-4, 1e-2]),
    st.sampled_from([(), (BIAS,)]),
    st.sampled_from([1, 3, 12]),
    st.integers(0, 1000),
)
def test_equal_optimizers_pass_whatever_the_rate(train, dtype, lr, zero, steps, seed):
    result = diff_dumps(*(train(side, dtype=dtype, lr=lr, zero=zero, steps=steps, seed=seed) for side in "ab"))
    assert result.passed, result.findings


@pytest.mark.parametrize(
    ("ours", "theirs", "step"),
    [
        ({}, {"decay": 0}, 1),
        ({}, {"eps": 1e-5}, 1),
        ({}, {"beta2": 0.999}, 2),
        ({"lr": 1e-7}, {"lr": 1e-7, "eps": 1e3}, 1),
        ({"dtype": "bfloat16"}, {"dtype": "bfloat16", "eps": 1e-2}, 1),
        ({"dtype": "float64", "lr": 1e-9}, {"dtype": "float64", "lr": 1e-9, "decay": 0.099}, 1),
    ],
)
def test_another_optimizer_fails_at_a_small_rate_by_its_values_alone(train, ours, theirs, step):
    result = diff_dumps(train("a", report=False, **ours), train("b", report=False, **theirs))
    assert first(result)[:3] == (1, step, "update")


def test_the_cause_is_the_setting_that_differs(train):
    assert diff_dumps(train("a"), train("b", decay=0)).findings[0].cause == "weight decay: 0.1 on a, 0 on b"


def test_a_step_that_is_too_small_to_judge_is_called_so(train):
    def gaps(**recipe):
        return " ".join(diff_dumps(train("a", **recipe), train("b", **recipe)).untested)

    assert "too small" not in gaps(lr=1e-4)
    assert "decay is too small to judge" in gaps(lr=1e-6) and "update is too small" not in gaps(lr=1e-6)
    assert "update is too small to judge in steps 1, 2, 3" in gaps(lr=1e-8)
    assert "learning rate was 0" in gaps(lr=0.0)


@pytest.mark.parametrize(("theirs", "kind"), [({"decay": 0}, "decay"), ({"beta2": 0.999}, "optimizer")])
def test_settings_that_differ_fail_where_the_steps_are_too_small_to_show_it(train, theirs, kind):
    result = diff_dumps(train("a", lr=1e-9), train("b", lr=1e-9, **theirs))
    assert (*first(result)[::2], result.findings[0].cause_kind, result.differing) == (1, "update", kind, 0)


def test_a_setting_that_cannot_act_yet_is_no_difference(train):
    assert diff_dumps(train("a", steps=1), train("b", steps=1, beta2=0.999)).passed


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_gradient_that_is_zero_but_for_rounding_raises_no_alarm_and_is_listed(train, dtype):
    a, b = (train(side, dtype=dtype, lr=1e-3, eps=1e-20, zero=[BIAS]) for side in "ab")
    key = Key(1, None, "updated", BIAS)
    assert np.abs(a.tensors[key].read() - b.tensors[key].read()).max() > 1e-3
    result = diff_dumps(a, b)
    assert result.passed and any("zero except for rounding" in gap and BIAS in gap for gap in result.untested)


@pytest.mark.parametrize("factor", [-1, 2, 0.5])
def test_a_tiny_gradient_that_is_a_multiple_of_the_other_is_no_noise(train, factor):
    a, b, key = train("a", zero=[BIAS], steps=1), train("b", zero=[BIAS], steps=1), Key(1, None, "grad", BIAS)
    change(b, key, lambda _: a.tensors[key].read() * factor)
    assert first(diff_dumps(a, b))[:3] == (1, 1, "backward")


def test_a_real_gradient_against_one_that_is_zero_but_for_rounding_fails(train):
    for pair in ([train("a"), train("b", zero=[BIAS])], [train("a", zero=[BIAS]), train("b")]):
        assert first(diff_dumps(*pair))[:3] == (1, 1, "backward")


def test_a_wrong_step_cannot_hide_behind_a_noisy_gradient(train):
    b = change(train("b", zero=[BIAS]), Key(3, None, "updated", BIAS), lambda values: values + np.eye(24)[5] * 1e-3)
    result = diff_dumps(train("a", zero=[BIAS]), b)
    assert (first(result)[:3], result.findings[0].worst_index) == ((1, 3, "update"), [5])


def test_an_update_is_judged_by_its_change_without_the_gradients_too(train):
    def pair(**theirs):
        dumps = train("a", report=False), train("b", report=False, **theirs)
        return diff_dumps(*(without(dump, lambda key: key.kind == "grad") for dump in dumps))

    assert pair().passed and first(pair(eps=1e-3))[:3] == (1, 1, "update")


def test_an_update_whose_start_was_not_captured_is_listed(train):
    result = diff_dumps(*(without(train(side, steps=1), lambda key: key.kind == "weight") for side in "ab"))
    assert result.passed and any("judged on the weight" in gap for gap in result.untested)


def test_float32_scalars_are_rounding_only_where_the_optimizer_is_known_to_hold_them(train):
    a, b = train("a", dtype="float64"), train("b", dtype="float64", beta2=float(np.float32(0.95)))
    assert first(diff_dumps(a, b))[:3] == (1, 2, "update")
    b.settings["optimizer"]["scalar_dtype"] = "float32"
    result = diff_dumps(a, b)
    assert result.passed and any("scalars in float32" in note for note in result.notes)
    wrong = train("b", dtype="float64", decay=0.09)
    wrong.settings["optimizer"]["scalar_dtype"] = "float32"
    assert first(diff_dumps(a, wrong))[:3] == (1, 1, "update")


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"), [("grad", "bfloat16", "float32"), ("updated", "float32", "bfloat16")]
)
def test_unequal_gradient_or_master_dtypes_fail_by_name(train, kind, ours, theirs):
    b = change(train("b", dtype="bfloat16", steps=1), Key(1, None, kind, WEIGHT), np.asarray, theirs)
    result = diff_dumps(train("a", dtype="bfloat16", steps=1), b)
    assert (result.exit_status, result.findings[0].cause) == (1, f"dtype: {ours} on a, {theirs} on b")


def test_a_beta_near_one_magnifies_its_own_rounding_and_no_other_fault(train):
    a, b = (train(side, lr=1e-2, beta2=0.9999) for side in "ab")
    key = Key(3, None, "updated", WEIGHT)
    before = b.tensors[key._replace(step=2)].read()
    assert diff_dumps(a, change(b, key, lambda after: before + (after - before) * (1 + 3e-4))).passed
    assert not diff_dumps(a, change(b, key, lambda after: before + (after - before) * 1.01)).passed


@pytest.mark.parametrize(("fault", "status"), [(0.0, 0), (1e-3, 1)])
def test_an_output_may_follow_a_bias_that_wanders_and_nothing_else(train, fault, status):
    dumps = [train(side, lr=1e-2, eps=1e-20, zero=[BIAS], steps=2) for side in "ab"]
    key, product = Key(2, 0, "output", "net.proj"), np.random.default_rng(0).normal(size=(5, 24))
    for dump, offset in zip(dumps, (0.0, fault), strict=True):
        output = product + dump.tensors[Key(1, None, "updated", BIAS)].read() + offset
        dump.tensors[key] = Tensor.of(key, output.astype(np.float32))
    assert np.abs(dumps[0].tensors[key].read() - dumps[1].tensors[key].read()).max() > 1e-2
    assert diff_dumps(*dumps).exit_status == status


@pytest.mark.parametrize(("recipe", "status"), [({}, 0), ({"decay": 0}, 1)])
def test_the_copies_of_an_update_on_two_ranks_are_judged_by_their_change_too(train, recipe, status):
    ours, second_rank = train("a"), train("c", **recipe)
    for key, tensor in ours.tensors.items():
        tensor.copies.append((tensor.pieces[0], dataclasses.replace(second_rank.tensors[key].pieces[0], rank=1)))
    result = diff_dumps(ours, train("b"))
    assert (result.exit_status, [each.phase for each in result.findings]) == (status, ["update"] * status)


@pytest.mark.parametrize(("dtype", "status"), [("float64", 0), ("float32", 1), ("bfloat16", 1)])
def test_only_float64_can_show_that_the_gradient_of_a_lone_parameter_is_zero(train, dtype, status):
    assert diff_dumps(*(train(side, dtype=dtype, zero=[GAIN]) for side in "ab")).exit_status == status


@pytest.mark.parametrize("name", [BIAS, GAIN])
@pytest.mark.parametrize("fault", [np.zeros_like, np.flip, np.abs])
def test_a_real_gradient_that_is_as_small_as_noise_may_not_be_cut_or_scrambled(train, name, fault):
    a, b = (train(side, dtype="bfloat16", steps=1, zero=[name]) for side in "ab")
    key = Key(1, None, "grad", name)
    assert first(diff_dumps(a, change(b, key, lambda _: fault(a.tensors[key].read()))))[:3] == (1, 1, "backward")


@pytest.mark.parametrize("lr", [1e-5, 1e-3])
def test_another_decay_shows_through_the_noise_of_bfloat16_gradients(train, lr):
    a, b = (train(side, dtype="bfloat16", lr=lr, decay=d, report=False) for side, d in (("a", 0.05), ("b", 0.0)))
    assert first(diff_dumps(a, b))[:3] == (1, 1, "update")


def test_a_late_step_that_is_slightly_too_large_fails(train):
    b, key = train("b", lr=1e-3, steps=12), Key(12, None, "updated", WEIGHT)
    before = b.tensors[key._replace(step=11)].read()
    change(b, key, lambda after: before + (after - before) * 1.002)
    assert first(diff_dumps(train("a", lr=1e-3, steps=12), b))[:3] == (1, 12, "update")


def test_clipping_that_was_not_recorded_is_not_blamed_on_a_known_epsilon(train):
    a, b = train("a", dtype="float64", steps=1), train("b", dtype="float64", steps=1, eps=4e-8)
    b.settings["optimizer"]["adam_eps"] = 1e-8  # to Adam, a quarter of the gradient is four times the epsilon
    (finding,) = diff_dumps(a, b).findings
    assert (finding.cause_kind, finding.cause) == ("clipping", "the factor on the gradient: 1 on a, 0.25 on b")


@pytest.mark.parametrize(("offset", "status"), [(0.0, 0), (0.1, 1)])
def test_a_bias_may_have_wandered_in_steps_that_were_not_captured(train, offset, status):
    dumps = [train(side, lr=1e-3, eps=1e-20, zero=[BIAS], steps=4) for side in "ab"]
    for dump in dumps:
        found = {name: dump.tensors[Key(3, None, "updated", name)].read() for name in (WEIGHT, BIAS, GAIN)}
        late = {key: tensor for key, tensor in dump.tensors.items() if key.step == 4}
        without(dump, lambda key: key.step == 4 or (key.step > 1 and key.kind != "optimizer"))
        starts = [Tensor.of(Key(4, None, "weight", name), values) for name, values in found.items()]
        dump.tensors |= {tensor.key: tensor for tensor in starts} | late
    change(dumps[1], Key(4, None, "weight", BIAS), lambda values: values + offset)
    result = diff_dumps(*dumps)
    assert (result.exit_status, [each.phase for each in result.findings[:1]]) == (status, ["load"] * status)
