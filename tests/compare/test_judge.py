import math
from pathlib import Path

import numpy as np
import pytest

from alignment.compare.judge import comparable, judge
from alignment.dump.digest import digest_of
from alignment.dump.dtypes import encode
from alignment.dump.keys import Key
from alignment.dump.model import ArrayStorage, Dump, Piece, Tensor

VALUES = np.random.default_rng(0).standard_normal((64, 64))


def tensor(values, dtype="float32", kind="output", name="x", step=1, **fields):
    return Tensor.of(Key(step, None, kind, name), encode(np.asarray(values), dtype), dtype, **fields)


def rows(ours, theirs, **options):
    sides = zip(("torch", "paddle"), (ours, theirs), strict=True)
    return judge(*(Dump(Path(s), {t.key: t for t in each}, info={"side": s}) for s, each in sides), **options)


def row(a, b, **options):
    (only,) = rows([a], [b], **options)
    return only


def digest_only(values, algorithm="xxh3"):
    raw = np.asarray(values, np.float32)
    digest = digest_of([raw], "float32", raw.shape, algorithm)
    piece = Piece(raw.shape, (0,) * raw.ndim, None, digest, bool(np.isfinite(raw).all()))
    return Tensor(Key(1, None, "output", "x"), "float32", raw.shape, [piece])


def with_copy(values, copy):
    whole = tensor(values)
    whole.copies.append((whole.pieces[0], Piece(whole.shape, (0, 0), ArrayStorage(np.float32(copy)), rank=3)))
    return whole


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("wrong", [VALUES[::-1, ::-1], VALUES.T, -VALUES, VALUES * 1.04, VALUES * 0.96, VALUES * 0])
def test_the_wrong_passes_of_other_tools_fail(dtype, wrong):
    assert row(tensor(VALUES, dtype), tensor(VALUES, dtype)).status == "bitwise"
    assert row(tensor(VALUES, dtype), tensor(wrong, dtype)).status == "diverged"


def test_small_gradients_against_their_negation_fail():
    assert row(tensor(VALUES * 1e-6), tensor(VALUES * -1e-6)).rel_l2 == pytest.approx(2)


@pytest.mark.parametrize(
    ("dtype", "noise"),
    [("float64", 1e-13), ("float32", 1e-6), ("float32", 1e-5), ("float16", 5e-4), ("bfloat16", 3e-3)],
)
def test_honest_noise_is_rounding(dtype, noise):
    noisy = VALUES * (1 + noise * np.random.default_rng(1).standard_normal(VALUES.shape))
    assert row(tensor(VALUES, dtype), tensor(noisy, dtype)).status == "rounding"


def test_both_norms_must_hold():
    spike = np.r_[1.0, np.full(10_000, 0.05)]
    spread = row(tensor(spike), tensor(spike + 2e-5))
    assert (spread.status, spread.rel_max < spread.limit) == ("diverged", True)
    flat = np.ones(10_000)
    single = row(tensor(flat), tensor(np.r_[flat[1:], 1.001]))
    assert (single.status, single.rel_l2 < single.limit, single.worst_index) == ("diverged", True, (9999,))


def test_the_limit_is_the_callers_but_never_for_integers():
    assert row(tensor([100.0]), tensor([101.0]), limit=lambda a, b: 0.5).status == "rounding"
    assert row(tensor([100.0]), tensor([101.0]), limit=lambda a, b: math.nan).status == "diverged"
    for dtype, a, b in [("int64", 2**62, 2**62 + 1), ("bool", True, False)]:
        assert row(tensor([a], dtype), tensor([b], dtype), limit=lambda a, b: 5.0).status == "diverged"


def test_the_sign_of_zero_is_rounding():
    assert row(tensor([0.0]), tensor([-0.0])).status == "rounding"


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("make", [tensor, digest_only])
def test_nonfinite_values_fail_even_when_equal(make, bad):
    found = row(make([1, bad]), make([1, bad]))
    assert (found.status, found.problem, math.isnan(found.error)) == ("diverged", "nonfinite", True)


def test_choices_are_sets():
    def choice(values):
        return tensor(values, "int64", "choice")

    ours = choice([[1, 2], [3, -1], [5, 6]])
    assert row(ours, choice([[2, 1], [-1, 3], [5, 6]])).status == "bitwise"
    found = row(ours, choice([[2, 1], [3, 4], [6, 7]]))
    assert (found.status, found.problem, found.worst_index) == ("diverged", "choice", (1,))
    assert found.detail == "2 of 3 rows differ; the first has [-1] on torch, [4] on paddle"


@pytest.mark.parametrize("shape", [(3, 2), (6,), (1, 2, 3), (2, 4)])
def test_another_shape_fails(shape):
    found = row(tensor(np.ones((2, 3)), sequence_axes=(0,)), tensor(np.ones(shape), sequence_axes=(0,)))
    assert (found.status, found.problem) == ("diverged", "shape")
    assert found.detail == f"[2, 3] on torch, {list(shape)} on paddle"


def padded(length, factor=1.0):
    hidden = np.arange(2 * 60 * 3).reshape(2, 60, 3)[:, :length] * factor
    return [
        tensor(np.ones((2, length)), "int64", "batch", sequence_axes=(1,)),
        tensor(hidden, sequence_axes=(1,)),
    ]


def test_unequal_lengths_fail_the_batch_and_the_rest_is_still_compared():
    batch, hidden = rows(padded(58), padded(60))
    assert (batch.status, batch.problem) == ("diverged", "length")
    assert batch.detail == "sequence length 58 on torch, 60 on paddle"
    assert (hidden.status, hidden.error) == ("rounding", 0)
    assert rows(padded(60), padded(58, 2.0))[1].rel_l2 == pytest.approx(1)
    a, b = comparable(padded(60)[1], padded(58)[1])
    np.testing.assert_array_equal(a.read(), b.read())


def test_unequal_lengths_fail_when_no_batch_was_captured():
    assert row(padded(58)[1], padded(60)[1]).problem == "length"


def test_dtypes_of_weights_must_be_equal_and_others_compare_by_value():
    weight = row(tensor([1.0], "float32", "weight"), tensor([1.0], "bfloat16", "weight"))
    assert (weight.status, weight.problem, weight.detail) == (
        "diverged",
        "dtype",
        "float32 on torch, bfloat16 on paddle",
    )
    for values in ([1.0], VALUES):
        output = row(tensor(values), tensor(values, "bfloat16"))
        assert (output.status, output.limit) == ("rounding", 2e-2)
        assert "float32 on torch, bfloat16 on paddle" in output.detail


def test_copies_are_checked_on_either_side_although_the_sides_agree():
    for side, pair in [("torch", slice(None)), ("paddle", slice(None, None, -1))]:
        found = row(*[with_copy(VALUES, VALUES * 2), tensor(VALUES)][pair])
        assert (found.status, found.problem, found.rel_max) == ("diverged", "copies", 1)
        assert f"rank 0 and rank 3 of {side}" in found.detail
    assert row(with_copy(VALUES, VALUES), tensor(VALUES)).status == "bitwise"
    assert row(with_copy(VALUES, VALUES * (1 + 1e-6)), tensor(VALUES)).status == "rounding"
    assert row(with_copy(VALUES, VALUES * np.nan), tensor(VALUES)).problem == "copies"


def test_copies_with_unequal_digests_and_no_values_are_undecided():
    ours = digest_only([1.0])
    ours.copies.append((ours.pieces[0], digest_only([2.0]).pieces[0]))
    found = row(ours, digest_only([1.0]))
    assert (found.status, found.problem) == ("undecided", "copies")


def test_digests_alone_prove_equality_and_nothing_else():
    assert row(digest_only(VALUES), digest_only(VALUES)).status == "bitwise"
    assert row(digest_only(VALUES), digest_only(VALUES.T)).status == "undecided"
    mixed = row(digest_only(VALUES), digest_only(VALUES, "sha256"))
    assert (mixed.status, "different algorithms" in mixed.detail) == ("undecided", True)


def test_one_sided_tensors_take_their_place_in_the_order():
    def named(*names):
        return [tensor([1.0], name=name[0], step=int(name[1])) for name in names]

    found = rows(named("a1", "c1", "d1", "b2"), named("a1", "b1", "c1", "a2", "b2", "a3"))
    assert [f"{each.key.name}{each.key.step}" for each in found] == ["a1", "b1", "c1", "d1", "a2", "b2", "a3"]
    assert [(each.status, each.detail) for each in found[1:4]] == [
        ("missing", "only on paddle"),
        ("bitwise", ""),
        ("missing", "only on torch"),
    ]


@pytest.mark.parametrize(
    ("other", "resolution", "status"),
    [
        (2.345, 1e-3, "rounding"),
        (2.346, 1e-3, "rounding"),
        (2.347, 1e-3, "diverged"),
        (2.3454, 0, "rounding"),
        (2.3457, 0, "diverged"),
        (np.nan, 1e-3, "diverged"),
    ],
)
def test_printed_numbers_agree_within_their_resolution(other, resolution, status):
    printed = tensor(2.345, "float64", resolution=1e-3)
    assert row(printed, tensor(other, "float64", resolution=resolution), limit=lambda a, b: 0.0).status == status


def test_a_printed_zero():
    zero = tensor(0.0, "float64", resolution=1e-3)
    assert [row(zero, tensor(x, "float64")).status for x in (4e-4, 6e-4)] == ["rounding", "diverged"]
