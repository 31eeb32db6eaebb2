"""Every file of a directory is compared or listed, and one that could change the answer keeps it from being 0."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from alignment import assert_aligned
from alignment.errors import AlignError

X = np.arange(1, 17, dtype=np.float32).reshape(4, 4)
CRASH = "Traceback (most recent call last):\nRuntimeError: out of memory\n"


@pytest.fixture
def checkpoints(files):
    for side in "ab":
        save_file({"w": X}, files.path(f"{side}/model.safetensors"))
        for name in ("config.json", "tokenizer.json", "merges.txt", "README.md", "training_args.bin", ".git/HEAD"):
            files.write(f"{side}/{name}", f"of {side}")
    return files.path("a"), files.path("b")


def test_a_checkpoint_with_its_usual_files_passes(diff, checkpoints):
    result = diff(*checkpoints)
    assert (result["verdict"], result["sides"]["B"]["files"]) == ("bitwise", [f"{checkpoints[1]}/model.safetensors"])
    for name in ("config.json", "tokenizer.json", "merges.txt", "README.md", "training_args.bin", ".git"):
        assert name in result["not_compared"][-1] + result["not_compared"][-2]


@pytest.mark.parametrize("name", ["mtp.safetensors", "deep/down/extra", ".hidden.safetensors"])
def test_other_tensors_beside_a_checkpoint_are_compared(files, diff, checkpoints, name):
    save_file({"m": X}, files.path(f"a/{name}"))
    assert "only A" in diff(*checkpoints)["error"]
    assert diff(*checkpoints, "--ignore", name)["status"] == 0
    save_file({"m": -X}, files.path(f"b/{name}"))
    assert diff(*checkpoints)["status"] == 1


@pytest.mark.parametrize(
    "name", ["logits.pt", "logits.bin", "logits.txt", "out/[1] x.h5", "metrics.json", "losses.yaml", "values.log"]
)
def test_a_file_that_cannot_be_read_is_named(files, diff, follow, checkpoints, name):
    files.write(f"a/{name}", "1.5 2.5\n")
    files.write(f"b/{name}", "1.5 -2.5\n")
    assert name in diff(*checkpoints)["error"]
    result = follow(*checkpoints)
    assert (result["status"], name in "".join(result["not_compared"])) == (0, True)
    save_file({"w": -X}, files.path("b/model.safetensors"))
    assert diff(*checkpoints)["status"] == 1


def test_an_unknown_file_with_the_same_bytes_hides_nothing(files, diff, checkpoints):
    for side in "ab":
        files.write(f"{side}/data.h5", b"\x89HDF")
    assert diff(*checkpoints)["status"] == 0


def test_a_broken_link_is_named(files, follow, checkpoints):
    files.path("b/logits.npy").symlink_to("gone")
    assert follow(*checkpoints)["status"] == 0


def test_logs_and_arrays_are_compared_together(files, diff, follow, records):
    def compare(grads, records_b):
        for side, array, rows in (("a", X, records), ("b", grads, records_b)):
            np.save(files.path(f"{side}/grads.npy"), array)
            files.log("megatron", f"{side}/train.log", rows, planned=3)
        return files.path("a"), files.path("b")

    result = diff(*compare(X, records))
    assert (result["status"], len(result["sides"]["A"]["files"])) == (0, 2)
    assert diff(*compare(-X, records))["status"] == 1
    assert diff(*compare(X, records[::-1]))["status"] == 1
    assert diff(*compare(-X, records[:2]))["status"] == 1
    assert follow(*compare(X, records[:2]))["status"] == 0
    files.path("b/train.log").unlink()
    assert follow(files.path("a"), files.path("b"))["status"] == 0


def test_anchors_and_the_numbers_printed_beside_them(files, diff, follow, records):
    def log(name, kind, rows, planned=None):
        return files.write(name, files.anchors([3, 2, 1]) + files.log(kind, name, rows, planned).read_text())

    a = log("a", "swift console", records)
    assert diff(a, log("b", "paddleformers", records), "--gate", "bitwise")["status"] == 0
    assert diff(a, log("b", "paddleformers", [*records[:2], records[2] | {"grad_norm": float("nan")}]))["status"] == 1
    assert diff(a, log("b", "paddleformers", {1: records[0], 3: records[2]}), "--ignore", "printed")["status"] == 0
    assert follow(a, log("b", "paddleformers", {1: records[0], 3: records[2]}))["status"] == 0


def test_all_loss_files_of_a_directory_are_read(files, diff, follow, records):
    for side in "ab":
        files.log("loss.json", f"{side}/loss.json", [{"loss": record["loss"]} for record in records])
        files.log("swift", f"{side}/logging.jsonl", records)
        files.log("events", f"{side}/runs/events.out.tfevents.1.host", records)
        files.log("trainer_state", f"{side}/checkpoint-2/trainer_state.json", records[:2], planned=3)
        files.write(f"{side}/train_results.json", json.dumps({"train_runtime": ord(side)}))
    a, b = files.path("a"), files.path("b")
    assert diff(a, b, "--gate", "bitwise")["status"] == 0
    files.log("megatron", "b/train.log", [record | {"z_loss": float("nan")} for record in records])
    assert diff(a, b)["status"] == 1
    files.log("megatron", "b/train.log", records[::-1])
    assert "are these two runs?" in diff(a, b)["error"]
    assert follow(a, b)["status"] == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("slurm-2.out", CRASH),
        ("slurm-2.out", ""),
        ("slurm-1.err", "slurmstepd: error: *** JOB 1 CANCELLED DUE TO TIME LIMIT ***\n"),
        ("retry.txt", "loading\nValueError: no such data set\n"),
        ("workerlog.3", "Segmentation fault\n"),
        ("attempt_1/0/stdout.log", "loading\n"),
        ("other.log", "step 1 loss 2.5\n"),
        ("slurm-2.out", None),
    ],
)
def test_an_older_log_does_not_cover_for_a_newer_one(files, diff, follow, records, name, text):
    whole = files.log("megatron", "whole.log", records)
    older = files.log("megatron", "jobs/slurm-1.out", records)
    files.write("jobs/workerlog.1", "building the model\n")
    assert diff(whole, older.parent)["status"] == 0
    files.log("megatron", f"jobs/{name}", records[:2], 3) if text is None else files.write(f"jobs/{name}", text)
    result = diff(whole, older.parent)
    assert (result["status"], name in result["error"], str(older) in result["sides"]["B"]["files"]) == (2, True, True)
    assert follow(whole, older.parent)["status"] == 0


def test_a_log_that_was_written_much_later(files, follow, records):
    older = files.log("megatron", "jobs/monday.log", records)
    files.write("jobs/friday.log", "loading\n")
    os.utime(older, (0, 0))
    assert follow(files.log("megatron", "whole.log", records), older.parent)["status"] == 0


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_file_is_not_compared_with_itself(files, refusal, follow, records, link):
    log = files.log("megatron", "a.log", records)
    link(log, files.path("b.log"))
    assert "the same file" in refusal(log, log)
    assert "the same file" in refusal(log, files.path("b.log"))
    with pytest.raises(AlignError, match="the same file"):
        assert_aligned(log, files.path("b.log"))
    for side in "ab":
        np.save(files.path(f"{side}/own.npy"), X)
    np.save(files.path("a/shared.npy"), X)
    link(files.path("a/shared.npy"), files.path("b/shared.npy"))
    assert "the same directory" in refusal(files.path("a"), files.path("a/../a"))
    assert "the same file" in refusal(files.path("a"), files.path("a/own.npy"))
    assert follow(files.path("a"), files.path("b"))["compared"] == 1


def test_dumps_whose_files_are_the_same_files(files, diff, refusal):
    dump, layers = files.dump("side/dump", [1]), files.padiff("layers", [X])
    assert "the same file" in refusal(dump.parent, dump)
    for original in (dump, layers):
        linked = shutil.copytree(original, files.path(f"linked-{original.name}"), copy_function=os.link)
        assert "the same file" in refusal(original, linked, "--ignore", "*.*")
        assert diff(original, shutil.copytree(original, files.path(f"copied-{original.name}")))["status"] == 0


def test_a_run_whose_dumps_were_pruned(files, cli, diff, refusal, records):
    run = files.write("runs/case/first/.align-run", "").parent
    for side in ("torch", "paddle"):
        files.dump(f"runs/case/first/{side}/dump", [1])
        files.write(f"runs/case/first/{side}/job.json", json.dumps({"side": side, "backend": side, "run": "1"}))
        files.write(f"runs/case/first/{side}/logs/rank0.log", files.anchors([1]))
    assert diff(run / "torch", run / "paddle")["verdict"] == "bitwise"
    assert cli("prune", files.path("runs"), "--keep", 0, "--dumps-only").status == 0
    assert "dumps are gone" in refusal(run / "torch", run / "paddle")
    assert "dumps are gone" in refusal(run, shutil.copytree(run, files.path("copy")))
    assert "dumps are gone" in refusal(*(shutil.copytree(run / s, files.path(s)) for s in ("torch", "paddle")))


def test_arrays_and_logs_beside_a_dump(files, diff, follow, records):
    a, b = (files.dump(side, [1]) for side in "ab")
    np.save(a / "logits.npy", X)
    np.save(b / "logits.npy", -X)
    assert diff(a, b)["status"] == 1
    np.save(b / "logits.npy", X)
    assert diff(a, b)["status"] == 0
    files.log("megatron", "b/train.log", records)
    assert follow(a, b)["status"] == 0


def test_the_parameters_of_a_padiff_dump_are_not_passed_over(files, follow):
    a, b = (files.padiff(side, [X]) for side in "ab")
    for side, weight in (("a", X), ("b", -X)):
        np.save(files.path(f"{side}/step_0/rank_0/params/w.npy"), weight)
        files.write(f"{side}/step_0/rank_0/params.json", json.dumps({"tree": {"weights": {"w": "/x/params/w.npy"}}}))
    assert follow(a, b)["status"] == 0


def test_the_python_interface_gives_the_same_verdict_and_takes_the_same_advice(files, cli):
    for side in "ab":
        np.save(files.path(f"{side}/own.npy"), X)
        files.path(f"{side}/state.bin").write_bytes(b"\x01" + side.encode() * 40)
    a, b = (files.path(f"{side}/own.npy").parent for side in "ab")
    with pytest.raises(AlignError, match=r"--ignore state\.bin"):
        assert_aligned(a, b)
    printed = cli("diff", a, b, "--ignore", "state.bin", "--json").json
    returned = assert_aligned(a, b, ignore="state.bin").model_dump(mode="json")
    assert all(
        printed[name] == returned[name] for name in ("verdict", "passed", "compared", "not_compared", "untested")
    )
