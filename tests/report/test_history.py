import csv
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from alignment.cli.main import main
from alignment.errors import AlignError
from alignment.report.history import Entry, Night, add_night, read_history
from alignment.report.runs import Run, read_run
from alignment.report.trends import analyse
from alignment.result import Side


def trends_of(*nights):
    """Each night is a list of results."""
    entries = ([Entry.of(Run(Path(), result, result.started)) for result in results] for results in nights)
    return analyse([Night(label=f"n{number}", added="", runs=runs) for number, runs in enumerate(entries, 1)])


def states(data):
    return {case["case"]: case["state"] for case in data["history"]["cases"]}


def night_files():
    return {path.name: path.read_bytes() for path in Path("history").glob("night-*")}


def test_a_regression_names_its_night_its_module_and_what_changed(make_result, night, report, read_page):
    rerun = "align run tiny --set 'sides.paddle.patch=my fix.py'"
    bad = make_result("diverged", commit="b" * 40, paddle="3.4", variables={"FLAGS_fuse": "1"}, rerun=rerun)
    nights = [night(make_result()), night(bad), night(make_result())]
    assert [(data["exit_status"], states(data)["tiny"]) for data in nights] == [
        (0, "passing"),
        (1, "new failure"),
        (0, "fixed"),
    ]
    assert report("history") == nights[-1]
    [item] = nights[-1]["history"]["regressions"]
    assert (item["last_green"], item["night"], item["fixed"]) == ("n1", "n2", "n3")
    assert [tuple(change.values()) for change in item["changes"]] == [
        ("override", "sides.paddle.patch", None, "my fix.py"),
        ("commit", "torch/megatron-core checked out", "a" * 40, "b" * 40),
        ("version", "paddle/paddlepaddle", "3.3", "3.4"),
        ("variable", "paddle/FLAGS_fuse", None, "1"),
    ]
    for text in (read_page(Path("report/report.html")).text, Path("report/report.md").read_text()):
        assert all(word in text for word in ("broke on n2", "fixed on n3", "model.layers.1.norm", "b" * 40, "my fix"))
    with Path("report/report.csv").open(newline="") as file:
        lines = [(line["night"], line["outcome"], line["module"]) for line in csv.DictReader(file)]
    assert lines == [("n1", "passed", ""), ("n2", "failed", "model.layers.1.norm"), ("n3", "passed", "")]


@pytest.mark.parametrize(
    ("nights", "state", "stretches"),
    [
        ("d", "new failure", [(None, "n1", None)]),
        ("re", "new failure", [("n1", "n2", None)]),
        ("rdd", "still failing", [("n1", "n2", None)]),
        ("rd-e", "still failing", [("n1", "n2", None)]),
        ("rd-", "missing", [("n1", "n2", None)]),
        ("r--", "missing", []),
        ("r-r", "passing", []),
        ("-rd-r", "fixed", [("n2", "n3", "n5")]),
        ("rdrrd", "new failure", [("n4", "n5", None), ("n1", "n2", "n3")]),
    ],
)
def test_state_of_a_case(make_result, nights, state, stretches):
    verdicts = {"r": "rounding", "d": "diverged", "e": "error"}
    trends = trends_of(*([] if letter == "-" else [make_result(verdicts[letter])] for letter in nights))
    assert trends.cases[0].state == state
    assert [(item.last_green, item.night, item.fixed) for item in trends.regressions] == stretches


@pytest.mark.parametrize("order", [1, -1])
def test_the_worse_of_two_runs_stands_for_the_night(make_result, order):
    assert trends_of([make_result(), make_result("error")][::order]).cases[0].cells[0].outcome == "error"


def test_what_a_crash_never_recorded_is_not_called_a_change(make_result):
    crash = make_result("error", rerun="align run tiny --set=train.lr=1")
    [item] = trends_of([make_result()], [crash]).regressions
    assert [change.name for change in item.changes] == ["train.lr"]


def test_one_changed_patch_or_switch_is_named_alone(make_result):
    before = Side(info={"patches": ["a", "b"], "determinism": {"seed": 1, "tf32": False}})
    after = Side(info={"patches": ["a"], "determinism": {"seed": 1, "tf32": True}})
    [item] = trends_of([make_result(sides={"x": before})], [make_result("diverged", sides={"x": after})]).regressions
    assert [(change.name, change.after) for change in item.changes] == [("x/patch b", None), ("x/tf32", "true")]


@pytest.mark.parametrize(
    ("errors", "drift"),
    [
        ([1e-15, 1.4e-15, 0.9e-15, 1.5e-15, 1.2e-15], None),
        ([0.0, 0.0], None),
        ([1e-12, 1e-15], None),
        ([None, 1e-15], None),
        ([1e-15, None], None),
        ([1e-15, 1e-15, 1e-12], ("n2", "from 1e-15 to 1e-12")),
        ([1e-15, 1e-15, 1e-12, 1e-12], ("n2", "from 1e-15 to 1e-12")),
        ([0.0, 1e-16], ("n1", "from 0 to 1e-16")),
        ([1e-3, 1.2e-3, 1.4e-3, 1.6e-3], ("n1", "from 1e-03 to 1.6e-03")),
    ],
)
def test_drift(make_result, errors, drift):
    found = trends_of(*([make_result(max_error=error)] for error in errors)).drift
    assert [(item.since, item.what.removeprefix("the largest error grew ")) for item in found] == [drift] * bool(drift)


def test_drift_and_lost_coverage_are_shown_but_pass(make_result, night):
    night(make_result(max_error=1e-15))
    assert night(make_result(max_error=1e-12, compared=2, paddle="3.4"))["passed"]
    for name in ("report.md", "report.html"):
        text = Path("report", name).read_text()
        assert all(words in text for words in ("grew from 1e-15 to 1e-12", "2 tensors, down from 3", "paddlepaddle"))


def test_last_nights_run_does_not_pass_for_tonight(make_result, night, read_page):
    night(make_result(case="a"), make_result(case="b"))
    data = night(make_result(case="a"))
    assert (states(data), data["exit_status"]) == ({"a": "passing", "b": "missing"}, 2)
    assert read_page(Path("report/report.html")).tone == "error"
    assert states(night()) == {"a": "missing", "b": "missing"}


def test_a_pass_from_before_a_recorded_failure_is_no_fix(make_result, save, report):
    older, newer = save(make_result()), save(make_result("diverged"))
    report(newer, "--history", "history")
    assert states(report(older, "--history", "history")) == {"tiny": "missing"}


def test_a_night_on_which_nothing_ran_is_recorded(make_result, night):
    night(make_result())
    shutil.rmtree("runs")
    data = night()
    assert (states(data), data["exit_status"]) == ({"tiny": "missing"}, 2)


def test_a_retired_case_is_no_longer_missed(make_result, night, capsys):
    night(make_result(case="a"), make_result(case="old"))
    assert main(["report", "runs", "--history", "history", "--retire", "oldd"]) == 2
    assert "did you mean 'old'" in capsys.readouterr().err
    assert night(make_result(case="a"), options=["--retire", "old"])["passed"]
    assert states(night(make_result(case="a"))) == {"a": "passing", "old": "retired"}


@pytest.mark.parametrize("label", [["--label", "nightly"], []])
def test_a_night_with_nothing_new_is_missing_under_a_label_that_was_used_before(make_result, save, report, label):
    save(make_result())
    assert report("runs", "--history", "history", *label)["passed"]
    data = report("runs", "--history", "history", *label)
    assert (states(data), data["exit_status"]) == ({"tiny": "missing"}, 2)


def test_rendering_changes_nothing_and_adding_only_appends(make_result, night, report):
    first = night(make_result())
    before = night_files()
    assert report("history") == first
    assert night_files() == before
    assert night(make_result(), options=["--label", "n1"])["history"]["nights"] == ["n1 #1", "n1 #2"]
    assert night_files().items() > before.items()


def test_a_kill_while_adding_leaves_the_history_as_it_was(make_result, night, save, monkeypatch):
    night(make_result())
    before = night_files()
    run = read_run(save(make_result("diverged")))

    def interrupt(descriptor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.fsync", interrupt)
        add_night(Path("history"), [run])
    assert night_files() == before
    assert states(night()) == {"tiny": "new failure"}


def test_writers_at_the_same_time_lose_no_night(make_result, save, tmp_path):
    runs = [read_run(save(make_result(case=f"case{number}"))) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda run: add_night(tmp_path / "history", [run]), runs))
    assert sorted(night.runs[0].id for night in read_history(tmp_path / "history")) == sorted(run.id for run in runs)


@pytest.mark.parametrize("content", ['{"format": "align-night", "version": 2}', '{"format": "ali', "[]"])
def test_a_night_that_cannot_be_read_is_named_and_nothing_is_added(make_result, night, save, content):
    night(make_result())
    Path("history/night-00001.json").write_text(content)
    with pytest.raises(AlignError, match=r"night-00001\.json"):
        add_night(Path("history"), [read_run(save(make_result()))])
    assert list(night_files()) == ["night-00001.json"]
