"""What a case that resumes captures, and what it refuses before anything starts."""

from pathlib import Path

import pytest

from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.dump.keys import STATE_KINDS
from alignment.dump.model import Dump
from alignment.errors import AlignError
from alignment.run.completeness import expected_keys
from alignment.run.jobs import job_of
from alignment.run.resuming import with_resume


def plan(*overrides):
    return make_plan(load_case("glm52", overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.resume_after=0"], "train.resume_after: Input should be greater than 0"),
        (["train.resume_after=100"], "train.resume_after is 100, so none of the 100 steps would follow it"),
        (["sides.paddle.train.resume_after=101"], "sides.paddle.train.resume_after is 101"),
        (["sides.paddle.train.resume_after=soon"], "sides.paddle.train.resume_after"),
        (["train.resume_after=1", "sides.paddle={command: [train]}"], "side paddle is a command"),
    ],
)
def test_a_resume_that_cannot_happen_is_refused(overrides, message):
    with pytest.raises(AlignError, match=message):
        plan(*overrides)


def test_both_sides_must_record_the_state_where_one_resumes():
    planned = plan("sides.torch.train.resume_after=50", "capture.steps=[1]")
    dump = Dump(Path("dump"), {}, parameters={"w": {"role": "trained"}})
    for side in planned.sides:
        job = with_resume(job_of(planned, side, Path("inputs"), Path("run/dump"), "cpu"))
        state = {(key.step, key.kind) for key in expected_keys(dump, job) if key.kind in STATE_KINDS}
        assert (job.steps, state) == ((1, 50, 51), {(51, kind) for kind in STATE_KINDS})
