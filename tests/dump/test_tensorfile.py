import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from alignment.dump.checkpoint import INDEX, WEIGHTS, open_checkpoint
from alignment.dump.spool import Spool
from alignment.dump.tensorfile import MAX_HEADER_BYTES, TensorFileWriter, read_header
from alignment.errors import AlignError

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def framed(header, data=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data)


def test_the_librarys_files_read_back(tmp_path):
    tensors = {"w": GRID, "ids": np.arange(3), "empty": GRID[:0], "scalar": np.asarray(1.5), "mask": GRID > 2}
    save_file(tensors, tmp_path / WEIGHTS, metadata={"format": "pt"})
    found = open_checkpoint(tmp_path)
    assert found.keys() == tensors.keys()
    for name, values in tensors.items():
        np.testing.assert_array_equal(found[name].read(), values, strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        ((MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}", "the limit is 100,000,000"),
        (framed({"x": ENTRY})[:20], "ends inside its header"),
        (framed({"x": ENTRY}, 7), "truncated"),
        (framed({"x": ENTRY}, 9), "trailing bytes"),
        (framed({"x": ENTRY, "y": ENTRY}), "offsets of y"),
        (framed({"x": ENTRY | {"shape": [3]}}), "offsets of x"),
        (framed({"x": ENTRY | {"shape": [-1, -2]}}), "not a list of sizes"),
        (framed({"x": ENTRY | {"shape": [0, 2**70], "data_offsets": [0, 0]}}, 0), "exceeds the limit"),
        (framed({"x": ENTRY | {"dtype": "C64"}}), "unsupported dtype C64"),
        (framed([ENTRY]), "malformed"),
        (framed(b"[" * 100_000), "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused_by_name(tmp_path, content, message):
    (tmp_path / WEIGHTS).write_bytes(content)
    with pytest.raises(AlignError, match=f"{WEIGHTS}.*{message}"):
        read_header(tmp_path / WEIGHTS)


@pytest.fixture
def spool():
    spool = Spool()
    yield spool
    spool.stop()


def test_a_file_does_not_parse_until_it_is_closed(tmp_path, spool):
    writer = TensorFileWriter(tmp_path / WEIGHTS, spool)
    writer.append("w", np.ones(1 << 16, np.float32), "float32")
    with pytest.raises(AlignError):
        read_header(writer.path)
    writer.close()
    assert read_header(writer.path)["w"].shape == (1 << 16,)


def test_names_never_overflow_into_the_data(tmp_path, spool):
    writer = TensorFileWriter(tmp_path / WEIGHTS, spool, header_bytes=64)
    writer.append("w" * 100, GRID, "float32")
    with pytest.raises(AlignError, match="overflow"):
        writer.close()


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "1.safetensors", "b": "2.safetensors"}, None),
        ({"a": "1.safetensors", "b": "absent.safetensors"}, "absent.safetensors: No such file"),
        ({"a": "1.safetensors", "b": "again.safetensors"}, "a is in another shard too"),
        ({"a": "\0"}, "files in the same folder"),
        ({"a": "../1.safetensors"}, "files in the same folder"),
        (["1.safetensors"], "must map"),
        ({}, "must map"),
    ],
)
def test_sharded_checkpoints(tmp_path, weight_map, message):
    for file, name in [("1", "a"), ("2", "b"), ("again", "a")]:
        save_file({name: GRID}, tmp_path / f"{file}.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    if message:
        with pytest.raises(AlignError, match=message):
            open_checkpoint(tmp_path)
    else:
        assert list(open_checkpoint(tmp_path)) == ["a", "b"]


def test_a_folder_without_weights(tmp_path):
    with pytest.raises(AlignError, match="holds neither"):
        open_checkpoint(tmp_path)
