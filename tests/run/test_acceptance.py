"""What a waiver or a known divergence must not let through. Dumps made here stand in for the workers'."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.compare.policy import KnownDivergence, Policy, Waiver
from alignment.compare.verdict import decide
from alignment.dump.keys import PHASES, Key
from alignment.dump.model import Dump, Tensor
from alignment.run.diagnosis import Diagnostician

TENSORS = [("input", "net"), ("input", "net.a"), ("output", "net.a"), ("output", "net.b"), ("output", "net")]
KNOWN = [KnownDivergence(name="net.a", reason="upstream")]
A, B, LATE = (1, "output", "net.a"), (1, "output", "net.b"), (5, "output", "net.b")


def dump(changes):
    tensors = {}
    for step in (1, 2, 3, 5):
        for kind, name in [*TENSORS, ("loss", "loss")]:
            value = np.array(3.0) if kind == "loss" else np.random.default_rng(step).normal(size=(3, 4))
            change = changes.get((step, kind, name), 1.0)
            if change is not None:
                key = Key(step, None, kind, name)
                tensors[key] = Tensor.of(key, np.asarray(value * change))
    return Dump(Path(), tensors)


def failures(isolated, inherited=(), *, waive=(), known=()):
    plan = make_plan(load_case("glm52", ["train.steps=5"]))
    runner = SimpleNamespace(plan=plan, run=lambda *requests: [dump(isolated) for _ in requests])
    policy, free = Policy("rounding", waive, known), {"torch": dump({}), "paddle": dump(isolated | dict(inherited))}
    diagnosis = Diagnostician(runner, policy).diagnose(free, free)
    return [(finding.step, finding.name) for finding in decide(diagnosis.comparison, policy).findings]


@pytest.mark.parametrize("accepted", [{"known": KNOWN}, {"waive": [Waiver(name="net.a", bound=0.1, reason="why")]}])
@pytest.mark.parametrize("change", [np.nan, None])
def test_an_accepted_difference_covers_no_later_nan_or_hole(accepted, change):
    assert failures({A: 1.01}, {B: 1.01, LATE: 1.01}, **accepted) == []
    assert failures({A: 1.01}, {B: 1.01, LATE: change}, **accepted) == [(5, "net.b")]


def test_a_known_divergence_that_ends_isolation_is_not_accepted():
    assert failures({A: np.ones((2, 1, 1)), B: 2.0}, known=KNOWN) == [(1, "net.a")]


def test_a_known_module_does_not_cover_the_code_that_feeds_it():
    assert failures({(1, "input", "net.a"): 2.0, A: 1.01}, known=KNOWN) == [(1, "net")]


def test_a_waived_loss_explains_only_losses():
    loss, waive = {(1, "loss", "loss"): 1 + 1e-7}, [Waiver(name="loss", bound=1e-6, reason="why")]
    assert failures(loss, waive=waive) == []
    assert failures(loss, {B: 2.0}, waive=waive) == [(1, "net.b")]


def outcome(changes, *known):
    """The result of an isolated run in which `net.a` has gradients and there is an optimizer."""

    def fuller(changes):
        made = dump(changes)
        for step in (1, 2, 3, 5):
            for kind, name in [("input_grad", "net.a"), ("grad", "net.a.weight"), *OPTIMIZER]:
                value = np.array(0.5) if kind == "optimizer" else np.random.default_rng(9).normal(size=(3, 4))
                if (change := changes.get((step, kind, name), 1.0)) is not None:
                    key = Key(step, None, kind, name)
                    made.tensors[key] = Tensor.of(key, np.asarray(value * change))
        order = sorted(made.tensors, key=lambda key: (key.step, PHASES.index(key.phase)))
        return Dump(Path(), {key: made.tensors[key] for key in order})

    runner = SimpleNamespace(
        plan=make_plan(load_case("glm52", ["train.steps=5"])), run=lambda *requests: [fuller(changes)] * len(requests)
    )
    policy = Policy(known=[KnownDivergence(reason="upstream", **entry) for entry in known])
    free = {"torch": fuller({}), "paddle": fuller(changes)}
    return decide(Diagnostician(runner, policy).diagnose(free, free).comparison, policy)


def places(result):
    return [(finding.step, finding.phase, finding.name) for finding in result.findings]


OPTIMIZER = [("optimizer", "optimizer.clip_factor"), ("optimizer", "optimizer.lr")]
GRAD, INPUT_GRAD = (1, "grad", "net.a.weight"), (1, "input_grad", "net.a")
CLIP, RATE = ((1, *each) for each in OPTIMIZER)
SLIGHT = {A: 1 + 1e-6, GRAD: 1 + 2e-6, INPUT_GRAD: 1 + 3e-6}


@pytest.mark.parametrize("phase", [{}, {"phase": "forward"}])
def test_a_known_forward_difference_covers_its_own_echo_in_the_backward_pass_and_says_so(phase):
    result = outcome(SLIGHT, {"name": "net.a", **phase})
    assert (result.passed, result.accepted_tensors, result.worst_accepted.kind) == (True, 3, "input_grad")
    assert any("backward pass of net.a inherits" in gap for gap in result.untested)


@pytest.mark.parametrize("phase", [{}, {"phase": "forward"}])
@pytest.mark.parametrize(
    ("second", "place"),
    [
        ({GRAD: -100.0}, (1, "backward", "net.a.weight")),
        ({INPUT_GRAD: 1.001}, (1, "backward", "net.a")),
        ({(2, "grad", "net.a.weight"): 1.001}, (2, "backward", "net.a.weight")),
        ({INPUT_GRAD: None}, (1, "backward", "net.a")),
    ],
)
def test_a_known_divergence_covers_no_second_fault_behind_it(second, place, phase):
    result = outcome(SLIGHT | second, {"name": "net.a", **phase})
    assert (result.exit_status, places(result), len(result.accepted)) == (1, [place], 1)


def test_a_second_fault_can_have_an_entry_of_its_own():
    entries = {"name": "net.a", "phase": "forward"}, {"name": "net.a", "phase": "backward"}
    assert outcome(SLIGHT | {GRAD: -100.0}, *entries).passed
    assert places(outcome(SLIGHT | {GRAD: -100.0}, entries[1])) == [(1, "forward", "net.a")]


@pytest.mark.parametrize(
    ("entry", "objection"),
    [
        ({"cause": "factor", "bound": 1e-5}, None),
        ({"cause": "epsilon"}, "its cause is `factor`, and the entry says `epsilon`"),
        ({"bound": 1e-7}, "its error is 1.0e-06, and the entry's bound is 1e-07"),
    ],
)
def test_an_entry_holds_its_cause_and_its_size(entry, objection):
    result = outcome(SLIGHT, {"name": "net.a", **entry})
    assert (result.passed, places(result)) == ((False, [(1, "forward", "net.a")]) if objection else (True, []))
    assert not objection or objection in result.notes[0]
    assert not any("neither" in gap for gap in result.untested)


@pytest.mark.parametrize("entry", [{"bound": 1e-5}, {"cause": "factor"}])
def test_an_entry_covers_no_other_fault_in_its_own_phase(entry):
    late = {(2, "output", "net.a"): -1.0}
    assert places(outcome(SLIGHT | late, {"name": "net.a", **entry})) == [(2, "forward", "net.a")]


@pytest.mark.parametrize("entry", [{"bound": 1e-5}, {"cause": "unknown"}])
def test_a_known_clip_factor_does_not_cover_ten_times_the_learning_rate(entry):
    slight = {CLIP: 1 + 1.2345e-6}
    assert outcome(slight, {"name": "optimizer", **entry}).passed
    result = outcome(slight | {RATE: 10.0}, {"name": "optimizer", **entry})
    assert (result.exit_status, result.findings[0].cause_kind) == (1, "schedule")


def test_an_entry_with_neither_cause_nor_bound_is_warned_of():
    result = outcome({RATE: 10.0}, {"name": "optimizer"})
    assert result.passed and "neither `cause` nor `bound`" in result.untested[0]
    assert "`cause: schedule`, and is 9.0e+00" in result.untested[0]


def test_a_bound_covers_no_missing_gradient():
    assert outcome({INPUT_GRAD: None}, {"name": "net.a"}).passed
    assert outcome({INPUT_GRAD: None}, {"name": "net.a", "bound": 1e-2}).exit_status == 1


def test_a_large_known_difference_covers_no_gradient_of_the_wrong_sign():
    entry, large = {"name": "net.a", "cause": "factor", "bound": 0.3}, {A: 1.25, INPUT_GRAD: 1.25}
    assert outcome(large | {GRAD: 1.25}, entry).passed
    assert places(outcome(large | {GRAD: -1.25}, entry)) == [(1, "backward", "net.a.weight")]


def test_a_cause_does_not_let_one_entry_accept_large_differences_everywhere():
    assert outcome(SLIGHT, {"name": "*", "cause": "factor"}).passed
    assert outcome({A: -3.0, B: -3.0}, {"name": "*", "cause": "factor"}).exit_status == 2
