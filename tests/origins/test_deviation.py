"""The distance and the drift of a native tensor from its truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.compare.deviation import STANDARD_ERRORS, deviation
from alignment.dump.keys import Key
from alignment.dump.model import Tensor

SHAPES = st.sampled_from([(4000,), (60, 70), (3, 20, 64), (500, 600)])


def measured(native, truth):
    return deviation(*(Tensor.of(Key(1, 0, "output", "m"), np.asarray(each, np.float64)) for each in (native, truth)))


@given(st.integers(0, 999), SHAPES, st.integers(-200, 200))
def test_distances_and_a_seeded_drift_are_recovered_at_any_scale(seed, shape, exponent):
    random = np.random.default_rng(seed)
    truth = random.normal(size=shape)
    error = 0.01 * truth + 0.002 * random.normal(size=shape)
    found = measured((truth + error) * 10.0**exponent, truth * 10.0**exponent)
    assert found.rel_l2 == pytest.approx(np.linalg.norm(error) / np.linalg.norm(truth))
    assert found.rel_max == pytest.approx(np.abs(error).max() / np.abs(truth).max())
    scale, offset = found.drifts
    assert abs(scale.size - 0.01) < STANDARD_ERRORS * scale.uncertainty < 1e-3
    assert abs(offset.size) < STANDARD_ERRORS * offset.uncertainty


@pytest.mark.parametrize("shared", [(40, 1), (1, 40)])
def test_a_rounding_that_a_whole_row_or_column_shares_counts_as_one_sample(shared):
    random = np.random.default_rng(0)
    truth = random.normal(size=(40, 40))
    alone, together = (measured(truth * (1 + 1e-3 * random.normal(size=size)), truth) for size in ((40, 40), shared))
    assert together.drifts[0].uncertainty > 2.5 * alone.drifts[0].uncertainty


def test_a_spike_counts_as_one_element():
    assert measured(np.eye(1, 900)[0] + 1e-9, np.eye(1, 900)[0]).elements == 1
    assert measured(np.ones(900), np.ones(900)).elements == 900


@pytest.mark.parametrize(
    ("native", "truth"), [([1, 2], [0, 0]), ([np.nan, 1], [1, 1]), ([1, 1], [np.inf, 1]), ([], [])]
)
def test_there_is_no_deviation_from_zero_or_with_values_that_are_not_finite(native, truth):
    assert measured(native, truth) is None
