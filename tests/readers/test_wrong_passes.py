"""What other comparers let through, each in the format of the tool that does."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

X = np.random.default_rng(0).standard_normal((16, 16)).astype(np.float32)
NAN = float("nan")


def assert_diverged(result, step=1):
    assert (result["status"], result["verdict"], result["findings"][0]["step"]) == (1, "diverged", step)


def test_a_tensor_against_its_reverse(files, diff):
    assert_diverged(diff(files.padiff("a", [X]), files.padiff("b", [X[::-1]])))


def test_a_wrong_second_step(files, diff):
    assert_diverged(diff(files.padiff("a", [X, X]), files.padiff("b", [X, X + 1])), step=2)


@pytest.mark.parametrize("reference", [X, X * NAN])
def test_a_tensor_of_nan(files, diff, reference):
    a, b = files.pickled("a.npy", {"logits": reference}), files.pickled("b.npy", {"logits": X * NAN})
    assert_diverged(diff(a, b, "--allow-pickle"))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_scale_error_of_four_percent(files, diff, dtype):
    for name, scale in (("a", 1), ("b", 1.04)):
        save_file({"hidden": (X * scale).astype(dtype)}, files.path(name))
    assert_diverged(diff(files.path("a"), files.path("b")))


@pytest.mark.parametrize(("a", "b"), [(X * 1e-6, X * -1e-6), (X, X.T), (X, -X)], ids=["tiny", "transposed", "negated"])
def test_the_same_magnitudes(files, diff, a, b):
    assert_diverged(diff(files.arrays("a.npz", grad=a), files.arrays("b.npz", grad=b)))


def test_equally_truncated_logs(files, refusal):
    a, b = (files.write(name, files.anchors([3, 2])) for name in "ab")
    assert "10 steps are required, but it ends at step 2" in refusal(a, b, "--steps", 10)


def test_nan_against_nan(files, diff):
    a, b = (files.write(name, files.anchors([3, NAN])) for name in "ab")
    assert_diverged(diff(a, b), step=2)


def test_a_golden_step_that_is_nan_on_both_sides(files, refusal):
    assert "cannot tell a NaN" in refusal(*(files.losses("golden", name, [3, NAN, 1]) for name in "ab"))


def test_a_golden_step_that_is_absent_on_both_sides(files, refusal):
    assert "step 2 is missing" in refusal(*(files.losses("golden", name, {1: 3, 3: 1}) for name in "ab"))
