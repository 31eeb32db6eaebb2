from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.compare.findings import failing
from alignment.compare.noise import Measured, arbitrate, nearer_truth
from alignment.dump.dtypes import encode, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

OUTPUT, SCORES, CHOICE = (Key(1, 0, kind, "m") for kind in ("output", "scores", "choice"))
TRUTH = np.random.default_rng(0).normal(size=(40, 8))


def dump(values):
    return Dump(Path(), {key: Tensor.of(key, value) for key, value in values.items()})


def side(name, noise, truth=TRUTH):
    native = truth * (1 + noise * np.random.default_rng(len(name)).normal(size=truth.shape))
    return Measured(name, dump({OUTPUT: native.astype(np.float32)}), dump({OUTPUT: truth}))


def chooser(name, scores, choice):
    truth = {SCORES: np.array([[1.0, 1 + 1e-8, 0.0]]), CHOICE: np.array([[1]])}
    return Measured(name, dump({SCORES: np.array([scores], np.float32), CHOICE: np.array([[choice]])}), dump(truth))


def test_equal_noise_passes_whatever_its_size():
    for noise in (1e-7, 1e-2):
        judged = arbitrate(side("a", noise), side("bb", noise))
        assert not failing([*judged.logic, *judged.native]) and judged.native[0].limit < 20 * noise


def test_a_difference_in_logic_shows_far_below_the_noise():
    assert failing(arbitrate(side("a", 1e-2), side("bb", 1e-2, TRUTH * (1 + 1e-8))).logic)


def test_the_noisier_side_is_said_to_lose_precision_even_when_it_is_the_reference():
    a, b = side("a", 1e-4), side("bb", 1e-7)
    judged = arbitrate(a, b)
    assert judged.lossy == {OUTPUT: "a"} and judged.native[0].detail.startswith("a loses precision")
    assert nearer_truth(a, b, OUTPUT) == "bb"


def test_a_flip_is_forgiven_only_at_a_near_tie():
    reference = chooser("a", [1.0, 1 + 2e-7, 0.0], 1)
    assert not failing(arbitrate(reference, chooser("b", [1 + 2e-7, 1.0, 0.0], 0)).native)
    assert [row.key for row in failing(arbitrate(reference, chooser("b", [1 + 2e-7, 1.0, 0.0], 2)).native)] == [CHOICE]


WIDE = np.random.default_rng(1).normal(size=(64, 64))


def narrow(name, fault=np.asarray, key=OUTPUT, truth=WIDE, dtype="bfloat16"):
    """A side whose module rounds twice, and then applies `fault` in native precision only."""
    inner = truth * (1 + roundoff("bfloat16") / 2 * np.random.default_rng(list(name.encode())).normal(size=truth.shape))
    native = Dump(Path(), {key: Tensor.of(key, encode(fault(inner), dtype), dtype)}, info={"precision": "bfloat16"})
    return Measured(name, native, dump({key: truth}))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x: x * 1.03, "0.03 of their size too large"),
        (lambda x: x * 0.99, "0.01 of their size too small"),
        (lambda x: x + 0.01, "too high"),
        (lambda x: x * np.where(np.arange(64) < 16, 1.05, 1), "loses precision"),
        (lambda x: x * (1 + 0.03 * WIDE.T), "loses precision"),
    ],
)
def test_a_fault_does_not_widen_its_own_bound(fault, words, order, dtype):
    judged = arbitrate(*[narrow("good", dtype=dtype), narrow("bad", fault, dtype=dtype)][::order])
    assert judged.lossy == {OUTPUT: "bad"} and words in judged.native[0].detail and not failing(judged.logic)


@pytest.mark.parametrize("mask", [-1e9, -np.inf])
def test_a_mask_does_not_hide_a_drift(mask):
    truth = np.where(np.triu(np.ones((64, 64), bool)), mask, WIDE)
    assert not failing(arbitrate(narrow("a", truth=truth), narrow("b", truth=truth)).native)
    bad = narrow("b", lambda x: np.where(truth == mask, x, x * 1.01), truth=truth)
    assert arbitrate(narrow("a", truth=truth), bad).lossy == {OUTPUT: "b"}


def test_a_constant_that_is_rounded_on_one_side_is_no_drift():
    assert not failing(arbitrate(narrow("a"), narrow("b", lambda x: x * (1 + roundoff("bfloat16")))).native)


def test_a_drift_that_both_sides_share_is_no_difference():
    assert not failing(arbitrate(narrow("a", lambda x: x * 1.01), narrow("b", lambda x: x * 1.01)).native)


@given(st.integers(0, 10_000), st.sampled_from([(), (3,), (16,), (2, 5), (1, 300), (300, 1), (40, 40)]), st.booleans())
def test_honest_rounding_has_no_drift_at_any_size(seed, shape, by_row):
    random = np.random.default_rng(seed)
    truth = np.asarray(random.normal(size=shape))

    def rounded_norm(values):
        return values * (1 + roundoff("bfloat16") * random.uniform(-1, 1, size=(*shape[:-1], 1)[: len(shape)]))

    sides = (narrow(f"{name}{seed}", rounded_norm if by_row else np.asarray, truth=truth) for name in "ab")
    assert not failing(arbitrate(*sides).native)


def test_gradients_that_are_accumulated_in_another_dtype_fail():
    key = Key(1, None, "grad", "m.weight")
    (row,) = arbitrate(narrow("a", key=key), narrow("b", key=key, dtype="float32")).native
    assert (row.status, row.problem) == ("diverged", "dtype") and "bfloat16 on A, float32 on B" in row.detail


@pytest.mark.parametrize(
    ("ours", "theirs", "passed"), [(0.0, 0.0, True), (3e-3, 3e-3, True), (0.0, 3e-3, False), (3e-3, 0.1, False)]
)
def test_an_update_may_have_the_noise_of_the_quieter_optimizer(ours, theirs, passed):
    before, after = Key(1, None, "weight", "m.weight"), Key(1, None, "updated", "m.weight")
    weight, move = (TRUTH / 10).astype(np.float32), 1e-3 * np.sign(TRUTH[::-1])

    def optimizer(name, noise):
        noisy = move * (1 + noise * np.random.default_rng(len(name)).normal(size=move.shape))
        native = dump({before: weight, after: (weight + noisy).astype(np.float32)})
        truth = dump({before: weight.astype(np.float64), after: weight + move})
        native.info["isolated"] = truth.info["isolated"] = True
        return Measured(name, native, truth)

    assert (not failing(arbitrate(optimizer("a", ours), optimizer("bb", theirs)).native)) == passed


def test_a_few_gradients_that_rounding_switched_off_are_held_only_to_the_wider_ratio():
    def side_with_flips(name, rows):
        flipped = np.isin(np.arange(64), rows)[:, None] & (np.abs(WIDE) < 1) & (np.arange(64) < 16 * len(rows))
        return narrow(name, lambda x: np.where(flipped, 0, x))

    (row,) = arbitrate(side_with_flips("a", [3]), side_with_flips("b", [7, 20, 31, 40])).native
    assert row.status == "rounding" and row.rel_l2 > 0.1


def test_a_small_bias_gradient_is_zero_only_if_the_lifted_runs_say_so():
    weight, bias = (Key(1, None, "grad", f"m.{name}") for name in ("weight", "bias"))

    def measured(name, rng):
        truth = {weight: WIDE, bias: WIDE[0] / 1e4}
        native = {
            key: (each * (1 + 1e-3 * rng.normal(size=each.shape))).astype("float32") for key, each in truth.items()
        }
        return Measured(name, dump(native), dump(truth))

    row = arbitrate(measured("a", np.random.default_rng(0)), measured("b", np.random.default_rng(1))).native[1]
    assert (row.key, row.status, row.rule) == (bias, "rounding", "") and row.error > 1e-3


@pytest.mark.parametrize(("rows", "remark"), [(1, True), (64, False)])
def test_an_error_in_few_gradients_still_fails_but_says_that_it_may_be_chance(rows, remark):
    key, wrong = Key(1, 0, "output_grad", "m"), WIDE.copy()
    wrong[:rows] += 1e-3 * np.random.default_rng(2).normal(size=(rows, 64))
    a, b = (Measured(n, dump({key: x.astype("float32")}), dump({key: WIDE})) for n, x in (("a", WIDE), ("b", wrong)))
    (row,) = arbitrate(a, b).native
    assert (row.status, row.problem, "another seed" in row.detail) == ("diverged", "precision", remark)
