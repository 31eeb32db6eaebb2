"""Which overrides leave a case held against its baseline. The dumps are made up, so no framework starts."""

from pathlib import Path

import numpy as np
import pytest

from alignment.baseline.drift import lines_of
from alignment.baseline.file import Baseline
from alignment.case.identity import as_written, identity
from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.run.against_baseline import stand_against_baseline

CASE = """
model: {tiny: llama, rope_theta: 10000.0}
train: {steps: 2, lr: 0.01}
sides: {a: {backend: megatron}, b: {backend: megatron}}
"""
TENSORS = [("output", "model.norm"), ("grad", "lm_head.weight"), ("loss", "loss")]


def dump(plan, value):
    keys = [Key(step, None, *each) for step in range(1, plan.case.train.steps + 1) for each in TENSORS]
    wanted = [key for key in keys if plan.sides["a"].selection.wants(key.step, key.kind, key.name)]
    return Dump(Path(), {key: Tensor.of(key, np.array(value)) for key in wanted})


@pytest.fixture(autouse=True)
def frozen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("case.yaml").write_text(CASE)
    plan = make_plan(load_case("case.yaml"))
    Baseline(identity(plan), 2, dict.fromkeys("ab", lines_of(dump(plan, 1.0)))).write(Path("baselines/case.tsv"))


def standing(value, *overrides):
    plan = make_plan(load_case("case.yaml", overrides))
    return stand_against_baseline(plan, dict.fromkeys("ab", dump(plan, value)), None)


@pytest.mark.parametrize(
    "override",
    [
        "description=x",
        "heavy=true",
        "capture.steps=[2]",
        "capture.exclude=lm_head*",
        "known=[{name: lm_head, phase: forward, reason: why}]",
        "use_accuracy_compatible=false",
        "deterministic_mode=false",
        "precision=lifted",
        "data.seed=0",
        "model.rope_theta=10000",
        "train={steps: 1, lr: 1e-2, seed: 42}",
        "train.steps=3",
        "train.recompute=true",
        "train.pad_multiple=1",
        "sides.a.train.lr=0.5",
    ],
)
def test_an_override_that_changes_no_number_keeps_the_baseline(override):
    assert standing(1.0, override).check.passed
    assert standing(1.5, override).check.detail == "a and b moved from the baseline"


@pytest.mark.parametrize(
    ("override", "part"),
    [
        ("train.lr=0.5", "recipe"),
        ("model.rope_theta=5", "model"),
        ("precision=float32", "precision"),
        ("sides.a.parallel={tp: 2, sp: true}", "padding"),
    ],
)
def test_another_case_says_what_made_it_so(override, part):
    found = standing(1.5, "description=x", override)
    assert found.check is None and f"changes the {part}," in found.notes[0]


def test_an_override_does_not_hide_a_stale_or_missing_baseline():
    Path("case.yaml").write_text(CASE.replace("0.01", "0.02"))
    assert "stale" in standing(1.0, "description=x").error
    assert standing(1.5, "train.lr=0.01").check.detail == "a and b moved from the baseline"
    Path("baselines/case.tsv").unlink()
    assert "missing" in standing(1.0, "description=x").error


def test_an_override_that_mends_the_file_keeps_the_baseline():
    Path("case.yaml").write_text(CASE + "timeout: soon\n")
    assert not standing(1.5, "timeout=5").check.passed
    assert standing(1.5, "timeout=5", "train.lr=0.5").check is None


def test_a_recipe_that_reaches_neither_command_changes_nothing():
    Path("case.yaml").write_text(CASE.replace("backend: megatron", "command: [train]"))
    changed = [
        as_written(make_plan(load_case("case.yaml", [f"train.{key}=4"]))).changed for key in ("lr", "microbatches")
    ]
    assert changed == [[], ["recipe"]]


def test_a_narrow_capture_says_how_little_was_checked():
    found = standing(1.0, "capture.include=model.layers.0.*")
    assert "in the part of it that was captured" in found.check.detail
    assert "4 of 6 lines" in found.notes[0] and "only in its batches, losses and optimizer scalars" in found.notes[0]


def test_tensors_that_the_baseline_lacks_disturb_nothing_and_are_noted_once():
    plan = make_plan(load_case("case.yaml"))
    fuller = dump(plan, 1.0)
    for step in (1, 2):
        for kind, name in [("output", "model.norm.inner"), ("loss", "objective"), ("output_grad", "loss")]:
            fuller.tensors[key] = Tensor.of(key := Key(step, 0, kind, name), np.array(7.0))
    found = stand_against_baseline(plan, dict.fromkeys("ab", fuller), None)
    assert found.check.passed and [note.split(";")[0] for note in found.notes] == [
        "3 captured tensors are not in the baseline"
    ]


def test_a_baseline_of_each_ranks_pieces_is_stale_and_nothing_has_moved():
    plan = make_plan(load_case("case.yaml"))
    pieces = {slot._replace(name=f"rank0.{slot.name}"): line for slot, line in lines_of(dump(plan, 1.0)).items()}
    Baseline(identity(plan), 2, dict.fromkeys("ab", pieces)).write(Path("baselines/case.tsv"))
    found = standing(1.0)
    assert "is stale" in found.error and "align freeze" in found.error and not found.findings([], explained=False)
