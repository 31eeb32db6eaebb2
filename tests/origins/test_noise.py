from pathlib import Path

import numpy as np

from alignment.compare.findings import failing
from alignment.compare.noise import Measured, arbitrate, nearer_truth
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

OUTPUT, SCORES, CHOICE = (Key(1, 0, kind, "m") for kind in ("output", "scores", "choice"))
TRUTH = np.random.default_rng(0).normal(size=(40, 8))


def dump(values):
    return Dump(Path(), {key: Tensor.of(key, value) for key, value in values.items()})


def side(name, noise, truth=TRUTH):
    native = truth * (1 + noise * np.random.default_rng(len(name)).normal(size=truth.shape))
    return Measured(name, dump({OUTPUT: native.astype(np.float32)}), dump({OUTPUT: truth}))


def chooser(name, scores, choice):
    truth = {SCORES: np.array([[1.0, 1 + 1e-8, 0.0]]), CHOICE: np.array([[1]])}
    return Measured(name, dump({SCORES: np.array([scores], np.float32), CHOICE: np.array([[choice]])}), dump(truth))


def test_equal_noise_passes_whatever_its_size():
    for noise in (1e-7, 1e-2):
        judged = arbitrate(side("a", noise), side("bb", noise))
        assert not failing([*judged.logic, *judged.native]) and judged.native[0].limit < 20 * noise


def test_a_difference_in_logic_shows_far_below_the_noise():
    assert failing(arbitrate(side("a", 1e-2), side("bb", 1e-2, TRUTH * (1 + 1e-8))).logic)


def test_the_noisier_side_is_said_to_lose_precision_even_when_it_is_the_reference():
    a, b = side("a", 1e-4), side("bb", 1e-7)
    judged = arbitrate(a, b)
    assert judged.lossy == {OUTPUT: "a"} and judged.native[0].detail.startswith("a loses precision")
    assert nearer_truth(a, b, OUTPUT) == "bb"


def test_a_flip_is_forgiven_only_at_a_near_tie():
    reference = chooser("a", [1.0, 1 + 2e-7, 0.0], 1)
    assert not failing(arbitrate(reference, chooser("b", [1 + 2e-7, 1.0, 0.0], 0)).native)
    assert [row.key for row in failing(arbitrate(reference, chooser("b", [1 + 2e-7, 1.0, 0.0], 2)).native)] == [CHOICE]
