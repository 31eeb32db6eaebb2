"""Logs that do not have every step from 1."""

import json

import pytest


def at(steps):
    return {step: {"loss": 9 - step / 64} for step in steps}


def golden(files, name, values, **about):
    entry = {"start_step": 1, "end_step": len(values), "step_interval": 1, "values": dict(enumerate(values, 1))}
    return files.write(name, json.dumps({"lm loss": entry | about}))


@pytest.mark.parametrize("kind", ["megatron", "paddleformers", "swift", "trainer_state", "raw", "csv", "events"])
def test_a_log_kept_every_ten_steps(files, diff, refusal, kind):
    a, b = (files.log(kind, name, at(range(10, 100, 10)), planned=95) for name in "ab")
    assert [diff(a, b, *flags)["status"] for flags in ((), ("--steps", 90))] == [0, 0]
    assert "100 steps are required" in refusal(a, b, "--steps", 100)
    gaps = (files.log(kind, name, at([10, 20, 30, 50, 60])) for name in "ab")
    assert "step 40 is missing" in refusal(*gaps)


def test_a_log_kept_every_ten_steps_that_stops_early(files, follow, refusal):
    a, b = (files.log("megatron", name, at([10, 20, 30]), planned=40) for name in "ab")
    assert "ends at step 30 of 40" in refusal(a, b)
    assert follow(a, b)["compared"] == 3


@pytest.mark.parametrize("kind", ["raw", "csv", "events", "megatron"])
def test_steps_from_zero(files, diff, follow, kind):
    losses = [{"loss": loss} for loss in (3.25, 2.5, 1.75)]
    a, b = (files.log(kind, name, dict(enumerate(losses)), planned=3) for name in "ab")
    assert diff(a, b, "--steps", 3)["compared"] == 3
    result = diff(a, files.log("raw", "from1", losses))
    assert (result["status"], "counts steps from 0" in result["notes"]) == (0, True)
    assert diff(*(files.log(kind, name, at([0, 5, 10, 15]), planned=20) for name in "ab"))["compared"] == 4


def test_golden_values_with_steps_that_were_not_logged(files, diff, follow, refusal):
    a, b = (golden(files, name, ["nan", "nan", 9.5, 9.4]) for name in "ab")
    assert "cannot tell a NaN from a step that was not logged" in refusal(a, b)
    result = follow(a, b)
    assert (result["status"], result["compared"], len(result["not_compared"])) == (0, 2, 2)
    assert follow(a, golden(files, "whole", [9.7, 9.6, 9.5, 9.4]))["compared"] == 2
    assert diff(a, golden(files, "other", ["nan", "nan", 9.5, 9.3]))["status"] == 1
    assert diff(a, golden(files, "spoilt", [float("nan"), 9.6, 9.5, 9.4]), "--common-steps")["status"] == 1
    assert "nothing is left" in refusal(a, golden(files, "blank", ["nan"] * 4), "--common-steps")


def test_golden_values_as_a_list(files, diff, follow, refusal):
    def listed(name, values):
        entry = {"start_step": 0, "end_step": 15, "step_interval": 5, "values": values}
        return files.write(name, json.dumps({"lm loss": entry, "iteration_timing_avg": 0.1}))

    values = [round(record["loss"], 5) for record in at([1, 6, 11]).values()]
    assert diff(listed("a", values), listed("b", values))["compared"] == 3
    assert diff(listed("a", values), listed("b", [*values[:2], 1.0]))["findings"][0]["step"] == 11
    assert follow(listed("a", values), files.log("megatron", "log", at(range(1, 16))))["status"] == 0
    assert "it has 2 values" in refusal(listed("a", values[:2]), listed("b", values[:2]))


def test_a_resumed_run(files, diff, follow):
    resumed = files.log("megatron", "resumed", at([4, 5, 6]))
    assert follow(files.log("megatron", "whole", at(range(1, 7))), resumed)["compared"] == 3
    files.log("megatron", "jobs/slurm-1.out", at([1, 2, 3, 4]), planned=6)
    files.log("megatron", "jobs/slurm-2.out", at([4, 5, 6]))
    assert diff(files.path("whole"), files.path("jobs"))["compared"] == 6


def test_a_mean_of_several_steps_is_not_held_against_one_step(files, refusal):
    means = files.log("megatron", "means", at([5, 10, 15]))
    for other in (files.log("raw", "each", at(range(1, 16))), files.log("golden", "some", at([5, 10, 15]))):
        assert "the mean loss of 5 steps" in refusal(means, other, "--common-steps")


def test_a_second_attempt_at_the_end_of_a_log(files, follow):
    whole = files.log("megatron", "a", at([1, 2, 3]))
    again = whole.read_text() + files.log("megatron", "again", at([1, 2]), planned=3).read_text()
    assert follow(whole, files.write("b", again))["status"] == 0
    crashed = whole.read_text() + "Traceback (most recent call last):\nOSError: disk full\n"
    result = follow(whole, files.write("b", crashed))
    assert (result["status"], "disk full" in "".join(result["not_compared"])) == (0, True)
