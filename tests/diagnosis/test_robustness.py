"""A wrong cause is worse than none, and no tensor may make explaining fail."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from alignment.compare.explain import Evidence, boxes, explain, flip_margins
from alignment.compare.heatmap import heat_map
from alignment.dump.keys import PHASE_OF_KIND, Key
from alignment.dump.model import Dump, Piece, Tensor
from alignment.result import Row

pytestmark = pytest.mark.filterwarnings("error")
quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
DTYPES = st.sampled_from(["float64", "float32", "bfloat16"])
PROBLEMS = ["", "", "", "", "shape", "length", "dtype", "nonfinite", "copies", "choice", "precision", "digest"]


@st.composite
def tensors(draw, key, shape):
    shape = draw(SHAPES) if draw(st.integers(0, 9)) == 9 else shape
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(["float64", "float32", "int64"]))
    pool = draw(st.sampled_from([None, None, [0, 1], [-1, 0, 2, 7], [0], [1e-300, 1e300, 0], [np.nan, np.inf, 1]]))
    with np.errstate(all="ignore"):
        values = np.asarray(rng.choice(pool, shape) if pool else 3 * rng.standard_normal(shape)).astype(dtype)
    axes = tuple(axis for axis in draw(st.sampled_from([(), (0,), (1,), (1,), (1, 2)])) if axis < len(shape))
    tensor = Tensor.of(key, values, sequence_axes=axes)
    if draw(st.integers(0, 19)) == 19:
        tensor.pieces = [Piece(shape, (0,) * len(shape), None, "md5:0")]
    return tensor


@quick
@given(st.data(), SHAPES, st.sampled_from(sorted(PHASE_OF_KIND)), st.sampled_from(PROBLEMS), st.booleans())
def test_nothing_raises_on_odd_tensors(data, shape, kind, problem, isolated):
    key = Key(1, 0, kind, "m.n")
    context = {
        Key(1, 0, "input", "m.n"): shape,
        Key(1, 0, "scores", "m.n"): shape,
        Key(1, 0, "batch", "labels"): shape[:2],
        Key(1, 0, "batch", "attention_mask"): shape[:2],
        Key(1, None, "weight", "m.n.weight"): shape[-1:] * data.draw(st.integers(1, 2)),
    }
    shared = {each: data.draw(tensors(each, size)) for each, size in context.items()}
    a, b = (Dump(Path(), {**shared, key: data.draw(tensors(key, shape))}, info={"parallel": "odd"}) for _ in "ab")
    a.settings["m.n"], b.settings["m.n"] = {"eps": "odd", "k": 0}, {"eps": None, "k": [1]}
    cause = explain(Evidence(a, b, ("A", "B"), "m.n", [Row(key, "diverged", problem=problem)], isolated))
    assert cause.kind
    assert cause.text
    heat_map(a.tensors[key], b.tensors[key])
    flip_margins(a, b, key)


@settings(quick, max_examples=60)
@given(DTYPES, st.integers(0, 999), st.floats(0.05, 3), st.booleans(), st.sampled_from([1, 1.1, 2, -1]))
def test_noise_gets_no_cause(make_scene, dtype, seed, size, heavy_tails, factor):
    """Not even where a factor explains a part of the difference, or a few tokens dominate the tensor."""
    scene, rng = make_scene(dtype), np.random.default_rng(seed)
    scene.batch()
    scale = np.exp(2 * heavy_tails * rng.standard_normal((2, 24, 1)))
    x, a, noise = (scale * rng.standard_normal((2, 24, 16)) for _ in range(3))
    scene.add("input", "m", x)
    scene.add("weight", "m.weight", rng.standard_normal(16))
    scene.add("output", "m", a, factor * (a + size * noise))
    assert scene.cause().kind == "unknown"


def test_digests_alone_give_no_cause(lifted):
    lifted.add("output", "m", np.ones(4), np.zeros(4))
    for dump, digest in zip(lifted.dumps, ("md5:0", "md5:1"), strict=True):
        dump.tensors[Key(1, 0, "output", "m")].pieces = [Piece((4,), (0,), None, digest, True)]
    assert "only digests" in lifted.cause().text


class Generated:
    """Storage of any size that holds nothing: `factor` applies from element `first` on."""

    def __init__(self, factor, first=0):
        self.factor, self.first = factor, first

    def read(self, start, stop):
        index = np.arange(start, stop)
        return (index * 7919 % 1013 - 506.3) * np.where(index >= self.first, self.factor, 1.0)


def _explain_generated(shape, storage):
    key = Key(1, None, "grad", "m.weight")
    tensors = (Tensor(key, "float64", shape, [Piece(shape, (0, 0), each)]) for each in (Generated(1), storage))
    a, b = (Dump(Path(), {key: tensor}) for tensor in tensors)
    row = Row(key, "diverged", 1, 1, 1e-10, (shape[0] - 1, 0))
    return explain(Evidence(a, b, ("A", "B"), "m", [row], True))


def test_a_large_tensor_is_judged_on_windows():
    tracemalloc.start()
    cause = _explain_generated((1 << 18, 1 << 12), Generated(3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "B is 3 times A; judged on" in cause.text
    assert peak < 20 * 8 * boxes.WINDOW


def test_a_factor_in_one_window_is_not_called_constant():
    assert _explain_generated((1 << 12, 1 << 9), Generated(3, first=1 << 20)).kind == "unknown"


@pytest.mark.parametrize(
    ("shape", "axes", "index", "labels", "cell"),
    [
        ((2, 64, 4, 32), (1,), (1, 2, 3, 31), ("token", "channel"), (33, 63)),
        ((2, 5), (1,), (1, 3), ("sequence", "token"), (1, 3)),
        ((3, 1 << 19), (), (2, 1 << 18), ("row", "column"), (2, 32)),
        (((1 << 20) + 64,), (), (-1,), ("row", "element"), (0, 63)),
    ],
)
def test_a_heat_map_shows_one_wrong_element_in_its_cell(shape, axes, index, labels, cell):
    a = np.full(shape, 2, np.float32)
    b = a.copy()
    b[index] = 3
    found = heat_map(*(Tensor.of(Key(1, 0, "output", "m"), values, sequence_axes=axes) for values in (a, b)))
    assert (found.rows, found.columns) == labels
    assert np.argwhere(found.cells).tolist() == [list(cell)]
    assert np.max(found.cells) == 0.5


def test_a_heat_map_does_not_hide_a_nan():
    a, b = (Tensor.of(Key(1, 0, "output", "m"), np.array([1.0, value])) for value in (1.0, np.nan))
    assert heat_map(a, b).cells == [[0.0, np.inf]]
