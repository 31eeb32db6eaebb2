"""What a waiver or a known divergence must not let through. Dumps made here stand in for the workers'."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.compare.policy import KnownDivergence, Policy, Waiver
from alignment.compare.verdict import decide
from alignment.dump.keys import Key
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
    runner = SimpleNamespace(plan=make_plan(load_case("glm52", ["train.steps=5"])), run=lambda _: [dump(isolated)])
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
