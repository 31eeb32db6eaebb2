from pathlib import Path

import numpy as np
import pytest

from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.errors import AlignError
from alignment.run.claims import precision_notes, require_claims, where_it_ran

DTYPES = {"d": "float64", "s": "float32", "b": "bfloat16", "h": "float16", "i": "int64"}
COMMAND = "sides.paddle={command: [train]}"


def side(*overrides):
    return make_plan(load_case("glm52", overrides)).sides["paddle"]


def dump(weights, activations, **info):
    """One letter for each tensor's dtype."""
    kinds = [*(("weight", letter) for letter in weights), *(("output", letter) for letter in activations)]
    tensors = [
        Tensor.of(Key(1, 0, kind, str(n)), np.zeros(1), DTYPES[letter]) for n, (kind, letter) in enumerate(kinds)
    ]
    return Dump(Path(), {tensor.key: tensor for tensor in tensors}, info=info)


@pytest.mark.parametrize("overrides", [(), (COMMAND,)], ids=["backend", "command"])
@pytest.mark.parametrize(
    ("precision", "weights", "activations"),
    [
        ("bfloat16", "ss", "ssss"),
        ("bfloat16", "ss", "ssssb"),
        ("bfloat16", "ss", "sshh"),
        ("bfloat16", "bb", "ssss"),
        ("bfloat16", "ss", ""),
        ("float32", "bb", "bbbb"),
        ("float32", "ss", "ssbb"),
        ("float32", "dd", "dddd"),
        ("lifted", "ss", "dddd"),
        ("lifted", "dd", "ddbb"),
        ("lifted", "", "i"),
    ],
)
def test_a_side_that_ran_in_another_precision_is_an_error(overrides, precision, weights, activations):
    with pytest.raises(AlignError, match=rf"side paddle was to run in .*precision: {precision}"):
        require_claims(side(*overrides), precision, dump(weights, activations))


@pytest.mark.parametrize(
    ("precision", "weights", "activations", "mixed"),
    [
        ("bfloat16", "bbs", "bbbs", False),
        ("bfloat16", "ss", "ssbb", True),
        ("float32", "ssb", "ssssbiii", False),
        ("lifted", "dds", "ddddb", False),
    ],
)
def test_single_modules_may_differ_and_autocast_is_named(precision, weights, activations, mixed):
    arguments = side(COMMAND), precision, dump(weights, activations)
    require_claims(*arguments)
    assert ["mixed precision" in note for note in precision_notes(*arguments)] == [True] * mixed


def test_a_narrow_capture_confirms_nothing():
    narrow, seen = "capture.include=*.gate", dump("s", "s")
    require_claims(side(narrow), "bfloat16", seen)
    assert "too little of paddle was captured" in next(precision_notes(side(narrow), "bfloat16", seen))
    with pytest.raises(AlignError, match=r"widen capture\.include"):
        require_claims(side(COMMAND, narrow), "bfloat16", seen)


def test_a_command_is_reported_where_it_ran():
    seen = dump("d", "d", device="cpu", parallel={"tp": 2})
    assert where_it_ran(side(COMMAND), "cuda", seen) == {"device": "cpu", "parallel": {"tp": 2}}
    with pytest.raises(AlignError, match="ran on cpu, but the case says device: cuda"):
        require_claims(side(COMMAND, "sides.paddle.device=cuda"), "lifted", seen)
