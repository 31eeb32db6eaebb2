"""A mask or an outlier does not hide the rest of its tensor."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.compare.diff import diff_dumps
from alignment.dump.dtypes import encode, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

VALUES = np.random.default_rng(0).normal(size=(32, 32))
FUTURE = np.triu(np.ones((32, 32), bool), 1)
LOWEST = float(np.finfo(np.float32).min)
COVERS = {
    "lowest": lambda x: np.where(FUTURE, LOWEST / 2, x),
    "infinite": lambda x: np.where(FUTURE, -np.inf, x),
    "added": lambda x: x - 1e4 * FUTURE,
    "nearly all": lambda x: np.where(np.eye(32, dtype=bool), x, -1e9),
    "two levels": lambda x: x - 1e4 * FUTURE - 1e9 * (np.arange(32) > 28),
    "infinite and finite": lambda x: np.where(FUTURE, -np.inf, x - 1e9 * (np.arange(32) == 1)),
    "both signs": lambda x: np.where(FUTURE | FUTURE[::-1], 1e12 * np.sign(VALUES), x),
    "one outlier": lambda x: np.where(VALUES.max() == VALUES, 400.0, x),
    "small outlier": lambda x: np.where(VALUES.max() == VALUES, 1.0, x * 1e-9),
    "channel": lambda x: np.where(np.arange(32) == 3, VALUES * 1e7, x),
    "graded": lambda x: np.where(np.eye(32, dtype=bool), 2.0 ** np.arange(32), x),
}


def diff(ours, theirs, dtype="float32", kind="output", precision="", their_dtype=None):
    key, dumps = Key(1, 0, kind, "x"), []
    for side, values, stored in (("a", ours, dtype), ("b", theirs, their_dtype or dtype)):
        tensor = Tensor.of(key, encode(np.asarray(values, np.float64), stored), stored)
        dumps.append(Dump(Path(side), {key: tensor}, info={"precision": precision}))
    return diff_dumps(*dumps)


@pytest.mark.parametrize("cover", COVERS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_the_rest_is_judged_by_its_own_size(cover, dtype):
    cover, noise = COVERS[cover], np.random.default_rng(1).normal(size=VALUES.shape)
    assert diff(cover(VALUES), cover(VALUES + roundoff(dtype) * noise), dtype).passed
    for wrong in (-VALUES, noise, VALUES * (1 + 100 * roundoff(dtype) + 1e-2)):
        assert diff(cover(VALUES), cover(wrong), dtype).exit_status == 1


@pytest.mark.parametrize("cover", ["lowest", "infinite", "added", "one outlier"])
def test_the_cause_and_the_worst_element_are_those_of_the_rest(cover):
    cover = COVERS[cover]
    finding = diff(cover(VALUES), cover(-VALUES)).findings[0]
    assert finding.cause_kind == "sign" and "judged without its" in finding.cause
    spike = (np.arange(32)[:, None] == 20) & (np.arange(32) == 4)
    assert diff(cover(VALUES), cover(VALUES + 0.01 * spike)).findings[0].worst_index == [20, 4]


def test_a_large_tensor_is_cut_as_a_small_one_is():
    values = np.random.default_rng(0).normal(size=(700, 700))
    spike = np.arange(values.size).reshape(values.shape) == 400_000
    assert diff(np.where(spike, 300.0, values), np.where(spike, 300.0, values * 1.00001)).passed
    assert diff(np.where(spike, 300.0, values), np.where(spike, 300.0, values * 1.0001)).exit_status == 1


def test_a_pure_mask_must_be_zero_elsewhere():
    assert diff(-1e9 * FUTURE, -1e9 * FUTURE + 0.5 * np.eye(32)).exit_status == 1


def test_an_equal_infinite_mask_passes_bit_for_bit_and_is_listed():
    result = diff(COVERS["infinite"](VALUES), COVERS["infinite"](VALUES))
    assert (result.verdict, any("treated as a mask" in gap for gap in result.untested)) == ("bitwise", True)


@pytest.mark.parametrize(
    ("ours", "theirs", "kind"),
    [
        ([1, -np.inf, 2], [1, 2, -np.inf], "output"),
        ([1, -np.inf], [1, LOWEST], "output"),
        ([1, LOWEST], [1, -np.inf], "output"),
        ([1, -np.inf, np.nan], [1, -np.inf, np.nan], "output"),
        ([1, np.inf], [1, np.inf], "output"),
        ([-np.inf, -np.inf], [-np.inf, -np.inf], "output"),
        ([1, -np.inf], [1, -np.inf], "grad"),
        ([1, -np.inf], [1, -np.inf], "loss"),
    ],
)
def test_any_other_infinity_fails(ours, theirs, kind):
    result = diff(ours, theirs, kind=kind)
    assert (result.exit_status, result.rows[0].problem) == (1, "nonfinite")


def test_the_part_of_a_gradient_that_is_zero_but_for_rounding_is_not_held_to_its_own_size():
    real = np.arange(32) < 4
    ours, theirs = (VALUES * real + 1e-7 * np.random.default_rng(n).normal(size=(32, 32)) for n in (1, 2))
    assert diff(ours, theirs, kind="grad").passed
    assert diff(ours, np.where(real, ours, -ours), kind="grad").exit_status == 1


@given(st.integers(0, 10_000), st.sampled_from([2, 5, 40, 3000]), st.floats(-20, 20), st.sampled_from([0, 1, 2]))
def test_honest_noise_passes_at_any_scale_and_with_heavy_tails(seed, size, exponent, tails):
    random = np.random.default_rng(seed)
    scales = np.exp(tails * random.normal(size=size)) * 10.0**exponent
    values = scales * random.normal(size=size)
    assert diff(values, values + 2e-7 * scales * random.normal(size=size)).passed


def test_probabilities_may_carry_the_error_of_their_logits():
    def softmax(logits):
        return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)

    logits = VALUES + 30 * np.eye(32)
    assert diff(softmax(logits), softmax(logits + 1e-4 * VALUES.T)).passed


@pytest.mark.parametrize("their_dtype", ["bfloat16", "float32"])
def test_a_narrow_tensor_in_a_lifted_run_is_held_to_the_runs_limit(their_dtype):
    assert diff(VALUES, VALUES, "float64", precision="lifted", their_dtype=their_dtype).exit_status == 1
    result = diff(VALUES, VALUES * 1.00001, their_dtype, precision="lifted")
    assert (result.exit_status, result.rows[0].limit) == (1, 1e-10)


@pytest.mark.parametrize(
    ("precision", "ours", "theirs", "status"),
    [
        ("float32", "float32", "bfloat16", 1),
        ("bfloat16", "bfloat16", "float8_e4m3fn", 1),
        ("bfloat16", "bfloat16", "float32", 0),
        ("", "float32", "bfloat16", 0),
    ],
)
def test_a_dtype_that_is_foreign_to_the_run_earns_no_wider_limit(precision, ours, theirs, status):
    assert diff(np.ones(8), np.ones(8), ours, precision=precision, their_dtype=theirs).exit_status == status


@pytest.mark.parametrize("cover", [np.asarray, COVERS["lowest"], COVERS["infinite"]])
@pytest.mark.parametrize(("dtype", "factor"), [("bfloat16", 1.01), ("bfloat16", 0.99), ("float16", 1.002)])
def test_a_16_bit_tensor_that_drifts_within_its_limit_fails(dtype, factor, cover):
    noise = (factor - 1) / 3 * np.random.default_rng(1).normal(size=VALUES.shape)
    with np.errstate(over="ignore"):
        assert diff(cover(VALUES), cover(VALUES * (1 + noise)), dtype).passed
        finding = diff(cover(VALUES), cover(VALUES * factor), dtype).findings[0]
    assert (finding.cause_kind, "too large" in finding.cause) == ("drift", factor > 1)


@pytest.mark.parametrize(
    ("fill", "size", "dtype"), [(-50, 0.02, "float16"), (1, 1e-6, "float32"), (1e4 * np.sign(VALUES), 1, "float16")]
)
def test_a_fill_of_any_size_that_covers_most_of_a_tensor_hides_nothing(fill, size, dtype):
    def cover(values):
        return np.where(np.arange(32) < 26, fill, size * values)

    assert diff(cover(VALUES), cover(VALUES * (1 + roundoff(dtype))), dtype).passed
    assert diff(cover(VALUES), cover(-VALUES), dtype).exit_status == 1


def test_a_table_of_ones_may_hold_its_zeros_as_noise():
    ours, theirs = (np.where(FUTURE, 1e-8 * noise, 1.0) for noise in (VALUES, VALUES.T))
    assert diff(ours, theirs).passed and diff([400, 1e-3, 2e-3], [400, -1e-3, -2e-3]).exit_status == 1


@pytest.mark.parametrize(("kind", "power"), [("first_moment", 1), ("second_moment", 2)])
def test_a_moment_may_hold_noise_where_the_gradient_cancels(kind, power):
    """As for a key's bias, which has a gradient only in the channels that RoPE turns."""
    turned = np.arange(32) % 16 < 7
    ours, theirs = (np.where(turned, VALUES[0], 1e-16 * noise) ** power for noise in VALUES[1:3])
    assert diff(ours, theirs, "float64", kind).passed
    ours, theirs = (np.where(turned, VALUES[0], 1e-4 * small) ** power for small in VALUES[1:3])
    assert diff(ours, theirs, "float64", kind).exit_status == 1
