"""Each rank records a flat range of a parameter's gradient, and the reader puts the ranges together."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.capture.isolation import Reference
from alignment.capture.recorder import Recorder
from alignment.capture.slices import Slice, boxes
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump
from alignment.dump.writer import DumpWriter
from alignment.pairing.sites import Layout, Site, Split
from alignment.spec.capture import Selection

NUMPY = SimpleNamespace(
    export=lambda tensor: (tensor, tensor.dtype.name), restore=lambda values, like: values, assign=np.copyto
)
NATIVE = np.arange(1.0, 49.0).reshape(12, 4)
SITES = {
    "plain": [Site("w")],
    "transposed": [Site("w", layout=Layout(np.transpose))],
    "fused by heads": [
        Site("q", layout=Layout(lambda fused: fused.reshape(2, 6, 4)[:, :4].reshape(8, 4))),
        Site("k", layout=Layout(lambda fused: fused.reshape(2, 6, 4)[:, 4:].reshape(4, 4))),
    ],
}


def flat(start, stop, whole=NATIVE):
    """A rank's buffer ends in padding."""
    values = np.append(whole.ravel()[start:stop], np.nan) if start < stop else None
    return Slice(values, whole.shape, start, stop)


def record(path, *ranks, reference=None, apart=False):
    """Each rank is what it holds, and the sites of that."""
    for rank, held in enumerate(ranks):
        writer = DumpWriter(path, rank=rank, world_size=len(ranks))
        recorder = Recorder(NUMPY, writer, Selection(), reference=reference, prefix=f"rank{rank}." * apart)
        recorder.parameters("grad", [held])
        recorder.scalar("loss", "loss", 1.0, "float64")
        writer.finish({})
    return path


def gradients(path):
    return {key.name: tensor.read().tolist() for key, tensor in open_dump(path).tensors.items() if key.kind == "grad"}


@given(st.data())
def test_boxes_cover_a_flat_range_once(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    numbers = np.arange(np.prod(shape)).reshape(shape)
    start, stop = sorted(data.draw(st.integers(0, numbers.size)) for _ in "ab")
    found = list(boxes((numbers >= start) & (numbers < stop)))
    assert sorted(number for box in found for number in numbers[box].flat) == list(range(start, stop))
    assert len(found) <= 2 * len(shape) - 1


@given(st.sampled_from(list(SITES)), st.lists(st.integers(0, NATIVE.size), max_size=3))
def test_slices_cut_anywhere_read_like_the_whole(tmp_path_factory, layout, cuts):
    ends, sites = itertools.pairwise([0, *sorted(cuts), NATIVE.size]), SITES[layout]
    path = record(tmp_path_factory.mktemp("slices"), *((flat(*each), sites) for each in ends))
    assert gradients(path) == {site.name: site.layout.select(NATIVE).tolist() for site in sites}


def test_slices_of_tensor_parallel_shards(tmp_path):
    ranks = [
        (flat(start, stop, NATIVE[:, 2 * part : 2 * part + 2]), [Site("w", layout=Layout(splits=(Split(1, part, 2),)))])
        for part in (0, 1)
        for start, stop in ((0, 7), (7, 24))
    ]
    assert gradients(record(tmp_path, *ranks)) == {"w": NATIVE.tolist()}


@pytest.mark.parametrize("layout", SITES)
@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([(0, 21), (0, 0)], "has a gap"),
        ([(0, 21), (22, 48)], "has a gap"),
        ([(0, 22), (21, 48)], "overlap"),
        ([(0, 24), (0, 24)], "has a gap"),
        ([(0, 25), (24, 47)], "overlap|has a gap"),
        ([(0, 48), (21, 48)], "overlap"),
    ],
)
def test_a_missing_or_overlapping_slice_is_an_error_although_both_sides_have_it(cli, tmp_path, layout, ends, message):
    done = cli("diff", *(record(tmp_path / side, *((flat(*each), SITES[layout]) for each in ends)) for side in "ab"))
    assert done.status == 2 and any(words in done.err for words in message.split("|")), done.err


def test_a_parameter_that_no_rank_holds_does_not_pass(cli, tmp_path):
    whole = record(tmp_path / "whole", (NATIVE, SITES["plain"]))
    done = cli("diff", whole, record(tmp_path / "none", *[(flat(0, 0), SITES["plain"])] * 2))
    assert done.status == 2 and "has w (grad, step 1)" in done.out


def test_two_ranks_that_hold_one_slice_are_compared(cli, tmp_path):
    held = flat(0, 21), flat(21, 48), flat(21, 48, 2 * NATIVE)
    paths = (record(tmp_path / side, *((each, SITES["plain"]) for each in held)) for side in "ab")
    (finding,) = cli("diff", *paths, "--json").json["findings"]
    assert finding["cause_kind"] == "copies" and "ranks 1 and 2" in finding["cause"]


@pytest.mark.parametrize("layout", SITES)
def test_isolation_overwrites_a_slice_and_leaves_its_padding(tmp_path, layout):
    reference = Reference(open_dump(record(tmp_path / "whole", (-NATIVE, SITES[layout]))), "")
    held = flat(0, 21), flat(21, 48)
    path = record(tmp_path / "sliced", *((each, SITES[layout]) for each in held), reference=reference)
    assert gradients(path) == {site.name: site.layout.select(NATIVE).tolist() for site in SITES[layout]}
    for each in held:
        np.testing.assert_array_equal(each.values, flat(each.start, each.stop, -NATIVE).values)


def test_a_rank_that_is_kept_apart_has_its_slice_as_one_flat_tensor(tmp_path):
    tensors = open_dump(record(tmp_path, (flat(5, 21), SITES["plain"]), apart=True)).tensors
    assert tensors[Key(1, None, "grad", "rank0.w")].read().tolist() == list(range(6, 22))
