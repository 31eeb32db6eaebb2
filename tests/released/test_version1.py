"""Files that release 0.1.0 wrote must open whole. Only the paths in them were changed; never write them again.

The dump's sample is in tests/dump/data/version1.
"""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest

from alignment.baseline.file import read_baseline
from alignment.case.identity import identity
from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.launch.pins.receipt import Receipt
from alignment.pairing.name_maps import load_map
from alignment.report.history import read_history
from alignment.result import Result
from alignment.spec.job import Parallel

SAMPLES = Path(__file__).with_name("version1")


def stored(name):
    return json.loads((SAMPLES / name).read_text())


def assert_holds(now, before, where="", *, reworded=()):
    """Every value in `before` is in `now`, which may have more keys."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert key in now, f"{where}/{key} is gone"
            if key not in reworded:
                assert_holds(now[key], value, f"{where}/{key}", reworded=reworded)
    elif isinstance(before, list):
        assert len(now) == len(before), where
        for place, (ours, theirs) in enumerate(zip(now, before, strict=True)):
            assert_holds(ours, theirs, f"{where}/{place}", reworded=reworded)
    else:
        assert now == before, where


@pytest.fixture
def copy(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("run", "status"), [("accepted", 0), ("diff", 1)])
def test_a_result_keeps_every_field_every_row_and_its_status(run, status):
    result = Result.load(SAMPLES / "runs" / run)
    assert result.exit_status == status
    assert_holds(json.loads(result.model_dump_json()), stored(f"runs/{run}/result.json"))
    lines = map(json.loads, (SAMPLES / "runs" / run / "tensors.jsonl").read_text().splitlines())
    assert len(result.rows) == 19
    for row, line in zip(result.rows, lines, strict=True):
        fields = row.key._asdict() | {name: getattr(row, name) for name in line if name not in row.key._fields}
        assert_holds(json.loads(json.dumps(fields)), line)


def test_a_history_keeps_every_field():
    nights = read_history(SAMPLES / "history")
    assert [night.label for night in nights] == ["monday", "tuesday"]
    for number, night in enumerate(nights, 1):
        assert_holds(json.loads(night.model_dump_json()), stored(f"history/night-0000{number}.json"))


@pytest.mark.parametrize(
    ("source", "sample", "status"), [("runs/accepted", "run_report.json", 0), ("history", "history_report.json", 2)]
)
def test_a_report_of_the_same_input_keeps_every_field(copy, cli, source, sample, status):
    assert cli("report", source).status == status
    assert_holds(json.loads(Path("report/report.json").read_text()), stored(sample), reworded=("summary",))


def test_a_run_that_a_history_recorded_is_still_recognised(copy, cli):
    assert cli("report", "runs/accepted", "--history", "history", "--label", "wednesday").status == 2
    assert read_history(Path("history"))[-1].runs == []


def test_a_history_goes_on_and_takes_no_new_kind_of_parallelism_for_a_change(copy, cli):
    result = Result.load(Path("runs/accepted"))
    result.verdict, result.findings, result.accepted = "diverged", result.accepted, []
    for side in result.sides.values():
        side.parallel = dataclasses.asdict(Parallel())
    result.save(Path("tonight"))
    cli("report", "tonight", "--history", "history", "--label", "wednesday")
    regressions = json.loads(Path("report/report.json").read_text())["history"]["regressions"]
    assert [(each["case"], each["last_green"], each["changes"]) for each in regressions] == [
        ("small", "monday", []),
        ("diff", None, []),
    ]
    pages = re.findall(r'<a class="cell \w+" href="(.*?)"', Path("report/report.html").read_text())
    assert len(pages) == 3 and all(Path("report", page).exists() for page in pages)


def test_a_baseline_is_whole_and_still_belongs_to_its_case(tmp_path):
    path = SAMPLES / "baselines/small.tsv"
    baseline = read_baseline(path)
    assert baseline.identity == identity(make_plan(load_case(SAMPLES / "configs/small.yaml")))
    baseline.write(tmp_path / "again.tsv")
    assert (tmp_path / "again.tsv").read_bytes() == path.read_bytes()


def test_a_pin_receipt_keeps_every_field(monkeypatch):
    monkeypatch.setenv("ALIGN_ENVS", str(SAMPLES))
    assert_holds(json.loads(Receipt.load().model_dump_json()), stored("pin-receipt.json"))


def test_a_name_map_keeps_every_rule():
    names, before = load_map(str(SAMPLES / "names.json")), stored("names.json")
    assert [list(filter(None, rule)) for rule in names.rename] == [list(filter(None, r)) for r in before["rename"]]
    for key in before.keys() - {"format", "version", "about", "rename"}:
        assert getattr(names, key) == before[key]
