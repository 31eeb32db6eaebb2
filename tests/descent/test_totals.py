"""Which traced numbers a step's loss, or a microbatch's share of it, is taken to come from."""

import numpy as np
import pytest

from alignment.capture.tracing.totals import parts_of
from alignment.dump.operations import Operation


def traced(**results):
    made = (Operation(name, operands=(0,), values=np.array(value)) for name, value in results.items())
    return [Operation("input"), *made]


def test_a_count_is_found_in_a_share_of_all_labels():
    assert parts_of(49 / 170, traced(count=49, length=83), 0) == (1,)


@pytest.mark.parametrize("share", [0.25, 1.0, 2.0])
def test_a_round_share_is_not_tied_to_a_whole_number_by_chance(share):
    assert parts_of(share, traced(loss=6.2951, length=1 if share > 1 else 83), 0) == (1,)
