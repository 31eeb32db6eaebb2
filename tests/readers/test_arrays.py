import collections
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from alignment.dump.model import slabs
from alignment.dump.readers import open_any

X = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
ODD = {
    "fortran": np.asfortranarray(X),
    "big_endian": X.astype(">f4"),
    "both": np.asfortranarray(X.astype(">i8")),
    "scalar": np.asarray(2.5, ">f8"),
    "empty": np.zeros((0, 3), np.float32, order="F"),
    "flags": X > 7,
    "bfloat16": X.astype(ml_dtypes.bfloat16),
}


def write_folder(path, arrays):
    for name, array in arrays.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(path / f"{name}.npy", array)


def write_safetensors(path, arrays):
    plain = {name: array.astype(array.dtype.newbyteorder("="), order="C") for name, array in arrays.items()}
    save_file(plain, path)


WRITERS = {
    "folder": write_folder,
    "stored.npz": lambda path, arrays: np.savez(path, **arrays),
    "compressed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "safetensors": write_safetensors,
}


@pytest.mark.parametrize("name", WRITERS)
def test_layout_and_byte_order_do_not_matter(files, diff, name):
    write_safetensors(files.path("reference"), ODD)
    WRITERS[name](files.path(name), ODD)
    result = diff(files.path("reference"), files.path(name))
    assert (result["verdict"], result["compared"], result["evidence"]) == ("bitwise", len(ODD), "tensors")
    for key, tensor in open_any(files.path(name)).tensors.items():
        for slab in reversed(list(slabs(tensor.shape, 7))):
            np.testing.assert_array_equal(tensor.read(slab), ODD[key.name][slab].astype(np.float64))


def test_equal_bytes_in_another_layout_diverge(files, diff):
    assert diff(files.arrays("a.npz", x=X[0, :, :4]), files.arrays("b.npz", x=X[0, :, :4].copy().T))["status"] == 1


@pytest.mark.parametrize("name", WRITERS)
def test_a_large_array_is_read_in_slabs(files, name):
    WRITERS[name](files.path(name), {"x": np.zeros((2048, 2048), np.float32)})
    tracemalloc.start()
    (tensor,) = open_any(files.path(name)).tensors.values()
    assert not any(tensor.read(slab).any() for slab in slabs(tensor.shape, 1 << 16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.size


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kept", [3, 20, -1])
def test_a_truncated_file(files, refusal, name, kept):
    path = files.path(name)
    WRITERS[name](path, {"x": X})
    file = path / "x.npy" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[:kept])
    assert f"{file}: " in refusal(path, path)
    assert "truncated" in refusal(path, path)


def test_a_second_array_in_one_npy_file_is_not_overlooked(files, refusal):
    with files.path("a.npy").open("wb") as file:
        np.save(file, X)
        np.save(file, X)
    assert "trailing bytes" in refusal(files.path("a.npy"), files.path("a.npy"))


def test_two_npy_files_compare_whatever_they_are_called(files, diff):
    assert diff(files.pickled("torch.npy", X), files.pickled("paddle.npy", X))["verdict"] == "bitwise"


def test_a_folder_is_in_natural_order(files):
    write_folder(files.path("a"), dict.fromkeys(["layer10/out", "layer2/out"], X))
    assert [key.name for key in open_any(files.path("a")).tensors] == ["layer2/out", "layer10/out"]


def test_inputs_that_give_nothing_to_compare(files, refusal):
    a = files.arrays("a.npz", x=X, y=X)
    files.path("empty").mkdir()
    files.write("notes/readme.md", "hello")
    files.dump("run/torch/dump", [1])
    assert "no tensor in common" in refusal(a, files.arrays("b.npz", z=X))
    assert "only A" in refusal(a, files.arrays("b.npz", x=X))
    assert "holds no arrays" in refusal(a, files.arrays("b.npz"))
    assert "complex64" in refusal(a, files.arrays("b.npz", x=X * 1j))
    assert "the directory is empty" in refusal(a, files.path("empty"))
    assert "the file is empty" in refusal(a, files.write("blank", ""))
    assert "No such file" in refusal(a, files.path("absent"))
    assert "holds nothing that align reads" in refusal(a, files.path("notes"))
    assert "holds dumps, but is not one" in refusal(files.path("run"), files.path("run"))
    assert "nothing in common" in refusal(a, files.write("log", files.anchors([1])))


def test_a_sharded_checkpoint(files, diff, refusal):
    for name in "xy":
        save_file({name: X}, files.path(f"a/{name}.safetensors"))
    weight_map = {name: f"{name}.safetensors" for name in "xy"}
    files.write("a/model.safetensors.index.json", json.dumps({"weight_map": weight_map}))
    save_file({"x": X, "y": X}, files.path("b/model.safetensors"))
    assert diff(files.path("a"), files.path("b"))["verdict"] == "bitwise"
    assert diff(files.path("a"), files.path("b/model.safetensors"))["verdict"] == "bitwise"
    files.write("a/model.safetensors.index.json", json.dumps({"weight_map": weight_map | {"z": "x.safetensors"}}))
    assert "lists z, which no shard holds" in refusal(files.path("a"), files.path("b"))


def test_a_pickle_needs_the_flag_and_may_hold_only_arrays(files, diff, refusal):
    a = files.pickled("a.npy", {"logits": ODD["both"], "step": {"loss": np.float32(2)}})
    assert "--allow-pickle" in refusal(a, a)
    b = files.arrays("b.npz", **{"logits": X.astype(np.int64), "step/loss": np.float32(2)})
    assert diff(a, b, "--allow-pickle")["verdict"] == "bitwise"
    other = files.pickled("c.npy", {"logits": collections.Counter()})
    assert "refers to collections.Counter" in refusal(a, other, "--allow-pickle")


def test_padiff_dumps_pair_by_route_wherever_they_were_written(files, diff):
    a, b = files.padiff("a", [X, X], "TorchNet"), files.padiff("b", [X, X], "PaddleNet")
    assert diff(a, b, "--steps", 2)["verdict"] == "bitwise"
    assert [key[2:] for key in open_any(a / "step_0" / "rank_0" / "report.json").tensors] == [
        *(("output", name) for name in ("model.linear", "model.linear#2", "model")),
        *(("input_grad", name) for name in ("model.linear#2", "model.linear")),
    ]


def test_padiff_holds_paddles_bfloat16_as_bits(files):
    dump = open_any(files.padiff("a", [ODD["bfloat16"].view(np.uint16)], dtype="paddle.bfloat16"))
    np.testing.assert_array_equal(next(iter(dump.tensors.values())).read(), X)


def test_a_copied_padiff_dump_never_reads_the_originals_files(files, refusal):
    a, b = files.padiff("a", [X]), files.padiff("b", [X])
    report = b / "step_0/rank_0/report.json"
    report.write_text(report.read_text().replace("/elsewhere/b", str(a)))
    (report.parent / "tensors/tensor_0.npy").unlink()
    assert "tensors/tensor_0.npy is missing" in refusal(a, b)
