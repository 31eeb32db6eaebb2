"""Whatever is done to a file, reading it gives values or a message, never another exception."""

import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from alignment.compare.diff import diff_dumps
from alignment.dump.readers import ReadOptions, open_pair
from alignment.errors import AlignError

X = np.arange(6, dtype=np.float32).reshape(2, 3)
TOKENS = [b"", b"-", b"0", b"9" * 30, b"1e999", b"null", b"[]", b"{}", b'"', b"nan", b"\n", b"\0", b"\xff", b"/", b"|"]
EDITS = st.tuples(st.floats(0, 1), st.integers(0, 8), st.sampled_from(TOKENS) | st.binary(max_size=4))


def sample(files, kind):
    if kind == "anchors":
        return files.write("a", files.anchors([3, 2]))
    if kind == "padiff":
        return files.padiff("a", [X]) / "step_0/rank_0/report.json"
    if kind in ("npy", "pickle"):
        return files.pickled("a.npy", X.T if kind == "npy" else {"x": X})
    if kind == "npz":
        np.savez_compressed(files.path("a.npz"), x=X, y=X.T)
        return files.path("a.npz")
    return files.write("a", save({"x": X})) if kind == "safetensors" else files.losses(kind, "a", [3.3, 2.2])


@pytest.mark.parametrize(
    "kind",
    ["anchors", "loss_json", "raw", "swift", "megatron", "golden", "padiff", "npy", "pickle", "npz", "safetensors"],
)
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edits=st.lists(EDITS, min_size=1, max_size=3))
def test_a_damaged_file(files, kind, edits):
    whole = sample(files, kind)
    data = whole.read_bytes()
    for place, removed, added in edits:
        at = int(place * len(data))
        data = data[:at] + added + data[at + removed :]
    damaged = whole.with_name("damaged")
    damaged.write_bytes(data)
    with contextlib.suppress(AlignError):
        for tensor in open_pair(whole, damaged, ReadOptions(allow_pickle=True))[1].tensors.values():
            assert not tensor.has_values or tensor.read().shape == tensor.shape


def test_a_header_that_upsets_pythons_tokenizer(files, refusal):
    header = b"\xff'descr': '<f4', 'fortran_order': True\n 'shape': (3, 2)\xff".ljust(114) + b"\n\0\0\0"
    damaged = files.write("a.npy", b"\x93NUMPY\1\0v\0" + header)
    assert "corrupted" in refusal(damaged, damaged)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edits=st.lists(EDITS, min_size=1, max_size=2), cut=st.none() | st.floats(0, 1))
def test_a_damaged_log_passes_only_with_every_loss_intact(files, records, log_kind, edits, cut):
    whole = files.log(log_kind, "a", records)
    data = whole.read_bytes()
    for place, removed, added in edits if cut is None else [(cut, len(data), b"")]:
        at = int(place * len(data))
        data = data[:at] + added + data[at + removed :]
    with contextlib.suppress(AlignError):
        a, b = open_pair(whole, files.write("b", data))
        if diff_dumps(a, b).passed:
            for name, term in (("loss", "loss"), ("mtp_loss", "mtp_1_loss")):
                found = [tensor for key, tensor in b.tensors.items() if key.name == name]
                for tensor, record in zip(found, records, strict=True):
                    assert tensor.read() == pytest.approx(record[term], abs=1e-3 + tensor.resolution)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_that_straddle_blocks(files, diff, refusal, records, monkeypatch, ending, encoding):
    monkeypatch.setattr("alignment.dump.readers.text.BLOCK_BYTES", 37)
    a = files.log("megatron", "a", records)
    text = ("é\n" + a.read_text()).replace("\n", ending)
    assert diff(a, files.write("b", text.encode(encoding)))["compared"] == 9
    assert "line 4:" in refusal(a, files.write("b", text.replace("8.012", "8.x12").encode(encoding)))
