"""The files of torch.save and paddle.save, and arrays whose type is in doubt."""

import collections
import io
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
import types
import zipfile
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from alignment.dump.readers import open_any
from alignment.errors import AlignError
from alignment.launch.setup import Environment

X = np.random.default_rng(0).standard_normal((6, 8)).astype(np.float32)
BITS = X.astype(ml_dtypes.bfloat16).view(np.uint16)

TORCH, UTILS = types.ModuleType("torch"), types.ModuleType("torch._utils")
for module, name in ((TORCH, "FloatStorage"), (TORCH, "BFloat16Storage"), (UTILS, "_rebuild_tensor_v2")):
    setattr(module, name, type(name, (), {"__module__": module.__name__}))


class View:
    """Pickles as a tensor of torch does."""

    def __init__(self, storage, start, shape, strides):
        self.arguments = (storage, start, shape, strides, False, collections.OrderedDict())

    def __reduce__(self):
        return UTILS._rebuild_tensor_v2, self.arguments


def torch_save(path, content, old=False):
    storages, data = {}, io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, np.ndarray):
                storages[str(value.dtype)] = value
                kind = TORCH.FloatStorage if value.dtype == np.float32 else TORCH.BFloat16Storage
                return ("storage", kind, str(value.dtype), "cpu", value.size, *[None] * old)
            return None

    with mock.patch.dict(sys.modules, {"torch": TORCH, "torch._utils": UTILS}):
        Pickler(data, 2).dump(content)
    if old:
        head = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
        elements = b"".join(each.size.to_bytes(8, "little") + each.tobytes() for each in storages.values())
        path.write_bytes(head + data.getvalue() + pickle.dumps(list(storages), 2) + elements)
        return path
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), data.getvalue())
        for key, storage in storages.items():
            archive.writestr(zipfile.ZipInfo(f"archive/data/{key}"), storage.tobytes())
    return path


VIEWS = {
    "model": collections.OrderedDict(whole=View(X, 0, (6, 8), (8, 1)), transposed=View(X, 0, (8, 6), (1, 8))),
    "parts": [View(X, 10, (2, 5), (16, 1)), View(X, 8, (3, 8), (0, 1)), View(X, 19, (), ())],
    "bf16": View(BITS, 0, (6, 8), (8, 1)),
    "step": 3,
}
EXPECTED = {"model/whole": X, "model/transposed": X.T, "parts/0": X[1:5:2, 2:7], "parts/1": np.tile(X[1], (3, 1))}
EXPECTED |= {"parts/2": X[2, 3], "bf16": BITS.view(ml_dtypes.bfloat16), "step": 3}


@pytest.mark.parametrize("old", [False, True])
def test_views_of_one_storage_in_a_nested_state_dict(files, diff, refusal, old):
    saved = torch_save(files.path("a.pt"), VIEWS, old)
    result = diff(saved, files.arrays("b.npz", **EXPECTED))
    assert (result["verdict"], result["compared"]) == ("bitwise", len(EXPECTED))
    assert diff(saved, files.arrays("b.npz", **EXPECTED | {"parts/0": X[1:3, 2:7]}))["differing"] == 1
    assert "truncated" in refusal(saved, files.write("cut.pt", saved.read_bytes()[:-30]))
    assert "does not fit" in refusal(saved, torch_save(files.path("b.pt"), View(X, 1, (6, 8), (8, 1)), old))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_paddles_state_dict(files, diff, protocol):
    large = np.asfortranarray(np.tile(X, (40, 40)))
    content = {"w": large, "bf16": BITS, "StructuredToParameterName@@": {"w": "linear_0.w_0"}}
    saved = files.write("a.pdparams", pickle.dumps(content, protocol))
    assert diff(saved, files.arrays("b.npz", w=large, bf16=BITS.view(ml_dtypes.bfloat16)))["verdict"] == "bitwise"
    assert diff(saved, files.arrays("b.npz", w=-large, bf16=BITS.view(ml_dtypes.bfloat16)))["differing"] == 1


def test_large_arrays_of_a_pickle_stay_on_disk(files):
    saved = files.write("a.pdparams", pickle.dumps({name: np.ones(1 << 20) for name in "xy"}, 4))
    tracemalloc.start()
    tensors = open_any(saved).tensors.values()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 1 << 23, [tensor.read().sum() for tensor in tensors]) == (True, [1 << 20] * 2)


def test_files_of_a_directory_pair_whatever_their_suffix(files, diff):
    torch_save(files.path("a/logits.pt"), View(X, 0, (6, 8), (8, 1)))
    np.save(files.path("b/logits.npy"), -X)
    assert diff(files.path("a"), files.path("b"))["findings"][0]["tensor"] == "logits"


@pytest.mark.parametrize("call", ["os.mkdir", "eval"])
def test_nothing_that_a_pickle_names_is_run(files, diff, call):
    mark = str(files.path("mark"))

    class Call:
        def __reduce__(self):
            return (os.mkdir, (mark,)) if call == "os.mkdir" else (eval, (f"open({mark!r}, 'w')",))

    a = files.write("a.pdparams", pickle.dumps({"w": X, "extra": Call()}))
    assert diff(a, torch_save(files.path("b.pt"), {"w": View(X, 0, (6, 8), (8, 1))}))["status"] == 2
    assert not files.path("mark").exists()


def test_a_pickle_that_refers_to_itself(files, refusal):
    content = {"w": X}
    content["again"] = content
    assert "64 levels" in refusal(*(files.write(name, pickle.dumps(content)) for name in "ab"))


@pytest.mark.parametrize("kind", ["zip", "old", "paddle"])
@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.floats(0, 1, exclude_max=True), byte=st.none() | st.binary(min_size=1, max_size=1))
def test_a_damaged_file_gives_values_or_a_message(files, kind, place, byte):
    whole = files.path("a.pt")
    whole.write_bytes(pickle.dumps({"w": X[:1]}, 4)) if kind == "paddle" else torch_save(whole, VIEWS, kind == "old")
    data = whole.read_bytes()
    at = int(place * len(data))
    try:
        tensors = open_any(files.write("b.pt", data[:at] + (byte + data[at + 1 :] if byte else b""))).tensors
        assert all(tensor.read().shape == tensor.shape for tensor in tensors.values())
    except AlignError:
        return
    assert byte, "a truncated file was read"


def with_e8m0(files, name, weight, scale):
    header = {"w": {"dtype": "F32", "shape": [6, 8], "data_offsets": [0, 192]}}
    header["scale"] = {"dtype": "F8_E8M0", "shape": [2], "data_offsets": [192, 194]}
    text = json.dumps(header).encode()
    return files.write(name, len(text).to_bytes(8, "little") + text + weight.tobytes() + bytes([scale] * 2))


ODD_ENTRIES = {
    "e8m0": with_e8m0,
    "strings": lambda files, name, w, n: files.arrays(f"{name}.npz", w=w, scale=np.array([str(n)])),
    "objects": lambda files, name, w, n: files.arrays(f"{name}.npz", w=w, scale=np.array([str(n)], object)),
    "complex": lambda files, name, w, n: files.arrays(f"{name}.npz", w=w, scale=np.array([n * 1j])),
    "text": lambda files, name, w, n: files.write(name, pickle.dumps({"w": w, "scale": str(n)})),
    "namespace": lambda files, name, w, n: files.write(
        name, pickle.dumps({"w": w, "scale": types.SimpleNamespace(n=n)})
    ),
}


@pytest.mark.parametrize("kind", ODD_ENTRIES)
def test_an_entry_that_is_not_numbers_is_named_and_the_rest_compared(files, diff, follow, kind):
    write = ODD_ENTRIES[kind]
    a = write(files, "a", X, 127)
    result = diff(a, write(files, "b", X, 127))
    assert (result["status"], result["compared"], "scale" in result["not_compared"][0]) == (0, 1, True)
    assert diff(a, write(files, "b", -X, 127))["status"] == 1
    assert follow(a, write(files, "b", X, 128))["status"] == 0


def test_equal_bytes_that_are_nan_do_not_pass(files, refusal):
    assert "scale" in refusal(*(with_e8m0(files, name, X, 0xFF) for name in "ab"))


def test_uint16_may_be_paddles_bfloat16(files, diff, refusal):
    def pair(a, b):
        return files.pickled("a.npy", a), files.pickled("b.npy", b)

    nudged, spoilt = BITS.copy(), np.full(3, 0x7FC0, np.uint16)
    nudged[0, 0] += 1
    for arrays, status in (((BITS, nudged), 0), ((X, BITS), 0), ((BITS, BITS ^ 0x8000), 1), ((spoilt, spoilt), 1)):
        assert "--uint16 bfloat16" in refusal(*pair(*arrays))
        assert diff(*pair(*arrays), "--uint16", "bfloat16")["status"] == status
    assert diff(*pair(BITS, nudged), "--uint16", "integer")["status"] == 1
    assert diff(*pair(BITS, BITS))["verdict"] == "bitwise"  # whichever it is


TORCH_SCRIPT = """
import numpy, torch
from torch.utils.tensorboard import SummaryWriter
x = torch.arange(48.0).reshape(6, 8)
state = {"t": x.T, "part": x[1:5:2, 2:7], "p": torch.nn.Parameter(x), "bf16": x.bfloat16()}
state["f8"] = x.to(torch.float8_e5m2)
torch.save({"model": state}, "new")
torch.save({"model": {k: v.float() for k, v in state.items()}}, "old", _use_new_zipfile_serialization=False)
numpy.savez("expected", **{f"model/{k}": v.detach().float().numpy() for k, v in state.items()})
with SummaryWriter("events") as writer:
    writer.add_text("lr", "0.1")
    for step in range(1, 201):
        writer.add_scalar("lm loss", step / 7, step, new_style=step % 2 == 0)
"""
PADDLE_SCRIPT = """
import numpy, paddle
state = paddle.nn.Linear(300, 200).state_dict()
state["bf16"] = state["weight"].astype("bfloat16")
paddle.save(state, "flat")
paddle.save({"model": state}, "nested")
values = {k: v.astype("float32").numpy() for k, v in state.items()}
numpy.savez("flat", **values)
numpy.savez("nested", **{f"model/{k}": v for k, v in values.items()})
"""


def run_in(side, script, folder):
    subprocess.run([Environment(side).python, "-c", script], cwd=folder, check=True, capture_output=True)


@pytest.mark.stack
def test_what_torch_really_writes(files, diff):
    run_in("torch", TORCH_SCRIPT, files.root)
    for name in ("new", "old"):
        result = diff(files.path(name), files.path("expected.npz"))
        assert (result["status"], result["compared"], result["max_error"]) == (0, 5, 0)
    result = diff(files.path("events"), files.log("raw", "raw", [{"loss": step / 7} for step in range(1, 201)]))
    assert (result["status"], result["compared"]) == (0, 200)


@pytest.mark.stack
def test_what_paddle_really_writes(files, diff):
    run_in("paddle", PADDLE_SCRIPT, files.root)
    for name in ("flat", "nested"):
        result = diff(files.path(name), files.path(f"{name}.npz"))
        assert (result["status"], result["compared"], result["max_error"]) == (0, 3, 0)


ATTACHED_SCRIPT = """
import torch
for name, sign, axis in (("a", 1, 0), ("same", 1, 1), ("negated", -1, 0)):
    state = {"parameter": torch.nn.Parameter(torch.ones(3)), "tensor": torch.ones(3)}
    for each in state.values():
        each.main_grad, each.partition_dim = sign * torch.arange(3.0), axis
    torch.save(state, name)
"""


@pytest.mark.stack
def test_a_tensor_attached_to_a_tensor_is_compared(files, diff):
    run_in("torch", ATTACHED_SCRIPT, files.root)
    result = diff(files.path("a"), files.path("same"))
    assert (result["status"], result["compared"]) == (0, 4)
    assert diff(files.path("a"), files.path("negated"))["differing"] == 2
