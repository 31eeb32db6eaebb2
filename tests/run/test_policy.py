"""The parts of a run that need no framework."""

import json
import os
import sys

import pytest

from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.errors import AlignError
from alignment.folders.directory import prune, run_directory
from alignment.launch.prepare import LaunchChoices
from alignment.report.terminal import render
from alignment.result import Finding, Result
from alignment.run import reuse
from alignment.run.completeness import expected_keys, require_checkpoint_used, require_complete
from alignment.run.jobs import job_of
from alignment.run.progress import Progress
from alignment.run.runner import Request, Runner
from alignment.worker.code_state import code_file


@pytest.mark.parametrize("kind", ["loss", "choice", "grad", "updated", "batch"])
def test_a_dump_that_lacks_a_planned_tensor_is_an_error(tmp_path, kind):
    plan = make_plan(load_case("glm52", ["train.steps=5"]))
    job, roles = job_of(plan, "torch", tmp_path, tmp_path, "cpu"), {"w": {"role": "trained"}, "ice": {"role": "frozen"}}
    seen = Dump(tmp_path, {Key(1, 0, "choice", "gate"): None}, parameters=roles)
    dump = Dump(tmp_path, dict.fromkeys(expected_keys(seen, job)), parameters=roles)
    require_complete(dump, job)
    assert Key(1, None, "grad", "ice") not in dump.tensors
    del dump.tensors[[key for key in dump.tensors if key.kind == kind][-1]]
    with pytest.raises(AlignError, match=rf"side torch did not produce .* \({kind}, step 5"):
        require_complete(dump, job)


def test_a_checkpoints_tensor_that_neither_side_holds_is_an_error(tmp_path):
    dumps = [Dump(tmp_path, {}, parameters={name: {}}) for name in "ab"]
    require_checkpoint_used(dumps, ["a", "b"])
    with pytest.raises(AlignError, match="neither side's model holds the checkpoint's tensor c"):
        require_checkpoint_used(dumps, ["a", "b", "c"])


def test_an_edited_library_file_or_a_new_package_ends_reuse(tmp_path):
    library, dump = tmp_path / "site/library.py", tmp_path / "run/side/dump"
    for folder in (library.parent, dump):
        folder.mkdir(parents=True)
    library.write_text("eps = 1e-5")
    code_file(dump, 0).write_text(json.dumps({"files": [str(library)], "folders": [str(library.parent)]}))
    states = [reuse.code_state(dump, 1)[0], reuse.code_state(dump, 1)[0]]
    library.write_text("eps = 1e-6")
    os.utime(library, ns=(1, 1))
    states.append(reuse.code_state(dump, 1)[0])
    (library.parent / "megatron").mkdir()
    states.append(reuse.code_state(dump, 1)[0])
    assert states[0] == states[1] and len(set(states)) == 3


def test_a_run_directory_is_exclusive_and_an_earlier_run_in_it_is_kept(tmp_path):
    with run_directory("case", tmp_path) as directory:
        (directory / "result.json").write_text("first")
        with pytest.raises(AlignError, match="another run"), run_directory("case", tmp_path):
            pass
    with run_directory("case", tmp_path):
        assert [path.read_text() for path in tmp_path.glob(".earlier/*/result.json")] == ["first"]
        assert not (tmp_path / "result.json").exists()


def test_a_folder_with_the_users_own_result_is_refused(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(AlignError, match="not from a run"), run_directory("case", tmp_path):
        pass


def test_pruning_spares_the_newest_runs_those_in_progress_and_other_folders(tmp_path):
    (tmp_path / "case/notes").mkdir(parents=True)
    with run_directory("case", root=tmp_path) as running:
        runs = []
        for _ in range(3):
            with run_directory("case", root=tmp_path) as directory:
                runs.append(directory)
        assert sorted(prune(tmp_path, keep=1)) == runs[:2]
    assert {path.name for path in (tmp_path / "case").iterdir()} == {"notes", "latest", running.name, runs[2].name}


def test_pruning_spares_the_users_files_in_a_folder_named_with_out(tmp_path):
    with run_directory("case", tmp_path / "work/mine") as directory:
        (directory / "left/dump").mkdir(parents=True)
        for name in ("notes.txt", "left/job.json"):
            (directory / name).touch()
    assert list(prune(tmp_path, keep=0)) == [directory]
    assert (directory / "notes.txt").exists() and not (directory / "left/dump").exists()


@pytest.fixture
def runner_of(monkeypatch):
    """Runners that start no worker, and so need no framework and no hook to check for one."""
    monkeypatch.setattr("alignment.launch.prepare.find_hooks", lambda *_: {})
    keys = (f"python={sys.executable}", "device=cpu")
    sets = ["train.steps=1", *(f"sides.{side}.{key}" for side in ("torch", "paddle") for key in keys)]

    def make(directory, *overrides):
        plan = make_plan(load_case("glm52", [*sets, *overrides]))
        return Runner(plan, directory, LaunchChoices(), Progress("case"), fresh=False)

    return make


def test_the_users_own_dump_in_the_run_directory_is_left_alone(tmp_path, runner_of):
    (tmp_path / "paddle/dump").mkdir(parents=True)
    (tmp_path / "paddle/dump/mine").touch()
    with pytest.raises(AlignError, match="not from a run"):
        runner_of(tmp_path).run(Request("paddle"))
    assert [path.name for path in (tmp_path / "paddle").rglob("*")] == ["dump", "mine"]


def test_a_variable_that_looks_secret_still_ends_reuse(tmp_path, runner_of):
    keys = []
    for number, value in enumerate(["first-value", "first-value", "other-value"]):
        runner = runner_of(tmp_path / str(number), f"sides.paddle.env.ROUTER_KEY={value}")
        assert value not in runner.prepared["paddle"].recorded["ROUTER_KEY"]
        job = job_of(runner.plan, "paddle", runner.directory, runner.directory, "cpu")
        keys.append(reuse.reuse_key(job, runner.prepared["paddle"], "inputs"))
    assert keys[0] == keys[1] != keys[2]


def test_a_side_that_loses_precision_is_shown_at_fault_although_its_logic_matches_the_baseline():
    finding = Finding(step=1, phase="forward", name="m", cause="", native={"a": "x", "b": "y"}, sides_at_fault=["b"])
    finding.baseline = {"a": "matches", "b": "matches"}
    text = render(Result(verdict="diverged", findings=[finding]))
    assert "x  matches the baseline" in text and "y  at fault" in text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=~no_such_user/a.jsonl", "a.jsonl: No such file"),
        ("model.indexer_types=4", "indexer_types"),
        (f"data.length={10**17}", "data.length"),
    ],
)
def test_bad_input_is_named(tmp_path, override, message):
    with pytest.raises(AlignError, match=message):
        make_plan(load_case("glm52", [override])).write_inputs(tmp_path)
