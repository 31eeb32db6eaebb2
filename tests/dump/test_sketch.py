"""Computing, merging and storing sketches. tests/compare/test_sketches.py has the verdicts."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from alignment.compare.sketches import SLACK
from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump
from alignment.dump.sketch import directions
from alignment.dump.sketch.compute import ARITHMETIC_ERROR, sketch_of
from alignment.dump.sketch.merge import length, merged_sketch
from alignment.dump.writer import DumpWriter, Label, Place
from alignment.errors import AlignError

KEY = Key(1, 0, "output", "x")
VALUES = np.random.default_rng(0).standard_normal((3, 20, 40), np.float32)
DATA = "rank0.00000.safetensors"


def sketch(values, float64=True, gradient=False):
    return sketch_of(values, values.shape, (0,) * values.ndim, float64, gradient)


def by_definition(values):
    matrix = values.reshape(-1, values.shape[-1]).astype(np.longdouble)
    rows = directions._unit_vectors(np.arange(len(matrix)), directions.ROW_LANES)
    return (rows.T @ matrix @ directions.of_columns(0, matrix.shape[1])).astype(np.float64)


def write(path, *tensors):
    writer = DumpWriter(path, sketch=True)
    for label, raw in tensors:
        writer.add(label, raw)
    writer.finish({})
    return open_dump(path, verify=True)


@pytest.mark.parametrize("shape", [(9000,), (5000, 3), (3, 5000), (7, 9, 130), (700, 600)])
@pytest.mark.parametrize("dtype", ARITHMETIC_ERROR)
@pytest.mark.parametrize("mean", [0, 5])
def test_the_arithmetic_is_well_within_its_stated_error(shape, dtype, mean):
    values = np.random.default_rng(0).normal(mean, 1, shape).astype(dtype)
    found, norm = sketch(values, dtype == "float64"), float(np.sqrt(np.square(values.astype(np.longdouble)).sum()))
    assert found.arithmetic == dtype
    assert np.linalg.norm(found.projections[0] - by_definition(values)) < ARITHMETIC_ERROR[dtype] / 2 * norm
    assert found.norms[0] == pytest.approx(norm, rel=2 * ARITHMETIC_ERROR[dtype], abs=0)


@pytest.mark.parametrize(("dtype", "exponent"), [("f4", -120), ("f4", -70), ("f4", 120), ("f8", -1000), ("f8", 1000)])
def test_tiny_and_huge_tensors_keep_their_digits(dtype, exponent):
    found = sketch(np.ldexp(VALUES.astype(dtype), exponent), dtype == "f8")
    assert np.ldexp(found.norms[0], -exponent) == pytest.approx(np.linalg.norm(VALUES), rel=1e-6)
    np.testing.assert_allclose(np.ldexp(found.projections[0], -exponent), by_definition(VALUES), atol=1e-5)


@hypothesis_settings(max_examples=25)
@given(st.integers(0, 2), st.sets(st.integers(1, 39), max_size=3), st.integers(1, 2))
def test_any_layout_merges_into_the_sketch_of_the_whole(tmp_path_factory, axis, cuts, summands):
    path, values = tmp_path_factory.mktemp("layout"), VALUES.astype(np.float64)
    edges = sorted({0, values.shape[axis], *(cut % values.shape[axis] for cut in cuts)})
    terms = [values] if summands == 1 else [values[::-1], values - values[::-1]]
    pieces = [(n, term, *ends) for n, term in enumerate(terms) for ends in itertools.pairwise(edges)]
    for rank, (number, term, start, stop) in enumerate(pieces):
        writer = DumpWriter(path, rank=rank, world_size=len(pieces), sketch=True)
        place = Place(values.shape, tuple(start * (each == axis) for each in range(3)), number, summands)
        writer.add(Label(KEY, "float64", place=place), term.take(range(start, stop), axis))
        writer.finish({})
    whole = merged_sketch(open_dump(path).tensors[KEY]).whole
    assert length(whole.projections - by_definition(values).reshape(-1)) <= whole.error
    assert whole.norm == pytest.approx(np.linalg.norm(values), rel=1e-13 if summands == 1 else 0.15)


def test_the_chance_of_missing_twice_the_limit_is_as_stated_even_for_a_difference_of_rank_one():
    """The worst form: its estimate is a product of only 16 and 32 squares."""
    rng, trials = np.random.default_rng(0), 200_000
    rows, columns = directions.of_rows((128,), (0,), (128,), 0, "float32"), directions.of_columns(0, 128).T
    estimates = np.ones(trials)
    for lanes in (rows, columns):
        vectors = rng.standard_normal((128, trials), np.float32)
        estimates *= np.linalg.norm(lanes.astype("f4") @ vectors, axis=0) / np.linalg.norm(vectors, axis=0)
    assert np.mean(2 * estimates * SLACK <= 1) < 1 / 5000
    assert np.mean(estimates**2) == pytest.approx(1, abs=0.01)


def test_no_two_rows_or_columns_look_alike():
    """Or else swapping them would go unseen."""
    for vectors in (directions.of_rows((4096,), (0,), (4096,), 0, "float32").T, directions.of_columns(0, 4096)):
        cosines = vectors.astype("f4") @ vectors.T.astype("f4")
        np.testing.assert_allclose(np.diag(cosines), 1, atol=1e-4)
        assert np.abs(np.triu(cosines, 1)).max() < 0.97


def test_what_a_sketch_cannot_stand_for_is_kept_exactly(tmp_path):
    ids = np.arange(1000).reshape(10, 100)
    kept = {
        Key(1, 0, "batch", "input_ids"): ids,
        Key(1, 0, "choice", "router"): ids,
        Key(1, 0, "output", "counts"): ids.astype(np.int32),
        Key(1, 0, "output", "short"): VALUES[0, 0],
        Key(1, None, "grad", "bias"): VALUES.reshape(-1),
        Key(1, None, "loss", "loss"): np.asarray(0.1),
    }
    labelled = [(Label(key, raw.dtype.name), raw) for key, raw in kept.items()]
    narrow = encode(VALUES, "bfloat16")
    tensors = write(tmp_path, *labelled, (Label(KEY, "bfloat16"), narrow)).tensors
    for key, raw in kept.items():
        np.testing.assert_array_equal(tensors[key].read(), raw, strict=True)
    whole = merged_sketch(tensors[KEY]).whole
    assert length(whole.projections - by_definition(decode(narrow, "bfloat16")).reshape(-1)) <= whole.error
    with pytest.raises(AlignError, match="only its sketch"):
        tensors[KEY].read()


def test_equal_tensors_share_a_sketch_only_in_the_same_place_and_precision(tmp_path):
    keys = [KEY, KEY._replace(kind="input"), Key(1, None, "weight", "x")]
    halves = [Label(KEY._replace(name="halves"), "float32", place=Place((6, 20, 40), (n, 0, 0))) for n in (0, 3)]
    tensors = write(
        tmp_path, *((label, VALUES) for label in [*(Label(key, "float32") for key in keys), *halves])
    ).tensors
    assert len({piece.sketch.storage.offset for tensor in tensors.values() for piece in tensor.pieces}) == 4


def test_a_changed_sketch_is_refused_even_if_its_file_looks_untouched(tmp_path):
    tensor = write(tmp_path, (Label(KEY, "float32"), VALUES)).tensors[KEY]
    with (tmp_path / DATA).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    for action in (lambda: merged_sketch(tensor), lambda: open_dump(tmp_path)):
        with pytest.raises(AlignError, match=f"{DATA}: corrupted"):
            action()


@pytest.mark.parametrize(
    "change",
    [{"at": 1 << 20}, {"file": 3}, {"norms": [1, 2]}, {"norms": [-1]}, {"norms": "1"}, {"dtype": "int8"}, {"cut": 1}],
    ids=str,
)
def test_a_faulty_record_is_refused(tmp_path, reseal, change):
    write(tmp_path, (Label(KEY, "float32"), VALUES))
    record = json.loads((tmp_path / "rank0.index.jsonl").read_text())
    reseal(tmp_path, json.dumps(record | {"sketch": record["sketch"] | change}).encode())
    with pytest.raises(AlignError, match=r"malformed|outside the file"):
        open_dump(tmp_path)


def test_stored_sketches_still_match_their_values():
    """The fixture is never written again: the directions are part of the format."""
    tensor = open_dump(Path(__file__).parent / "data" / "version2", verify=True).tensors[KEY]
    values = np.arange(2400.0).reshape(3, 20, 40) % 7
    whole = merged_sketch(tensor).whole
    assert tensor.is_sketched and length(whole.projections - by_definition(values).reshape(-1)) <= whole.error


def test_show_describes_a_sketch_and_isolation_refuses_it(tmp_path, cli):
    write(tmp_path / "a", (Label(KEY, "float32"), VALUES))
    assert "sketch" in cli("show", tmp_path / "a").out
    assert f"norm {np.linalg.norm(VALUES):.6g}" in cli("show", tmp_path / "a", "x").out
    assert cli("show", tmp_path / "a", "x", "--json").json["tensors"][0]["sketch"]["outliers"] == 0
    ended = cli("capture", "--out", tmp_path / "b", "--isolate", tmp_path / "a", "--", "true")
    assert (ended.status, "holds sketches only, and isolation needs values" in ended.err) == (2, True)
