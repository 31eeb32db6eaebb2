"""A user's loop under FSDP2, which is also saved and resumed, against the same loop in one process."""

from pathlib import Path

import pytest

import alignment
from alignment.dump.keys import Key

pytestmark = pytest.mark.stack

LOOP = Path(__file__).with_name("loop_sharded.py")


def test_it_aligns_before_and_after_a_resume(captured, pythons, tmp_path):
    def on_two_ranks(word, *flags):
        command = ["sh", "-c", f'"$@" 2 0 {word} & "$@" 2 1 {word} && wait $!', "sh", pythons["torch"], LOOP]
        return captured(tmp_path / word, command, "--lift", *flags, GLOO_SOCKET_IFNAME="lo")

    alone = captured(tmp_path / "alone", [pythons["torch"], LOOP, "1", "0"], "--lift", "--optimizer-state", "3")
    sharded, resumed = on_two_ranks("saves", "--optimizer-state", "3"), on_two_ranks("resumes")
    whole, late = (alignment.assert_aligned(alone.path, each.path) for each in (sharded, resumed))
    assert (whole.compared, late.compared) == (len(alone.tensors), sum(key.step == 3 for key in alone.tensors))
    assert max(whole.max_error, late.max_error) < 1e-10
    moment = resumed.tensors[Key(1, None, "second_moment", "head.weight")]
    assert [piece.shape for piece in moment.pieces] == [(6, 6), (5, 6)] and moment.read().all()


def test_an_optimizer_with_gradients_of_its_own_is_refused(capture, pythons, tmp_path):
    done = capture(tmp_path / "dump", [pythons["torch"], LOOP, "1", "0", "own_gradients"])
    assert done.returncode == 2 and "steps on gradients of its own" in done.stderr.rpartition("align: ")[2]
