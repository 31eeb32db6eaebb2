"""Hand-written loops on Torch and Paddle, under `align capture` and under the Python interface."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import alignment
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump

HERE = Path(__file__).parent
pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    (folder / "names.json").write_text(
        json.dumps({"format": "align-names", "version": 1, "rename": [["blend", "mix"]]})
    )
    return folder


@pytest.fixture(scope="module")
def torch_loop(pythons):
    return [pythons["torch"], HERE / "loop_torch.py"]


@pytest.fixture(scope="module")
def paddle_loop(pythons):
    return [pythons["paddle"], HERE / "loop_paddle.py"]


@pytest.fixture(scope="module")
def clean(captured, folder, torch_loop):
    return captured(folder / "clean", torch_loop)


def test_two_frameworks_align_whatever_their_layout_and_gradient_scale(captured, folder, paddle_loop, clean):
    paddle = captured(folder / "paddle", paddle_loop, "--names", "names.json")
    assert alignment.assert_aligned(clean.path, paddle.path).compared == len(clean.tensors)
    assert {key.micro for key in clean.tensors} == {None, 0, 1}  # evaluation is no microbatch
    assert Key(3, 1, "input_grad", "mix#2") in clean.tensors
    assert list(clean.losses) == [1, 2, 3]


def test_data_parallel_ranks_are_merged_and_match_one_process(captured, folder, torch_loop, clean):
    command = ["sh", "-c", '"$@" rank 0 & "$@" rank 1 && wait $!', "sh", *torch_loop]
    both = captured(folder / "ranks", command, GLOO_SOCKET_IFNAME="lo")
    assert alignment.assert_aligned(clean.path, both.path).compared == len(clean.tensors)
    assert [both.tensors[Key(1, micro, "output_grad", "loss")].read() for micro in (0, 1)] == [0.5, 0.5]


def test_a_loss_written_by_hand_aligns_with_cross_entropy_and_hides_no_fault(captured, folder, torch_loop, clean):
    result = alignment.assert_aligned(clean.path, captured(folder / "hand", [*torch_loop, "by_hand"]).path)
    assert any("calls no known cross-entropy" in part for part in result.not_compared)
    faulty = captured(folder / "hand_fault", [*torch_loop, "by_hand", "fault"], "--isolate", clean.path)
    with pytest.raises(AssertionError, match="1 origin"):
        alignment.assert_aligned(clean.path, faulty.path)


def test_a_name_map_that_gives_two_tensors_one_name_is_refused(capture, tmp_path, torch_loop):
    (tmp_path / "one.json").write_text(json.dumps({"format": "align-names", "version": 1, "rename": [["mix", "head"]]}))
    done = capture(tmp_path / "dump", torch_loop, "--names", "one.json")
    assert done.returncode == 2 and "both mix.weight and head.weight the name head.weight" in done.stderr


def test_a_paddle_pipeline_is_found_and_loses_its_stage_numbers(captured, folder, paddle_loop, clean):
    staged = captured(folder / "staged", [*paddle_loop, "pipeline"], "--exclude", "[01]")
    assert alignment.assert_aligned(clean.path, staged.path).compared == len(clean.tensors)


def test_lifted_loops_agree_to_double_precision(captured, folder, torch_loop, paddle_loop):
    torch = captured(folder / "torch64", torch_loop, "--lift")
    paddle = captured(folder / "paddle64", paddle_loop, "--lift", "--names", "names.json")
    result = alignment.assert_aligned(torch.path, paddle.path)
    assert (result.precision, result.max_error < 1e-13) == ("lifted", True)


def test_isolation_keeps_a_fault_from_spreading(captured, folder, torch_loop, clean):
    faulty = captured(folder / "fault", [*torch_loop, "fault"], "--isolate", clean.path)
    differing = {key.name for key, tensor in clean.tensors.items() if tensor.digest != faulty.tensors[key].digest}
    assert "mix#2" in differing
    assert not {"head", "head.weight", "embed.weight"} & differing
    with pytest.raises(AssertionError, match="DIVERGED"):
        alignment.assert_aligned(clean.path, faulty.path)


def test_filters_and_gradients_before_clipping(captured, folder, torch_loop, clean):
    flags = ["--steps", "1", "--last-step", "2", "--include", "*.weight", "--exclude", "embed*", "--digests-only"]
    dump = captured(folder / "filtered", [*torch_loop, "clipped"], *flags, "--ranks", "0")
    assert {key.kind for key in dump.tensors if key.step > 1} == {"loss", "optimizer"}
    norm, factor = (
        dump.tensors[Key(2, None, "optimizer", f"rank0.optimizer.{name}")].read()
        for name in ("grad_norm", "clip_factor")
    )
    assert (
        factor == pytest.approx(1e-3 / (norm + 1e-6), rel=1e-6)
        and dump.settings["rank0.optimizer"]["clip_grad"] == 1e-3
    )
    assert dump.steps == [1, 2]
    grads = {key.name: tensor for key, tensor in dump.tensors.items() if key.kind == "grad"}
    assert set(grads) == {"rank0.mix.weight", "rank0.head.weight"}
    assert not grads["rank0.mix.weight"].has_values
    assert grads["rank0.mix.weight"].digest == clean.tensors[Key(1, None, "grad", "mix.weight")].digest
    with pytest.raises(alignment.AlignError, match="no tensor in common"):
        alignment.assert_aligned(clean.path, dump.path)


@pytest.mark.parametrize(
    ("mishap", "flags", "cause"),
    [
        ("fails", [], "status 3"),
        ("idle", [], "no optimizer stepped"),
        ("unfinished", [], "step 2 began and was never finished"),
        ("bf16", ["--lift"], "lifting needs a float32 recipe"),
        ("none", ["--last-step", "4"], "training ended after step 3"),
        ("raises | cat", [], "the disk is full"),
        ("killed | cat", [], "rank 0 did not finish"),
    ],
)
def test_a_run_that_went_wrong_leaves_no_complete_dump(capture, tmp_path, torch_loop, mishap, flags, cause):
    done = capture(tmp_path / "dump", ["sh", "-c", f'"$@" {mishap}', "sh", *torch_loop], *flags)
    assert done.returncode == 2
    assert cause in done.stderr.rpartition("align: ")[2]
    assert not list(tmp_path.rglob("manifest*"))


def test_the_python_interface_needs_only_a_link(pythons, folder, tmp_path):
    (tmp_path / "alignment").symlink_to(Path(alignment.__file__).parent)
    for name, python in pythons.items():
        script = f"""
import sys, alignment, loop_{name} as loop
model = loop.Model()
with alignment.capture_model(model, "{name}", steps=[1, 3], names=[sys.argv[1]]) as capture:
    loop.train(model, capture.record)
loop.train(model)
assert "pydantic" not in sys.modules
"""
        variables = {"PYTHONPATH": str(HERE), "PYTHONDONTWRITEBYTECODE": "1", "CUDA_VISIBLE_DEVICES": ""}
        command = [python, "-c", script, folder / "names.json"]
        subprocess.run(command, cwd=tmp_path, env={**os.environ, **variables}, check=True)
    alignment.assert_aligned(tmp_path / "torch", tmp_path / "paddle")
    assert Key(3, 1, "output_grad", "logits") in open_dump(tmp_path / "paddle").tensors


def test_buffers_that_change_are_named(pythons, tmp_path):
    script = """
import alignment, torch, loop_torch as loop
for side in "ab":
    model = loop.Model()
    model.register_buffer("constant", torch.ones(2))
    model.mix = torch.nn.Sequential(torch.nn.BatchNorm1d(5), model.mix)
    with alignment.capture_model(model, side):
        loop.train(model)
"""
    (tmp_path / "alignment").symlink_to(Path(alignment.__file__).parent)
    variables = {"PYTHONPATH": str(HERE), "PYTHONDONTWRITEBYTECODE": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([pythons["torch"], "-c", script], cwd=tmp_path, env={**os.environ, **variables}, check=True)
    notes = alignment.assert_aligned(tmp_path / "a", tmp_path / "b").notes
    assert any(note.endswith("not compared: mix.0.running_mean, mix.0.running_var") for note in notes)
