"""Verdicts on sketches: rounding passes, faults do not, and what a sketch cannot see is undecided."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.compare.diff import diff_dumps
from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump
from alignment.dump.writer import DumpWriter, Label, Place

KEY, GRADIENT = Key(1, 0, "output", "x"), Key(1, 0, "output_grad", "x")
NOISE = {"float64": 1e-13, "float32": 2e-6, "bfloat16": 4e-3}
LAYOUTS = [None, 0, 1, "summed"]


def swapped(x, first, second):
    x = x.copy()
    x[first], x[second] = x[second].copy(), x[first].copy()
    return x


def with_values(x, where, value):
    x = x.copy()
    x[where] = value
    return x


FAULTS = {
    "transpose": lambda x: x.T,
    "reverse": lambda x: x[::-1, ::-1],
    "negation": lambda x: -x,
    "swapped rows": lambda x: swapped(x, 3, 35),
    "swapped columns": lambda x: swapped(x.T, 0, 16).T,
    "swapped experts": lambda x: swapped(x, slice(0, 16), slice(16, 32)),
    "one element": lambda x: with_values(x, (5, 7), x[5, 7] + 5 * x.std()),
    "scale": lambda x: 1.04 * x,
    "zero": lambda x: 0 * x,
}


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    """`layout` is the axis along which two ranks share each matrix, or `summed`."""

    def write(tensors, dtype="float32", layout=None, sketch=True):
        path, ranks = tmp_path_factory.mktemp("side"), 1 if layout is None else 2
        for rank in range(ranks):
            writer = DumpWriter(path, rank=rank, world_size=ranks, sketch=sketch)
            for key, values in (tensors if isinstance(tensors, dict) else {KEY: tensors}).items():
                piece, place = np.asarray(values), None
                if piece.ndim == 2 and layout == "summed":
                    piece, place = piece * (0.25, 0.75)[rank], Place(piece.shape, (0, 0), rank, 2)
                elif piece.ndim == 2 and layout is not None:
                    offset = tuple(rank * size // 2 * (axis == layout) for axis, size in enumerate(piece.shape))
                    piece, place = np.split(piece, 2, layout)[rank], Place(piece.shape, offset)
                writer.add(Label(key, dtype, place=place), encode(piece, dtype))
            writer.finish({})
        return open_dump(path)

    return write


def normal(seed, shape=(64, 64)):
    return np.random.default_rng(seed).standard_normal(shape)


def rounded(x, dtype="float32"):
    return x * (1 + NOISE[dtype] * normal(10**6, x.shape))


def status(a, b):
    return diff_dumps(a, b).rows[0].status


@settings(max_examples=60)
@given(
    st.integers(0, 999),
    st.sampled_from(list(NOISE)),
    st.sampled_from([1e-20, 1e-6, 1, 1e20]),
    st.sampled_from(list(itertools.product(LAYOUTS, LAYOUTS))),
    st.booleans(),
    st.sampled_from(list(FAULTS)),
)
def test_rounding_passes_and_a_fault_fails_in_any_layout(write, seed, dtype, size, layouts, full, fault):
    x = size * normal(seed)
    a = write(x, dtype, layouts[0], sketch=not full)
    assert status(a, write(rounded(x, dtype), dtype, layouts[1])) == "rounding"
    assert status(a, write(FAULTS[fault](rounded(x, dtype)), dtype, layouts[1])) == "diverged"


@pytest.mark.parametrize(("dtype", "error"), [("float64", 3e-10), ("float32", 1.5e-4)])
def test_three_times_the_limit_fails_and_the_limit_itself_is_undecided(write, dtype, error):
    x, change = normal(0), normal(1)
    assert status(write(x, dtype), write(x + error * change, dtype)) == "diverged"
    result = diff_dumps(write(x, dtype), write(x + error / 3 * change, dtype))
    assert (result.exit_status, "too near to decide" in result.error) == (2, True)


def test_the_result_says_what_its_evidence_bounds(write):
    x = normal(0)
    result = diff_dumps(write(x), write(rounded(x), sketch=False))
    assert (result.passed, result.evidence) == (True, "sketches")
    assert result.max_error == pytest.approx(NOISE["float32"], rel=0.2)
    assert any("only each tensor's L2 error" in note and "1 in 5,000" in note for note in result.notes)
    assert diff_dumps(write(x), write(x), "bitwise").verdict == "bitwise"
    assert not diff_dumps(write(x), write(x, layout=0), "bitwise").passed


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [("scale", "factor", "1.04 times"), ("negation", "sign", "reversed"), ("transpose", "unknown", "sketches")],
)
def test_a_cause_is_named_only_where_the_sketches_prove_it(write, fault, kind, words):
    (finding,) = diff_dumps(write(normal(0)), write(FAULTS[fault](normal(0)))).findings
    assert (finding.cause_kind, words in finding.cause) == (kind, True)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("full", [False, True])
def test_nan_and_inf_never_pass(write, value, full):
    spoilt = with_values(normal(0), (3, 3), value)
    for ours in (spoilt, normal(0)):
        assert diff_dumps(write(ours, sketch=not full), write(spoilt)).rows[0].problem == "nonfinite"


UPPER = np.triu(np.ones((64, 64), bool), 1)
HIDING = {
    "a mask": (UPPER, -1e4),
    "the lowest float": (UPPER, -3.3e38),
    "a mask on nearly all": (~np.pad(np.ones((2, 3), bool), ((0, 62), (0, 61))), -1e9),
    "a mask on a whole shard": (np.s_[32:], -1e9),
    "two masks": (UPPER, np.where(np.arange(UPPER.sum()) % 2, -1e4, -1e30)),
    "an uneven mask": (UPPER, 1e12 * normal(5)[UPPER]),
    "an uneven shard": (np.s_[32:], 1e12 * normal(5)[32:]),
    "large channels": (np.s_[:, :8], 300 * normal(5)[:, :8]),
    "one outlier": ((9, 9), 1e30),
    "a mild outlier": ((9, 9), 2e3),
    "outliers of many sizes": (np.s_[9, :24], 3.0 ** np.arange(2, 26)),
}


@pytest.mark.parametrize("hiding", HIDING)
@pytest.mark.parametrize("dtype", NOISE)
def test_masks_and_outliers_hide_nothing(write, hiding, dtype):
    a = write(with_values(normal(0), *HIDING[hiding]), dtype)
    wrong = normal(0) * (1 + 200 * NOISE[dtype] * (100 if dtype == "float64" else 1))
    for layout in LAYOUTS:
        assert status(a, write(with_values(wrong, *HIDING[hiding]), dtype, layout)) in ("diverged", "undecided")
        clean = with_values(rounded(normal(0), dtype), *HIDING[hiding])
        assert status(a, write(clean, dtype, layout)) in ("rounding", "undecided")


@pytest.mark.parametrize("hiding", ["a mask", "a mask on a whole shard", "one outlier"])
def test_the_rest_beside_a_clear_mask_is_judged(write, hiding):
    x = normal(0)
    a, clean, negated = (with_values(each, *HIDING[hiding]) for each in (x, rounded(x), -x))
    assert [status(write(a), write(b, layout=0)) for b in (clean, negated)] == ["rounding", "diverged"]


@pytest.mark.parametrize("dtype", NOISE)
@pytest.mark.parametrize("spread", [0.5, 3])
def test_the_gradient_of_logits_passes_although_its_labels_stand_out(write, dtype, spread):
    def gradient(logits):
        probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        return {GRADIENT: probabilities - np.eye(*logits.shape)[:, ::-1]}

    logits = spread * normal(0, (32, 4096))
    noisy = logits + NOISE[dtype] * normal(1, logits.shape)
    assert status(write(gradient(logits), dtype), write(gradient(noisy), dtype, 1)) == "rounding"


def test_gradients_beside_large_rows_are_judged_unless_they_are_only_rounding(write):
    def gradient(rest):
        return write({GRADIENT: with_values(rest, np.s_[:, :8], 1 + 0.1 * normal(0)[:, :8])})

    assert status(gradient(1e-8 * normal(1)), gradient(1e-8 * normal(2))) == "rounding"
    assert status(gradient(1e-8 * normal(1)), gradient(-1e-8 * normal(1))) == "diverged"
    assert status(gradient(3e-6 * normal(1)), gradient(3e-6 * normal(2))) != "rounding"


def test_copies_that_differ_between_ranks_fail(tmp_path, write):
    for rank in (0, 1):
        writer = DumpWriter(tmp_path, rank=rank, world_size=2, sketch=True)
        writer.add(Label(KEY, "float64"), normal(0) * (1 + 1e-8 * rank))
        writer.finish({})
    assert diff_dumps(write(normal(0), "float64"), open_dump(tmp_path)).findings[0].cause_kind == "copies"


def adam(dtype, noise=0.0, lr=1e-3, decay=0.1, steps=2, reported_lr=None):
    """AdamW on one matrix, from gradients with errors of `noise` times their usual size."""
    weight = decode(encode(0.02 * normal(0, (128, 128)), dtype), dtype).astype(np.float64)
    tensors, first, second = {Key(1, None, "weight", "w"): weight}, 0.0, 0.0
    for step in range(1, steps + 1):
        grad = 1e-3 * (normal(step, weight.shape) + noise * normal(-step % 99, weight.shape))
        first, second = 0.9 * first + 0.1 * grad, 0.95 * second + 0.05 * grad**2
        move = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.95**step)) + 1e-8)
        weight = decode(encode(weight * (1 - lr * decay) - lr * move, dtype), dtype).astype(np.float64)
        tensors[Key(step, None, "grad", "w")] = grad
        tensors[Key(step, None, "optimizer", "optimizer.lr")] = reported_lr or lr
        tensors[Key(step, None, "updated", "w")] = weight
    return tensors


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("full", [False, True])
def test_an_update_is_judged_by_its_change(write, dtype, full):
    a = write(adam(dtype), dtype, sketch=not full)
    clean = diff_dumps(a, write(adam(dtype, NOISE[dtype]), dtype, 0))
    assert clean.passed and any("sketches pass an update" in gap for gap in clean.untested)
    for fault in ({"decay": 0}, {"lr": 1.001e-3, "reported_lr": 1e-3}):
        result = diff_dumps(a, write(adam(dtype, NOISE[dtype], **fault), dtype, 0))
        first = next(row for row in result.rows if row.status == "diverged")
        assert (first.key, first.rule) == (Key(1, None, "updated", "w"), "change")


def test_steps_that_bf16_gradients_turn_around_pass_and_a_wrong_rate_does_not(write):
    def run(noise, **options):
        dump = write(adam("float32", noise, **options))
        for key, tensor in dump.tensors.items():
            tensor.dtype = "bfloat16" if key.kind in ("weight", "grad") else tensor.dtype
        return dump

    def updates(other):
        return {row.status for row in diff_dumps(run(0), other).rows if row.key.kind == "updated"}

    assert updates(run(1e-2)) == {"rounding"}
    assert updates(run(1e-2, lr=1.1e-3, reported_lr=1e-3)) == {"diverged"}


def test_a_small_step_is_judged_until_the_weights_rounding_hides_it(write):
    a, b = (write(adam("float32", lr=lr, reported_lr=3e-7)) for lr in (3e-7, 6e-7))
    assert diff_dumps(a, b).verdict == "diverged"
    result = diff_dumps(*(write(adam("float32", noise, lr=1e-8)) for noise in (0, 1e-6)))
    assert result.passed and any("too small to judge" in gap for gap in result.untested)


def test_a_gradient_that_is_zero_but_for_rounding_raises_no_alarm_and_a_small_wrong_one_does(write):
    def gradients(small):
        return write(
            {Key(1, None, "grad", "key.bias"): small.reshape(-1), Key(1, None, "grad", "key.weight"): normal(0)}
        )

    assert diff_dumps(gradients(1e-8 * normal(1)), gradients(1e-8 * normal(2))).passed
    assert diff_dumps(gradients(1e-8 * normal(1)), gradients(-1e-8 * normal(1))).verdict == "diverged"
    assert diff_dumps(gradients(1e-3 * normal(1)), gradients(1e-3 * normal(2))).verdict == "diverged"
