import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.compare.judge import judge
from alignment.dump.keys import Key
from alignment.dump.model import ArrayStorage, Piece, Tensor
from alignment.dump.reader import open_dump
from alignment.dump.shards import assemble
from alignment.dump.writer import DumpWriter, Label, Place
from alignment.errors import AlignError

KEY = Key(1, None, "grad", "w")
WHOLE = np.arange(24, dtype=np.float32).reshape(4, 6)


def write(path, *pieces, **options):
    """Each rank writes one piece: (values, place)."""
    for rank, (values, place) in enumerate(pieces):
        writer = DumpWriter(path, rank=rank, **{"world_size": len(pieces)} | options)
        writer.add(Label(KEY, values.dtype.name, place=place), values)
        writer.finish({})
    return path


def columns(start, stop, values=WHOLE, **sums):
    return values[:, start:stop], Place(WHOLE.shape, (0, start), **sums)


@given(st.data())
def test_any_box_of_any_tiling_reads_like_the_whole(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    whole = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    cuts = [sorted(data.draw(st.sets(st.integers(0, size), max_size=2)) | {0, size}) for size in shape]
    tiles = itertools.product(*([slice(*ends) for ends in itertools.pairwise(each)] for each in cuts))
    pieces = [Piece(whole[t].shape, tuple(a.start for a in t), ArrayStorage(whole[t].copy())) for t in tiles]
    tensor = Tensor(KEY, "float32", shape, data.draw(st.permutations(pieces)))
    assemble(tensor, 1, "here")
    box = tuple(slice(*sorted(data.draw(st.integers(0, size)) for _ in "ab")) for size in shape)
    np.testing.assert_array_equal(tensor.read(box), whole[box], strict=True)
    corner = tuple(slice(0, axis.stop) for axis in box)
    np.testing.assert_array_equal(tensor.cropped(whole[corner].shape).read(), whole[corner], strict=True)


def test_layouts_compare_with_each_other(tmp_path):
    rows = [(WHOLE[at : at + 2], Place(WHOLE.shape, (at, 0))) for at in (2, 0)]
    a, b = write(tmp_path / "a", *rows), write(tmp_path / "b", columns(0, 1), columns(1, 6))
    assert [row.status for row in judge(open_dump(a), open_dump(b))] == ["bitwise"]


def test_digests_of_shards_compare_only_within_one_layout(tmp_path):
    layouts = {"a": (0, 3, 6), "b": (0, 3, 6), "c": (0, 2, 6)}
    a, b, c = (
        open_dump(write(tmp_path / name, *(columns(*ends) for ends in itertools.pairwise(cuts)), digests_only=True))
        for name, cuts in layouts.items()
    )
    assert [row.status for row in judge(a, b) + judge(a, c)] == ["bitwise", "undecided"]


def test_partial_sums_add_up_without_rounding(tmp_path):
    big = np.full_like(WHOLE, 2**30)
    pieces = [columns(0, 6, big, summands=2), *(columns(at, at + 3, summand=1, summands=2) for at in (0, 3))]
    np.testing.assert_array_equal(open_dump(write(tmp_path, *pieces)).tensors[KEY].read() - 2**30, WHOLE)


def test_a_copy_that_differs_names_its_rank_although_both_sides_have_it(tmp_path):
    pieces = [columns(0, 3), columns(3, 6), columns(0, 3), columns(3, 6, -WHOLE)]
    (row,) = judge(*(open_dump(write(tmp_path / side, *pieces)) for side in "ab"))
    assert (row.status, row.problem, "rank 1 and rank 3" in row.detail) == ("diverged", "copies", True)


def test_a_repeated_run_is_bitwise_although_its_copies_differ_by_rounding(tmp_path):
    pieces = [(WHOLE, None), (WHOLE * np.float32(1 + 1e-6), None)]
    a, b = (open_dump(write(tmp_path / side, *pieces)) for side in "ab")
    single = open_dump(write(tmp_path / "c", pieces[0]))
    assert [row.status for row in judge(a, b) + judge(a, single)] == ["bitwise", "rounding"]


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([columns(0, 2), columns(3, 6)], "gap: ranks wrote 20 of 24"),
        ([columns(0, 3)], "gap"),
        ([columns(0, 3), columns(2, 5)], "ranks 0 and 1 overlap"),
        ([columns(0, 3), (WHOLE[:, :3], Place(WHOLE.shape, (0, 4)))], "rank 1's piece .* outside"),
        ([(WHOLE, Place(WHOLE.shape, (0,)))], "outside"),
        ([columns(0, 6, summand=1)], "outside"),
        ([columns(0, 6, summands=2), columns(0, 6, summands=2)], "no rank wrote part 2 of the 2"),
        ([columns(0, 6, summands=2), columns(0, 6, summand=1, summands=3)], "ranks 0 and 1 disagree"),
        ([(WHOLE, None), (WHOLE.T, None)], "ranks 0 and 1 disagree"),
        ([(WHOLE, None), (WHOLE.astype(np.float64), None)], "ranks 0 and 1 disagree"),
    ],
)
def test_pieces_that_do_not_make_a_whole_are_refused(tmp_path, pieces, message):
    with pytest.raises(AlignError, match=message):
        open_dump(write(tmp_path, *pieces))


@pytest.mark.parametrize(("world_size", "message"), [(3, "rank 2 did not finish"), (1, "more ranks wrote")])
def test_every_rank_is_accounted_for(tmp_path, world_size, message):
    with pytest.raises(AlignError, match=message):
        open_dump(write(tmp_path, (WHOLE, None), (WHOLE, None), world_size=world_size))


def test_ranks_of_two_runs_do_not_mix(tmp_path):
    a, b = (write(tmp_path / run, (WHOLE, None), (WHOLE, None), run=run) for run in "ab")
    for file in b.glob("*rank1*"):
        file.replace(a / file.name)
    with pytest.raises(AlignError, match="rank 1's part comes from another run"):
        open_dump(a)


def test_pipeline_stages_are_ordered_as_one_process_would_run_them(tmp_path):
    schedule = [(0, "output"), (0, "output_grad"), (1, "output"), (1, "output_grad")]
    for stage in (0, 1):
        writer = DumpWriter(tmp_path, rank=stage, world_size=2, stage=stage)
        for micro, kind in schedule:
            writer.add(Label(Key(1, micro, kind, str(stage)), "float32"), WHOLE)
        writer.finish({})
    order = [f"{key.phase[0]}{key.micro}{key.name}" for key in open_dump(tmp_path).tensors]
    assert order == ["f00", "f01", "f10", "f11", "b01", "b00", "b11", "b10"]
