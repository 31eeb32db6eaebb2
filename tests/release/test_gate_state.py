import math
import os
import shutil
from types import SimpleNamespace

import pytest

from alignment import locations
from alignment.launch import setup
from alignment.launch.pins import installed
from alignment.launch.pins.state import gate_state
from alignment.launch.setup import Environment
from alignment.result import Side


@pytest.fixture(autouse=True)
def checkout(tmp_path, git, monkeypatch):
    root = tmp_path / "checkout"
    (root / "baselines").mkdir(parents=True)
    (root / "build.sh").touch()
    git(root, "init", "-q")
    git(root, "add", ".")
    git(root, "commit", "-qm", "first")
    monkeypatch.setattr(locations, "PACKAGE", root / "alignment")
    return root


def package(framework="torch", module="mcore_bridge"):
    return Environment(framework).site_packages / module


def sides(version="1.0", location=None):
    torch = {"mcore-bridge": {"version": version, "location": str(location or package())}}
    paddle = {"paddlepaddle": {"version": "1.0", "location": str(package("paddle", "paddlepaddle"))}}
    return {
        "torch": Side(backend="megatron", info={"packages": torch}),
        "paddle": Side(backend="paddle", info={"packages": paddle}),
    }


def only_blocker(state):
    assert state.state == "probe"
    (blocker,) = state.blockers
    return blocker


def test_released_versions_and_a_whole_result_are_accepted(pin, checkout, git):
    pin()
    state = gate_state(sides(), True)
    assert (state.state, state.blockers) == ("accepted", [])
    assert state.sources["align"].checked_out_commit == git(checkout, "rev-parse", "HEAD")
    assert "complete results" in only_blocker(gate_state(sides(), False))
    assert "complete results" in only_blocker(gate_state({"torch": sides()["torch"]}, True))
    assert "train.steps=2" in only_blocker(gate_state(sides(), True, ["train.steps=2"]))
    assert "did not record" in only_blocker(gate_state({**sides(), "torch": Side(backend="megatron")}, True))
    assert only_blocker(gate_state(sides("1.1"), True)) == "torch/mcore-bridge is 1.1, and should be 1.0"
    (setup.REQUIREMENTS / "torch.txt").write_text("")
    assert "has no pin" in only_blocker(gate_state(sides(), True))


def test_a_dirty_checkout_blocks(pin, checkout):
    pin()
    (checkout / "baselines/new.json").touch()
    assert only_blocker(gate_state(sides(), True)) == "align has uncommitted changes: baselines/"
    assert gate_state(sides(), True, freezing=True).state == "accepted"
    (checkout / "build.sh").write_text("edited")
    assert only_blocker(gate_state(sides(), True, freezing=True)).endswith("changes: build.sh")
    shutil.rmtree(checkout / ".git")
    assert "commit is unknown" in only_blocker(gate_state(sides(), True))


def test_an_edit_after_a_file_was_hashed_blocks_too(pin, monkeypatch):
    pin()
    monkeypatch.setattr(installed, "time", SimpleNamespace(time=lambda: math.inf))  # no file is too new to be cached
    assert gate_state(sides(), True).state == "accepted"
    file = package() / "__init__.py"
    before = file.stat()
    file.unlink()  # it may be a hard link into uv's cache
    file.write_text("#" * max(before.st_size, 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "edited after it was installed" in only_blocker(gate_state(sides(), True))


def test_a_library_edited_in_place_blocks(pin):
    pin()
    (package() / "__init__.py").write_text("ORIGIN = 'RELEASED'")
    assert "edited after it was installed: mcore_bridge/__init__.py" in only_blocker(gate_state(sides(), True))


def test_a_source_tree_that_shadows_the_release_blocks(pin, fork):
    pin()
    state = gate_state(sides(location=fork.path), True)
    assert "imported from a source tree" in only_blocker(state)
    assert state.sources["torch/mcore-bridge"].checked_out_commit == fork.new


def test_a_pinned_result_holds_four_facts_until_the_install_is_replaced(pin, fork, write_wheel, tmp_path, envs):
    entry = pin(f"mcore-bridge={fork.path}@{fork.old}")["components"]["mcore-bridge"]
    state = gate_state(sides(), True)
    assert state.state == "accepted"
    assert state.sources["torch/mcore-bridge"].model_dump() == {
        "version": "1.0",
        "requested_commit": fork.old,
        "checked_out_commit": fork.old,
        "wheel_sha256": entry["wheel_sha256"],
        "imported_from": str(package()),
        "pairing": "proven",
    }

    other = write_wheel(tmp_path / "other", "mcore-bridge", "1.0", "ORIGIN = 'other'")
    Environment("torch").install("--reinstall", other, failure="")
    state = gate_state(sides(), True)
    assert "not the copy that `align pin` installed" in only_blocker(state)
    assert state.sources["torch/mcore-bridge"].pairing == "unproven"

    (envs / "pin-receipt.json").unlink()
    assert "installed from a file or a repository" in only_blocker(gate_state(sides(), True))


def test_a_pin_that_no_side_imported_was_not_tested(pin, fork):
    pin(f"mcore-bridge={fork.path}@{fork.old}")
    paddle = sides()["paddle"]
    assert only_blocker(gate_state({"a": paddle, "b": paddle}, True)).startswith(
        "the pin of mcore-bridge was not tested"
    )


def test_develop_sources_block(pin, fork):
    pin("--mode", "develop", f"mcore-bridge={fork.path}@develop")
    assert "installed branches (mode develop)" in only_blocker(gate_state(sides(), True))


def test_what_was_there_before_a_refused_pin_is_not_accepted(pin, fork, envs):
    pin()
    pin(f"megatron=absent@{fork.new}")
    assert "stopped at its clone stage" in only_blocker(gate_state(sides(), True))
    (envs / "pin-receipt.json").write_text('{"format": "align-pin-receipt", "version": 2}')
    assert "not a receipt of format version 1" in only_blocker(gate_state(sides(), True))
