import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from alignment.dump import writer as writer_module
from alignment.dump.digest import ALGORITHMS, digest_of
from alignment.dump.dtypes import DTYPES, all_finite, decode, encode
from alignment.dump.keys import Key
from alignment.dump.model import slabs
from alignment.dump.reader import open_dump
from alignment.dump.writer import DumpWriter, Label
from alignment.errors import AlignError

KEY = Key(1, 0, "output", "x")
GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def round_trip(path, tensors, **options):
    writer = DumpWriter(path, **options)
    for label, raw in tensors:
        writer.add(label, raw)
    writer.finish({})
    return open_dump(path, verify=True)


def test_every_dtype_comes_back_and_opens_in_the_safetensors_library(tmp_path):
    written = {dtype: encode(GRID, dtype) for dtype in DTYPES}
    dump = round_trip(tmp_path, [(Label(KEY._replace(name=dtype), dtype), raw) for dtype, raw in written.items()])
    assert [key.name for key in dump.tensors] == list(DTYPES)
    for key, tensor in dump.tensors.items():
        np.testing.assert_array_equal(tensor.read(), decode(written[key.name], key.name), strict=True)
    (file,) = tmp_path.glob("*.safetensors")
    theirs = {name.rpartition("/")[2]: item for name, item in safetensors.deserialize(file.read_bytes())}
    assert theirs == {
        dtype: {"dtype": DTYPES[dtype].code, "shape": [3, 4], "data": raw.tobytes()} for dtype, raw in written.items()
    }


@pytest.mark.parametrize(
    "raw",
    [GRID.T, GRID[::-1, ::2], GRID.astype(">f4"), GRID[:0], GRID[1, 1, ...], np.broadcast_to(GRID, (2, 3, 4))],
    ids=["transposed", "strided", "big-endian", "empty", "scalar", "broadcast"],
)
@pytest.mark.parametrize("digests_only", [False, True])
def test_the_layout_in_memory_does_not_matter(tmp_path, raw, digests_only):
    tensor = round_trip(tmp_path, [(Label(KEY, "float32"), raw)], digests_only=digests_only).tensors[KEY]
    plain = np.array(raw, "<f4", order="C")
    assert (tensor.digest, tensor.has_values) == (digest_of([plain], "float32", plain.shape), not digests_only)
    if not digests_only:
        np.testing.assert_array_equal(tensor.read(), plain, strict=True)


def test_labels_and_provenance_come_back(tmp_path):
    key, values = Key(3, None, "grad", 'a/"b"\n层'), GRID.copy()
    writer = DumpWriter(tmp_path)
    writer.add(Label(key, "float32", "decoder.0", sequence_axes=(1,), owner="a"), values)
    values[:] = np.nan  # the caller's array is its own again
    writer.finish({"side": "torch"}, {"norm": {"eps": 1e-5}})
    dump = open_dump(tmp_path)
    tensor = dump.tensors[key]
    assert (tensor.native, tensor.sequence_axes, tensor.owner, tensor.finite) == ("decoder.0", (1,), "a", True)
    assert (dump.info, dump.settings, dump.steps) == ({"side": "torch"}, {"norm": {"eps": 1e-5}}, [3])
    np.testing.assert_array_equal(tensor.read(), GRID)


def test_a_dump_of_digests_keeps_its_losses_and_knows_of_nan(tmp_path):
    loss = Key(1, None, "loss", "loss")
    written = [(Label(KEY, "float32"), GRID * np.nan), (Label(loss, "float64"), np.asarray(0.1))]
    tensors = round_trip(tmp_path, written, digests_only=True).tensors
    assert (tensors[KEY].finite, tensors[loss].read()) == (False, 0.1)
    with pytest.raises(AlignError, match="only its digest"):
        tensors[KEY].read()


@pytest.mark.parametrize(("file_bytes", "name"), [(1000, "x"), (1 << 30, "x" * 1000)], ids=["data", "header"])
def test_a_full_file_is_followed_by_another(tmp_path, monkeypatch, file_bytes, name):
    monkeypatch.setattr(writer_module, "FILE_BYTES", file_bytes)
    dump = round_trip(tmp_path, [(Label(Key(n + 1, 0, "output", name), "float32"), GRID + n) for n in range(100)])
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert [tensor.read()[0, 0] for tensor in dump.tensors.values()] == list(range(100))


@pytest.mark.parametrize(
    ("dtype", "raw"),
    [
        ("bfloat16", GRID),
        ("float64", GRID),
        ("int32", GRID),
        ("complex64", GRID),
        ("bfloat16", GRID.astype(ml_dtypes.bfloat16)),
    ],
)
def test_elements_are_never_converted_silently(tmp_path, dtype, raw):
    writer = DumpWriter(tmp_path)
    with pytest.raises(AlignError, match=dtype):
        writer.add(Label(KEY, dtype), raw)
    writer.abandon()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_bit_patterns_mean_what_ml_dtypes_says(dtype):
    storage = DTYPES[dtype].storage
    patterns = np.arange(256**storage.itemsize).astype(storage)
    theirs = patterns.view(getattr(ml_dtypes, dtype)).astype(np.float32)
    np.testing.assert_array_equal(decode(patterns, dtype), theirs)
    assert all_finite(patterns[np.isfinite(theirs)], dtype)
    assert not any(all_finite(pattern, dtype) for pattern in patterns[~np.isfinite(theirs)])


def test_bfloat16_rounds_to_nearest_even():
    bits = np.random.default_rng(0).integers(0, 1 << 32, 100_000, dtype=np.uint32)
    values = np.r_[bits, bits & 0xFFFF_0000 | 0x8000].view(np.float32)
    with np.errstate(invalid="ignore"):
        theirs = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(decode(encode(values, "bfloat16"), "bfloat16"), theirs)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_digest_sees_order_sign_shape_and_dtype_but_not_blocks(algorithm):
    forms = [
        (GRID, "float32"),
        (GRID[::-1], "float32"),
        (-GRID, "float32"),
        (GRID.reshape(4, 3), "float32"),
        (GRID, "int32"),
    ]
    digests = [digest_of([raw], dtype, raw.shape, algorithm) for raw, dtype in forms]
    assert len(set(digests)) == len(forms)
    assert digest_of(list(GRID), "float32", GRID.shape, algorithm) == digests[0]


@given(st.lists(st.integers(0, 5), max_size=4).map(tuple), st.integers(1, 30))
def test_slabs_cover_a_shape_in_order(shape, elements):
    positions = np.arange(math.prod(shape)).reshape(shape)
    parts = [positions[slab].reshape(-1) for slab in slabs(shape, elements)]
    assert max(part.size for part in parts) <= elements
    np.testing.assert_array_equal(np.concatenate(parts), positions.reshape(-1))


def test_a_dump_of_format_version_1_still_opens():
    """The fixture is never written again: dumps that users have kept must go on opening."""
    dump = open_dump(Path(__file__).parent / "data" / "version1", verify=True)
    assert [(*key, tensor.dtype) for key, tensor in dump.tensors.items()] == [
        (1, 0, "batch", "input_ids", "int64"),
        (1, 0, "output", "model.norm", "bfloat16"),
        (1, 0, "output", "lm_head", "float32"),
        (1, None, "loss", "loss", "float64"),
        (1, None, "grad", "model.norm.weight", "float32"),
    ]
    ids, sharded, digest, loss, summed = dump.tensors.values()
    assert (ids.read().tolist(), len(ids.copies), loss.read()) == ([[5, 6, 7, 8]], 1, 0.1)
    assert (sharded.read().tolist(), sharded.sequence_axes) == ([[0, 0.5, 1, 1.5]], (1,))
    assert (summed.read().tolist(), summed.native) == ([3, 6], "decoder.final_layernorm.weight")
    assert (digest.has_values, digest.digest) == (False, digest_of([GRID], "float32", GRID.shape, "sha256"))
    assert (dump.info["side"], dump.settings) == ("torch", {"model.norm": {"eps": 1e-5}})
