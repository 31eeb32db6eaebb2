"""A linear layer's gradient in which the microbatches do not count once each."""

from dataclasses import replace

import numpy as np
import pytest

from alignment.dump.keys import Key

GRAD = Key(1, None, "grad", "m.weight")


def terms(scene, shape=(24, 16), shares=None):
    found = []
    for micro in range(4):
        x = scene.add("input", "m", scene.normal(2, 12, shape[1]), micro=micro)
        grad = scene.add("output_grad", "m", scene.normal(2, 12, shape[0]), micro=micro)
        found.append(np.einsum("bso,bsi->oi", grad, x) / 96)
        if shares:
            tokens = scene.add("output_grad", "loss.per_token", np.ones((2, 12)), micro=micro, exact=True)
            found[-1] *= scene.add("output_grad", "loss", shares[micro], micro=micro) * 96 / tokens.sum()
    return np.stack(found)


def summed(terms, counts):
    return np.tensordot(np.asarray(counts, float), terms, axes=1)


@pytest.mark.parametrize("side", ["torch", "paddle"])
@pytest.mark.parametrize(
    ("counts", "text"),
    [
        ((0, 0, 0, 1), "microbatches 0, 1 and 2 are missing"),
        ((1, 1, 1, 0), "microbatch 3 is missing"),
        ((8, 4, 2, 1), "the microbatches count 8, 4, 2 and 1 times"),
        ((0.5, 0.5, 1, 1), "the microbatches count 0.5, 0.5, 1 and 1 times"),
    ],
)
def test_the_counts_and_the_side_are_named(scene, side, counts, text):
    each = terms(scene)
    scene.add("grad", "m.weight", *[summed(each, counts), each.sum(0)][:: 1 if side == "torch" else -1])
    cause = scene.cause()
    assert (cause.kind, cause.side) == ("accumulation", side) and f"{text}; shown on m.weight" in cause.text


@pytest.mark.parametrize("shape", [(24, 16), (16, 16)])
def test_a_weight_that_is_stored_the_other_way_under_unequal_shares(lifted, shape):
    each = terms(lifted, shape, shares=(0.1, 0.2, 0.3, 0.4))
    lifted.add("grad", "m.weight", each.sum(0).T, summed(each, (0, 1, 1, 1)).T)
    assert "on paddle, in the step's gradient microbatch 0 is missing" in lifted.cause().text


def test_ranks_that_summed_different_microbatches(scene):
    each = terms(scene)
    scene.add("grad", "m.weight", each.sum(0), each.sum(0))
    halves = summed(each, (1, 1, 1, 0))[:12], summed(each, (1, 1, 0, 1))[12:]
    pieces = [scene.tensor(GRAD, half).pieces[0] for half in halves]
    tensors = scene.dumps[1].tensors
    pieces = [replace(piece, offset=(12 * rank, 0), rank=rank) for rank, piece in enumerate(pieces)]
    tensors[GRAD] = replace(tensors[GRAD], pieces=pieces)
    cause = scene.cause()
    assert (cause.kind, cause.side) == ("reduction", "paddle")
    assert "in rank 0's part microbatch 3 is missing, and in rank 1's part microbatch 2 is missing" in cause.text


@pytest.mark.parametrize(
    "wrong",
    [
        lambda each: (each.sum(0), 2 * each.sum(0)),
        lambda each: (each.sum(0), each.sum(0) + each[0, ::-1]),
        lambda each: (summed(each, (1, 0, 1, 1)), summed(each, (1, 1, 1, 0))),
    ],
    ids=["a factor", "something else added", "neither side is a plain sum"],
)
def test_other_differences_are_not_called_so(scene, wrong):
    scene.add("grad", "m.weight", *wrong(terms(scene)))
    assert scene.cause().kind not in ("accumulation", "reduction")


def test_a_norm_that_each_rank_took_over_its_own_slices(wide):
    key = Key(1, None, "optimizer", "optimizer.grad_norm")
    wide.add("optimizer", key.name, 5.0, 3.0)
    tensor = wide.dumps[1].tensors[key]
    tensor.copies.append((tensor.pieces[0], replace(wide.tensor(key, 4.0).pieces[0], rank=1)))
    cause = wide.cause("optimizer")
    assert (cause.kind, cause.side) == ("reduction", "paddle") and "their squares add up" in cause.text
