"""A cause only says how the sides differ, until a baseline or the checkpoint shows which one moved."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from alignment.baseline.drift import Drift
from alignment.baseline.fingerprint import Slot
from alignment.compare.findings import origins
from alignment.compare.judge import judge
from alignment.run.against_baseline import Standing
from alignment.run.against_checkpoint import blame_by_checkpoint

pytestmark = pytest.mark.filterwarnings("error")
SIDES = ("torch", "paddle")


def findings(scene, moved=None):
    found = origins(*scene.dumps, judge(*scene.dumps), SIDES)
    for each in found if moved else ():
        slot = Slot(each.step, each.kind, each.tensor)
        drifts = {side: Drift(lines=[slot], moved={slot: 1.0} if side == moved else {}) for side in SIDES}
        Standing(drifts).attribute(each)
        assert each.sides_at_fault == [moved]
    return found


def on(side, wrong, right):
    return (wrong, right) if side == "torch" else (right, wrong)


FAULTS = {
    "constant factor: {0} is 3 times {1}": lambda a: 3 * a,
    "constant factor: {0} is 1.001 times {1}": lambda a: 1.001 * a,
    "constant offset: {0} is {1} minus 0.5": lambda a: a - 0.5,
    "the sign is reversed on {0}": lambda a: -a,
    "shifted positions: {0} has at position t what {1} has at t-1": lambda a: np.roll(a, 1, 1),
    "{0} has the same channels in another order: rotated by 3": lambda a: np.roll(a, 3, 2),
    "{0} has the same channels in another order: 1 and 5 are swapped": lambda a: a[..., [0, 5, 2, 3, 4, 1, 6, 7]],
    "on {0}, each token is scaled by a factor of its own, 2 to 3": lambda a: a * np.linspace(2, 3, 24)[:, None],
    "on {0}, each channel is offset by an amount of its own, 2 to 3": lambda a: a + np.linspace(2, 3, 8),
    "confined to channels 0 to 1, where {0} is 3 times {1}": lambda a: a * [3, 3, 1, 1, 1, 1, 1, 1],
}


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("sentence", FAULTS)
def test_a_fault_reads_the_same_on_either_side(lifted, side, sentence):
    a = lifted.normal(2, 24, 8)
    lifted.add("output", "m", *on(side, FAULTS[sentence](a), a))
    assert findings(lifted, side)[0].cause == sentence.format(side, SIDES[side == "torch"])


def test_a_side_that_stopped_rounding_is_not_said_to_round(lifted):
    a = lifted.normal(2, 24, 8)
    lifted.add("output", "m", a, a.astype(np.float32).astype(np.float64), exact=True)
    assert findings(lifted)[0].sides_at_fault == ["paddle"]
    assert findings(lifted, "torch")[0].cause == "torch does not round these values to float32, and paddle does"


def test_a_cause_that_was_replaced_stays(lifted):
    a = lifted.normal(2, 24, 8)
    lifted.add("output", "m", a, -a)
    (finding,) = findings(lifted)
    finding.cause = "a better one"
    Standing({"torch": Drift(lines=[], moved={Slot(1, "output", "m"): 1.0})}).attribute(finding)
    assert (finding.cause, finding.sides_at_fault) == ("a better one", ["torch"])


def _experts(scene, side, order):
    """More of them than there are near neighbours."""
    weights = scene.normal(64, 8, 8).astype(np.float32)
    for n, each in enumerate(weights):
        both = on(side, weights[order.get(n, n)], each)
        scene.add("weight", f"layers.1.experts.{n}.up.weight", *(x.astype(float) for x in both), exact=True)
    return {f"layers.1.experts.{n}.up.weight": each for n, each in enumerate(weights)}


@pytest.mark.parametrize("side", SIDES)
def test_swapped_experts(scene, side):
    _experts(scene, side, {0: 63, 63: 0})
    neutral = findings(scene)[0]
    assert neutral.cause.startswith("the weights of experts 0 and 63 are swapped between the sides")
    assert (neutral.cause_kind, neutral.sides_at_fault) == ("source", [])
    assert findings(scene, side)[0].cause.startswith(f"on {side}, experts 0 and 63 have each other's weights")


@pytest.mark.parametrize("side", SIDES)
def test_an_expert_that_was_loaded_twice(lifted, side):
    _experts(lifted, side, {2: 1})
    assert findings(lifted)[0].cause.startswith(f"experts 1 and 2 have the same weights, but only on {side}")


@pytest.mark.parametrize("side", SIDES)
def test_the_checkpoint_says_which_side_loaded_wrongly(lifted, side, tmp_path):
    stored, dumps = _experts(lifted, side, {0: 1, 1: 0}), dict(zip(SIDES, lifted.dumps, strict=True))
    found = findings(lifted)
    blame_by_checkpoint(found, dumps, dict.fromkeys(dumps, tmp_path))
    assert not found[0].sides_at_fault  # there is none yet
    save_file({name: 2 * each for name, each in stored.items()}, tmp_path / "model.safetensors")
    blame_by_checkpoint(found, dumps, dict.fromkeys(dumps, tmp_path))
    assert not found[0].sides_at_fault  # neither side has its values
    save_file(stored, tmp_path / "model.safetensors")
    blame_by_checkpoint(found, dumps, dict.fromkeys(dumps, tmp_path))
    assert found[0].sides_at_fault == [side] and found[0].cause.startswith(f"on {side}, experts 0 and 1 have each")


def test_no_side_is_at_fault_where_two_checkpoints_differ(lifted, tmp_path):
    stored, dumps = _experts(lifted, SIDES[0], {0: 1, 1: 0}), dict(zip(SIDES, lifted.dumps, strict=True))
    for factor, side in enumerate(SIDES, 1):
        (tmp_path / side).mkdir()
        save_file({name: factor * each for name, each in stored.items()}, tmp_path / side / "model.safetensors")
    found = findings(lifted)
    blame_by_checkpoint(found, dumps, {side: tmp_path / side for side in SIDES})
    assert (found[0].cause_kind, found[0].sides_at_fault) == ("checkpoint", [])
