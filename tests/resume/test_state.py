"""The weights and the optimizer's state at the step where a run was resumed."""

import shutil

import numpy as np
import pytest

from alignment.dump import layout
from alignment.dump.joining import prepend
from alignment.dump.keys import MOMENT_KINDS, STATE_KINDS
from alignment.dump.reader import open_dump
from alignment.errors import AlignError

STATE = "optimizer.state"
LOADS = {
    "moments lost": (
        lambda saved, fresh: {kind: getattr(fresh, kind) for kind in MOMENT_KINDS},
        STATE,
        "the first moments and second moments of all 3 parameters are zero",
    ),
    "moments swapped": (
        lambda saved, fresh: {"first_moment": saved.first_moment[[1, 0, 2]]},
        STATE,
        "the first moments of a.weight and b.weight are those of other parameters",
    ),
    "moments narrowed": (
        lambda saved, fresh: {"second_moment": saved.second_moment.astype("f").astype("d")},
        STATE,
        "the second moments of all 3 parameters are rounded to float32",
    ),
    "moments transposed": (
        lambda saved, fresh: {"first_moment": saved.first_moment.swapaxes(1, 2)},
        STATE,
        "the first moments of all 3 parameters are transposed",
    ),
    "weights not loaded": (
        lambda saved, fresh: {"weight": fresh.weight},
        "weights",
        "the values of all 3 parameters are those that training started from",
    ),
}


def only_finding(done):
    assert done.status == 1, done.json["error"]
    (finding,) = done.json["findings"]
    return finding


@pytest.mark.parametrize("how", ["resumed", "restarted"])
def test_a_sound_resume_has_the_bits_of_an_unbroken_run(cli, runs, how):
    done = cli("diff", runs.unbroken(), getattr(runs, how)(), "--json")
    assert (done.json["verdict"], done.json["compared"]) == ("bitwise", {"resumed": 37, "restarted": 20}[how])


@pytest.mark.parametrize(
    ("how", "fault"), [*(("resumed", each) for each in LOADS), *(("restarted", x) for x in LOADS if "moments" in x)]
)
def test_a_wrong_load_is_one_finding_that_names_its_side(cli, runs, how, fault):
    load, name, cause = LOADS[fault]
    dumps = runs.unbroken(), getattr(runs, how)(load=load)
    for order in (dumps, dumps[::-1]):
        finding = only_finding(cli("diff", *order, "--json"))
        assert (finding["step"], finding["phase"], finding["name"]) == (3, "load", name)
        assert finding["cause"] == f"after broken has loaded its checkpoint, {cause}"
        assert finding["sides_at_fault"] == ["broken"]


def test_a_restarted_command_with_other_weights_fails_and_no_side_is_blamed(cli, runs):
    """Its dump does not show what it had saved."""
    finding = only_finding(cli("diff", runs.unbroken(), runs.restarted(LOADS["weights not loaded"][0]), "--json"))
    assert (finding["name"], finding["cause_kind"], finding["sides_at_fault"]) == ("weights", "unknown", [])


def test_an_isolated_side_is_not_blamed_for_the_weights_that_it_was_given(cli, runs):
    """A wide weight is its own master, which is recorded after isolation has passed on the reference's."""
    wrong = runs.resumed("left", LOADS["weights not loaded"][0])
    given = runs.resumed("right", lambda saved, fresh: {"master": fresh.weight}, isolated=True)
    assert only_finding(cli("diff", wrong, given, "--json"))["sides_at_fault"] == ["left"]


def test_a_lost_step_count(cli, runs):
    finding = only_finding(cli("diff", runs.unbroken(), runs.resumed(load=lambda *_: {"count": 0}), "--json"))
    assert finding["name"] == STATE and "step count is 0, and should be 2" in finding["cause"]


def test_a_schedule_that_starts_again(cli, runs):
    finding = only_finding(cli("diff", runs.unbroken(), runs.resumed(load=lambda *_: {"schedule": 0}), "--json"))
    assert finding["sides_at_fault"] == ["broken"] and "its schedule is back at step 1" in finding["cause"]


def test_the_last_bit_counts_between_saving_and_loading(cli, runs):
    broken = runs.resumed(load=lambda saved, _: {"first_moment": np.nextafter(saved.first_moment, np.inf)})
    assert "are not those that were saved" in only_finding(cli("diff", runs.unbroken(), broken, "--json"))["cause"]


@pytest.mark.parametrize("fault", LOADS)
def test_two_sides_that_load_wrongly_alike_do_not_pass(cli, runs, fault):
    done = cli("diff", *(runs.resumed(side, LOADS[fault][0]) for side in ("left", "right")), "--json")
    assert only_finding(done)["sides_at_fault"] == ["left", "right"]


def test_a_wrong_load_shows_where_the_other_side_recorded_no_state(cli, runs):
    whole = runs.unbroken(with_state=())
    assert only_finding(cli("diff", whole, runs.resumed(load=LOADS["moments lost"][0]), "--json"))["name"] == STATE
    assert only_finding(cli("diff", whole, runs.resumed(load=lambda *_: {"count": 0}), "--json"))["name"] == STATE
    assert cli("diff", whole, runs.resumed()).status == 0


def test_state_that_nothing_can_be_held_against_is_listed(cli, runs):
    done = cli("diff", runs.unbroken(with_state=()), runs.restarted(), "--json")
    assert done.status == 0 and any("capture whole with --optimizer-state 3" in x for x in done.json["not_compared"])


@pytest.mark.parametrize("kind", STATE_KINDS)
def test_state_that_one_side_lacks_in_part_does_not_pass(cli, runs, kind):
    dumps = runs.unbroken(), runs.resumed(leave_out=lambda key: key.kind == kind and key.name != "a.weight")
    for order in (dumps, dumps[::-1]):
        done = cli("diff", *order)
        assert done.status == 2 and f"({kind}, step 3)" in done.out


def test_state_that_was_saved_and_is_not_recorded_after_loading_does_not_pass(cli, runs):
    dumps = (runs.resumed(side, leave_out=lambda key: key.kind in STATE_KINDS) for side in ("left", "right"))
    done = cli("diff", *dumps)
    assert done.status == 2 and "and did not record it after loading" in done.out


def test_a_dump_that_has_lost_its_saved_state_is_refused(cli, runs):
    shutil.rmtree((broken := runs.resumed()) / layout.SAVED)
    done = cli("diff", runs.unbroken(), broken)
    assert done.status == 2 and str(broken / layout.SAVED) in done.err


def test_joined_dumps_keep_their_steps_and_their_bytes(runs):
    whole, joined = open_dump(runs.unbroken()), open_dump(runs.resumed(), verify=True)
    assert list(joined.tensors) == list(whole.tensors)
    assert all(np.array_equal(tensor.read(), whole.tensors[key].read()) for key, tensor in joined.tensors.items())


def test_dumps_with_a_step_between_them_are_not_joined(runs):
    with pytest.raises(AlignError, match=r"starts at step 4, and .* ends at step 2"):
        prepend(*runs.parts(later=(4,)))
