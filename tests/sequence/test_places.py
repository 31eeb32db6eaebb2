"""Tokens that are packed or split over ranks, on their way into a dump and back. No framework is started."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.compare.diff import diff_dumps
from alignment.dump.keys import IGNORED_LABEL, Key
from alignment.dump.model import Tensor
from alignment.dump.reader import open_dump
from alignment.dump.writer import DumpWriter, Label
from alignment.errors import AlignError
from alignment.pairing.filling import fill
from alignment.pairing.sites import Layout, Split
from alignment.spec.token_map import Document, Share, TokenMap, documents_by_position

OUTPUT, LABELS = Key(1, 0, "output", "layer"), Key(1, 0, "batch", "labels")
PADDED = np.arange(1.0, 37).reshape(2, 6, 3)
TARGETS = np.array([[5, 6, 7, 8, 9, 1], [2, 3, 4, 5, IGNORED_LABEL, IGNORED_LABEL]])


def write(path, ranks, *, info=None, skip=None, **options):
    """Each rank has a layout, and its tensors by key."""
    for rank, (layout, tensors) in enumerate(ranks):
        writer = DumpWriter(path, rank=rank, world_size=len(ranks), **options)
        for key, values in tensors.items():
            for number, each in enumerate(layout.stretches(values.shape)):
                piece = each.select(values)
                if (rank, number) != skip:
                    writer.add(Label(key, values.dtype.name, "", each.place(piece.shape), (1,)), piece)
        writer.finish({"backend": "capture", "precision": "lifted", **(info or {})})
    return open_dump(path)


def packed(path, lengths=(6, 4), values=PADDED, **options):
    tokens = TokenMap.of([[Document(size, size) for size in lengths]], packed=True)
    kept = np.arange(6) < np.array(lengths)[:, None]
    return write(path, [(Layout(tokens=tokens), {LABELS: TARGETS[kept][None], OUTPUT: values[kept][None]})], **options)


def padded(path, values=PADDED, **options):
    return write(path, [(Layout(), {LABELS: TARGETS, OUTPUT: values})], **options)


def differing(a, b):
    return [row.key for row in diff_dumps(a, b).rows if row.status not in ("bitwise", "rounding")]


def test_a_rank_has_two_mirrored_chunks_of_each_document():
    documents = [Document(8, 8), Document(4, 3)]
    assert Share(0, 2).of(documents).tolist() == [0, 1, 6, 7, 8, 11]
    assert Share(1, 2).of(documents).tolist() == [2, 3, 4, 5, 9, 10]
    assert TokenMap.of([documents], Share(0, 2), packed=True).positions.tolist() == [[0, 1, 6, 7, 0, -1]]


@given(st.lists(st.integers(1, 13), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_each_document_is_a_row_however_the_ranks_held_it(tmp_path_factory, lengths, cp, sp, contiguous):
    documents = [Document(-(-size // (2 * cp)) * 2 * cp, size) for size in lengths]
    row = np.concatenate([100.0 * number + 1 + np.arange(each.held) for number, each in enumerate(documents)])
    ranks = []
    for share in (Share(rank, cp, contiguous) for rank in range(cp)):
        tokens = TokenMap.of([documents], share, packed=True)
        for part, values in enumerate(np.split(row[share.of(documents)], sp)):
            ranks.append((Layout(splits=(Split(1, part, sp),), tokens=tokens), {OUTPUT: values[None]}))
    tensor = write(tmp_path_factory.mktemp("dump"), ranks).tensors[OUTPUT]
    positions = np.arange(max(lengths))
    wanted = [np.where(positions < size, 100 * number + 1 + positions, 0) for number, size in enumerate(lengths)]
    np.testing.assert_array_equal(tensor.read(), wanted)
    assert tensor.lengths == tuple(lengths)


@pytest.mark.parametrize("skip", [(0, 0), (0, 1), (1, 0)])
def test_a_stretch_that_no_rank_wrote_is_a_gap_and_no_padding(tmp_path, skip):
    maps = (TokenMap.of([[Document(8, 8), Document(4, 4)]], Share(rank, 2), packed=True) for rank in (0, 1))
    with pytest.raises(AlignError, match="has a gap"):
        write(tmp_path, [(Layout(tokens=each), {OUTPUT: np.ones((1, 6))}) for each in maps], skip=skip)


def test_only_the_padding_is_left_out_of_a_comparison(tmp_path):
    theirs, changed = padded(tmp_path / "padded"), PADDED.copy()
    changed[1, 3, 0] += 1e-6
    result = diff_dumps(packed(tmp_path / "same"), theirs)
    assert (result.passed, result.not_compared) == (
        True,
        ["padding that only one side has, since the other packs its rows"],
    )
    assert differing(theirs, packed(tmp_path / "changed", values=changed)) == [OUTPUT]
    assert differing(theirs, packed(tmp_path / "cut", (6, 3))) == [LABELS]
    assert differing(packed(tmp_path / "shorter", (5, 4)), theirs) == [LABELS]


def test_a_module_that_looks_ahead_has_padding_earlier(tmp_path):
    theirs, info = padded(tmp_path / "padded"), {"looks_ahead": {"layer": 1}}
    for position, found in ((3, []), (2, [OUTPUT])):
        changed = PADDED.copy()
        changed[1, position] = 0.5
        assert differing(packed(tmp_path / str(position), values=changed, info=info), theirs) == found


@pytest.mark.parametrize("kept", ["digests_only", "sketch"])
def test_without_values_a_packed_run_compares_only_with_a_packed_one(tmp_path, kept):
    options = {kept: True, "values": np.tile(PADDED, 1024)}  # a small tensor is never sketched
    ours = packed(tmp_path / "a", **options)
    assert diff_dumps(ours, packed(tmp_path / "b", **options)).passed
    result = diff_dumps(ours, padded(tmp_path / "c", **options))
    assert (result.passed, result.rows[-1].status) == (False, "undecided")


def test_isolation_passes_on_the_tokens_in_both_directions(tmp_path):
    own = np.full((2, 8, 3), -1.0)
    assert fill(own, Layout(), packed(tmp_path).tensors[OUTPUT])
    real = np.arange(8) < np.array([[6], [4]])
    np.testing.assert_array_equal(own[real], PADDED[real[:, :6]])
    assert (own[~real] == -1).all()
    row, layout = np.zeros((1, 7, 3)), Layout(tokens=TokenMap.of([[Document(4, 4), Document(3, 3)]], packed=True))
    assert all(fill(row, each, Tensor.of(OUTPUT, PADDED)) for each in layout.stretches(row.shape))
    np.testing.assert_array_equal(row[0], [*PADDED[0, :4], *PADDED[1, :3]])


@pytest.mark.parametrize(
    ("positions", "real"),
    [([0, 1, 2, 0, 1, 0, 0], [3, 2, 0, 0]), ([0, 0, 0, 1, 2], None), ([1, 1, 0, 1], None), ([0, 1, 6, 7], None)],
)
def test_documents_are_told_by_their_positions(positions, real):
    found = documents_by_position(np.array([positions]))
    assert (found and [each.real for each in found[0]]) == real


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["sides.paddle.parallel.cp=2"], "backend paddle does not support cp"),
        (["sides.torch.parallel.cp=2", "train.pad_multiple=6"], "must be a multiple of 4 under cp=2"),
        (["sides.paddle.backend=paddlefleet", "train.packing=true"], "paddlefleet does not support train.packing"),
    ],
)
def test_what_cannot_run_is_refused_by_name(cli, tmp_path, settings, message):
    done = cli("run", "glm52", "--json", "--out", tmp_path / "run", *(f"--set={each}" for each in settings))
    assert done.status == 2
    assert message in done.json["error"]
