"""An optimizer's float32 scalars are rounding. What they excuse in later steps must be no more than that."""

import pytest

NARROW = {"float32_scalars": True}
LONG = {"steps": 30, "captured": (1, 2, 3, 29, 30)}
UP = "model.layers.2.up"


def from_step(step, factor, kind, name):
    return NARROW | {"change": lambda key: factor if key.step >= step and key[2:] == (kind, name) else 1.0}


def widened(result):
    return [gap for gap in result.untested if "in place of 1e-10" in gap]


def test_a_run_judges_captured_steps_from_identical_inputs(sides):
    both = sides({}, NARROW)
    result = both.run()
    assert result.passed and len(both.requests) == 1 and not widened(result)
    assert {row.limit for row in result.rows if row.key.kind in ("output", "grad")} == {1e-10}


def test_a_run_passes_across_steps_that_were_not_captured(sides):
    result = sides({}, NARROW, **LONG).run()
    assert result.passed and widened(result)[0].startswith("from step 4 on")


@pytest.mark.parametrize("step", [1, 2, 29])
def test_a_run_finds_a_fault_that_is_smaller_than_the_drift(sides, step):
    result = sides({}, from_step(step, 1 + 3e-10, "output", UP), **LONG).run()
    assert [(each.step, each.name) for each in result.findings] == [(step, UP)]


@pytest.mark.parametrize(
    ("factor", "kind", "name"),
    [(1 + 1e-9, "optimizer", "optimizer.lr"), (1 + 1e-7, "optimizer", "optimizer.clip_factor"), (1.0001, "output", UP)],
)
def test_a_fault_that_starts_in_an_uncaptured_step(sides, factor, kind, name):
    both = sides({}, from_step(12, factor, kind, name), steps=15)
    assert not both.diff().passed
    assert [each.tensor for each in both.run().findings] == [name]


def test_a_clip_formula_that_first_acts_in_a_later_step_can_be_known(sides):
    known = [{"name": "optimizer", "phase": "update", "bound": 1e-6}]
    for step in (3, 12):
        assert sides({}, from_step(step, 1 + 1e-7, "optimizer", "optimizer.clip_factor"), **LONG).run(known).passed


def test_a_diff_states_its_wider_limit_and_keeps_the_first_step_strict(sides):
    result = sides({}, NARROW, **LONG).diff()
    assert result.passed and widened(result)[0].startswith("from step 2 on")
    assert {row.limit for row in result.rows if row.key.step == 1 and row.key.kind == "output"} == {1e-10}
    assert not sides({}, from_step(1, 1 + 3e-10, "output", UP)).diff().passed
    assert sides({}, from_step(2, 1 + 1e-6, "output", UP)).diff().findings[0].name == UP


def test_no_other_optimizer_gets_a_wider_limit(sides):
    nudged = from_step(2, 1 + 3e-10, "output", UP)
    for torch, paddle in (({}, nudged | {"float32_scalars": False}), (NARROW, nudged)):
        assert sides(torch, paddle).diff().findings[0].name == UP
