"""What capturing PaddleFleet needs, on the nearest code that runs on a CPU. train_toy.py has the trainer."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import alignment
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump
from alignment.launch.agents.loopback import reserved_port
from alignment.launch.agents.orders import LOOPBACK, Orders
from alignment.launch.setup import Environment

HERE = Path(__file__).parent
pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fleet")


def train(folder, layout, ranks):
    paddle = Environment("paddle")
    command = [os.environ.get(paddle.variable) or paddle.python, HERE / "train_toy.py", layout]
    path = os.pathsep.join(map(str, (HERE / "stand_in", Path(alignment.__file__).parents[1])))
    shared = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    logs = [folder / f"{layout}.{rank}.log" for rank in range(ranks)]
    with reserved_port() as port:
        orders, started = Orders([], "paddle", "cpu", "", LOOPBACK, port, ranks, 1), []
        try:
            for rank, log in enumerate(logs):
                with log.open("w") as output:
                    variables = shared | orders.rank_variables(rank)
                    started.append(subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output))
            assert not any(each.wait(600) for each in started), "\n".join(log.read_text()[-3000:] for log in logs)
        finally:
            for each in started:
                each.kill()
    return [json.loads((folder / f"{layout}.{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def alone(folder):
    return train(folder, "alone", 1)[0]


@pytest.fixture(scope="module")
def sharded(folder, alone):
    return train(folder, "sharded", 2)


@pytest.fixture(scope="module")
def sequence_parallel(folder, alone):
    return train(folder, "sequence_parallel", 2)


def test_a_cross_entropy_of_its_own_is_followed_like_paddles(folder, alone):
    result = alignment.assert_aligned(folder / "alone", folder / "own_loss")
    own = open_dump(folder / "own_loss")
    assert (result.compared, result.not_compared) == (len(own.tensors), [])
    assert own.tensors[Key(1, 1, "batch", "labels")].read()[0, 0] == -100
    assert not [key for key in open_dump(folder / "alone").tensors if "#2" in key.name]
    assert "set loss_subbatch_sequence_length" in alone["in_parts"]


def test_layer_specs_and_stacked_experts_get_a_checkpoints_names(folder, alone):
    dump = open_dump(folder / "alone")
    experts = {
        f"model.layers.0.mlp.experts.{n}.{each}_proj.weight" for n in range(4) for each in ("gate", "up", "down")
    }
    others = {"model.embed_tokens.weight", "model.layers.0.mlp.gate.weight", "lm_head.weight"}
    assert set(dump.parameters) == experts | others
    assert dump.tensors[Key(1, None, "grad", "model.layers.0.mlp.experts.3.up_proj.weight")].shape == (3, 8)
    assert dump.tensors[Key(1, 0, "output", "model.layers.0")].shape == (2, 4, 8)


@pytest.mark.parametrize("variant", ["by_parameters", "by_slices", "own_experts"])
def test_sharded_gradients_are_those_of_one_process(folder, sharded, variant):
    result, dump = alignment.assert_aligned(folder / "alone", folder / variant), open_dump(folder / variant)
    assert (result.compared, result.not_compared) == (len(open_dump(folder / "alone").tensors), [])
    assert dump.tensors[Key(3, None, "optimizer", "optimizer.clip_factor")].read() < 0.9
    assert not dump.info["notes"]
    gradients = [dump.tensors[Key(1, None, "grad", name)] for name in dump.parameters]
    assert {piece.rank for each in gradients for piece in each.pieces} == {0, 1}
    assert not any(each.copies for each in gradients)


def test_master_weights_are_put_together_from_their_slices(folder, sharded):
    key = Key(3, None, "updated", "lm_head.weight")
    whole, sliced = (open_dump(folder / each).tensors[key] for each in ("masters", "sliced_masters"))
    assert (sliced.dtype, {piece.rank for piece in sliced.pieces}) == ("float32", {0, 1})
    np.testing.assert_allclose(sliced.read(), whole.read(), rtol=1e-5, atol=1e-6)


def test_capturing_slices_changes_no_bit_of_the_training(sharded):
    assert [facts["unchanged"] for facts in sharded] == [True, True]


def test_a_fault_on_one_sharding_rank_is_found_and_isolated(folder, sharded):
    with pytest.raises(AssertionError, match=r"(?s)1 origin.*backward +lm_head"):
        alignment.assert_aligned(folder / "masters", folder / "fault")


def test_isolation_reaches_the_slices_of_a_master_weight(folder, sharded):
    whole, sliced = (open_dump(folder / each).tensors for each in ("masters", "one_wrong_update"))
    keys = [Key(step, None, "updated", "lm_head.weight") for step in (1, 2)]
    assert [np.allclose(sliced[key].read(), whole[key].read(), atol=1e-6) for key in keys] == [False, True]


def test_sharding_that_cannot_be_captured_is_refused(sharded):
    for facts in sharded:
        assert "lift on one rank" in facts["lift"]
        assert "use sharding stage 1" in facts["stage2"]


@pytest.mark.parametrize(("whole", "split"), [("own_loss", "sequence_first"), ("square", "square_sequence_first")])
def test_sequence_first_activations_and_batch_first_logits(folder, sequence_parallel, whole, split):
    """No shape tells the order: a rank has as many tokens as rows in the first, and the logits do in the second."""
    expected, found = open_dump(folder / whole).tensors, open_dump(folder / split).tensors
    for rank, stretch in enumerate((slice(0, 2), slice(2, 4))):
        tokens = {"model.layers.0": stretch, "model.layers.0.mlp.gate": stretch, "lm_head": slice(None)}
        for name, held in tokens.items():
            for kind in ("input",) if name.endswith("gate") else ("output", "output_grad"):
                ours = found[Key(1, 1, kind, f"rank{rank}.{name}")].read()
                np.testing.assert_allclose(ours, expected[Key(1, 1, kind, name)].read()[:, held], atol=1e-5)


def test_a_later_stage_has_the_tied_head_and_knows_its_rows(folder, sequence_parallel):
    dump = open_dump(folder / "two_stages")
    first, last = (dump.tensors[Key(1, None, "weight", f"rank{rank}.model.embed_tokens.weight")] for rank in (0, 1))
    assert first.digest == last.digest
    assert dump.tensors[Key(1, 0, "output", "rank1.lm_head")].shape == (2, 4, 200)
    given = np.arange(32).reshape(2, 2, 8).swapaxes(0, 1) / 32
    assert np.array_equal(dump.tensors[Key(1, 0, "input", "rank1.model.layers.0.mlp.gate")].read(), given)
