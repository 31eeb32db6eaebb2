import errno
import os

import numpy as np
import pytest

from alignment.dump import spool
from alignment.dump import writer as writer_module
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump
from alignment.dump.tensorfile import read_header
from alignment.dump.writer import DumpWriter, Label
from alignment.errors import AlignError

VALUES = np.random.default_rng(0).standard_normal((50, 70), np.float32)


def write(path, arrays):
    """`arrays` may be a generator that changes what it has yielded."""
    writer = DumpWriter(path)
    for step, array in enumerate(arrays, 1):
        writer.add(Label(Key(step, 0, "output", "x"), array.dtype.name), array)
    writer.finish({})
    return [tensor.read() for tensor in open_dump(path, verify=True).tensors.values()]


def stored(path):
    return sum(len(read_header(file)) for file in path.glob("*.safetensors"))


@pytest.mark.parametrize("file_bytes", [1, 1 << 30])
def test_equal_tensors_are_stored_once_and_nearly_equal_ones_are_not(tmp_path, monkeypatch, file_bytes):
    monkeypatch.setattr(writer_module, "FILE_BYTES", file_bytes)
    zeros = np.zeros(4, np.float32)
    arrays = [VALUES, zeros, VALUES.copy(), np.asfortranarray(VALUES), -zeros, zeros.view(np.int32), zeros]
    read = write(tmp_path, arrays)
    assert [(each.dtype, each.tobytes()) for each in read] == [(each.dtype, each.tobytes()) for each in arrays]
    assert stored(tmp_path) == 4


def test_a_change_in_place_is_never_missed(tmp_path):
    def changing():
        values = VALUES.copy()
        for position in range(0, values.size, 97):
            yield values
            values.view(np.uint32).flat[position] ^= 1

    expected = [each.tobytes() for each in changing()]
    assert [each.tobytes() for each in write(tmp_path, changing())] == expected


def test_the_writer_remembers_only_the_latest_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "REMEMBERED", 2)
    order = [0, 1, 0, 2, 0, 1]
    assert [each[0] for each in write(tmp_path, (np.full(3, n) for n in order))] == order
    assert stored(tmp_path) == 4


def test_damage_to_shared_bytes_is_found(tmp_path):
    write(tmp_path, [VALUES, VALUES])
    with (tmp_path / "rank0.00000.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    with pytest.raises(AlignError, match="corrupted"):
        open_dump(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [{"BUFFER_BYTES": 4096}, {"BUFFER_BYTES": 1001}, {"BUFFER_BYTES": 4096, "_TRIAL_BYTES": 8192, "_SLOW_DISK": 1e30}],
    ids=["direct", "direct writes refused", "slow disk"],
)
def test_tensors_that_span_many_buffers_come_back(tmp_path, monkeypatch, changes):
    for name, value in changes.items():
        monkeypatch.setattr(spool, name, value)
    arrays = [VALUES[n:] + n for n in range(40)]
    assert [each.tobytes() for each in write(tmp_path, arrays)] == [each.tobytes() for each in arrays]


def test_a_failure_in_the_background_leaves_no_manifest_even_if_the_trainer_swallows_it(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(spool, "BUFFER_BYTES", 4096)
    writer = DumpWriter(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(AlignError, match="No space left"):
        patch.setattr(os, "pwrite", full)
        for step in range(1, 40):
            writer.add(Label(Key(step, 0, "output", "x"), "float32"), VALUES + step)
    with pytest.raises(AlignError, match="No space left"):
        writer.finish({})
    assert not (tmp_path / "manifest.json").exists()
