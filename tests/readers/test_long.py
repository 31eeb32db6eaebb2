"""A long log takes a faster way, which must give what the usual way gives."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

STEPS = 30
FACTORS = [1 + 2e-7, 1 + 4.9e-5, 1 + 5.2e-5, 1.01, 0.0, math.nan, math.inf]
CHANGES = st.tuples(
    st.integers(0, STEPS - 1), st.integers(1, STEPS), st.sampled_from(["loss", "grad_norm"]), st.sampled_from(FACTORS)
)
FLAGS = [(), ("--gate", "bitwise"), ("--limit", "1e-7"), ("--gate", "bitwise", "--waive", "grad_norm: summed in turn")]
SAME = ("status", "verdict", "compared", "differing", "max_error", "evidence", "findings", "accepted_tensors", "sides")


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kinds=st.tuples(*[st.sampled_from(["raw", "raw", "megatron", "trainer_state"])] * 2),
    changes=st.lists(CHANGES, max_size=3),
    flags=st.sampled_from(FLAGS),
)
def test_the_result_is_the_same(files, diff, kinds, changes, flags):
    values = np.random.default_rng(0).uniform(0.5, 9, (STEPS, 2)).astype(np.float32).tolist()
    ours, theirs = ([{"loss": loss, "grad_norm": norm} for loss, norm in values] for _ in "ab")
    for start, length, term, factor in changes:
        for record in theirs[start : start + length]:
            record[term] = float(np.float32(record[term] * factor))
    words = (files.log(kinds[0], "a", ours), files.log(kinds[1], "b", theirs), *flags)
    usual = diff(*words)
    with (
        mock.patch("alignment.dump.readers.history_tensors.MOST_AS_OBJECTS", 0),
        mock.patch("alignment.compare.long_series.ROWS_KEPT", 2),
    ):
        fast = diff(*words)
    assert "lists only" in fast["notes"]
    for finding in (*usual["findings"], *fast["findings"]):
        del finding["tensors"]  # which counts rows
    assert [fast[field] for field in SAME] == [usual[field] for field in SAME]


def test_one_wrong_step_among_many(files, cli, diff):
    records = [{"loss": 2 + 1 / step} for step in range(1, 12_001)]
    a = files.log("megatron", "a", records)
    records[7776] = {"loss": 2.001}
    result = diff(a, files.log("megatron", "b", records), "--out", files.path("out"))
    assert (result["compared"], result["differing"], result["findings"][0]["step"]) == (12_000, 1, 7777)
    assert cli("report", files.path("out")).status == 1


@pytest.mark.parametrize(("ours", "theirs"), [(7, 7), (7, 7.000001), (7, 8), (math.nan, math.nan)])
@pytest.mark.parametrize("flags", [(), ("--gate", "bitwise"), ("--steps", 5, "-m", 2)])
def test_identical_anchors_are_counted(files, diff, ours, theirs, flags):
    losses = [[*range(1, 14), loss, *range(20, 30)] for loss in (ours, theirs)]
    a = files.write("a", files.anchors(losses[0]))
    b = files.write("b", files.anchors([x for pair in zip(losses[1][1::2], losses[1][::2], strict=True) for x in pair]))
    words = (a, b, "--order-a", "main,mtp", "--order-b", "mtp,main", *flags)
    usual = diff(*words)
    with mock.patch("alignment.dump.readers.anchor_pairs.STEPS_WITH_ROWS", 1):
        fast = diff(*words)
    assert (usual["status"] == 0, "lists only" in fast["notes"]) == (ours == theirs, True)
    assert [fast[field] for field in SAME[:-1]] == [usual[field] for field in SAME[:-1]]
