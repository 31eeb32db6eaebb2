import re
import shutil
from pathlib import Path

import pytest

from alignment.cli.main import main
from alignment.folders.directory import run_directory
from alignment.report import markdown
from alignment.report.runs import find_runs
from alignment.result import Result


def outcomes(data):
    return [(run["case"], run["outcome"]) for run in data["runs"]]


@pytest.mark.parametrize(("verdict", "status"), [("rounding", 0), ("diverged", 1), ("error", 2)])
def test_one_run_gives_four_files_and_its_own_exit_status(make_result, save, report, verdict, status):
    save(make_result(verdict))
    data = report("runs/tiny/latest")
    assert (data["exit_status"], data["passed"], data["result"]["verdict"]) == (status, status == 0, verdict)
    assert {path.name for path in Path("report").iterdir()} == {f"report.{x}" for x in ("html", "md", "json", "csv")}


def test_a_folder_shows_the_newest_run_of_each_case_and_links_to_its_page(make_result, save, report, read_page):
    for result in (make_result("diverged", "a"), make_result("rounding", "a"), make_result("diverged", "b")):
        save(result)
    data = report("runs")
    assert (outcomes(data), data["exit_status"]) == ([("a", "passed"), ("b", "failed")], 1)
    page = read_page(Path("report/report.html"))
    assert "norm epsilon differs" in page.text
    assert {read_page(Path("report", link["href"])).tone for link in page.find("a")} == {"passed", "failed"}


def test_a_later_variant_that_passes_hides_no_failure(make_result, save, report):
    save(make_result("diverged"))
    save(make_result(rerun="align run tiny --set train.steps=1"))
    assert outcomes(report("runs")) == [("tiny", "failed"), ("tiny", "passed")]


def test_variants_of_a_case_have_different_titles(make_result, save, report, read_page):
    for options in ("", "--set train.lr=1", "--set train.lr=2 --gate bitwise"):
        save(make_result("diverged", rerun=f"align run tiny --set train.steps=2 {options}"))
    save(make_result(case="other"))
    make_result(case="other").save(Path("runs/elsewhere"))
    report("runs")
    titles = ["tiny", "tiny (train.lr=1)", "tiny (train.lr=2, --gate bitwise)"]
    assert re.findall("^### (tiny.*)", Path("report/report.md").read_text(), re.MULTILINE) == titles
    pages = [re.search("<title>(.*)</title>", path.read_text())[1] for path in Path("report/runs").iterdir()]
    assert len(set(pages)) == 5 and {f"Diverged: {title}" for title in titles} < set(pages)
    assert "tiny train.lr=2, --gate bitwise" in read_page(Path("report/report.html")).text


def test_a_run_without_a_result_is_running_until_it_is_stopped_and_says_where_to_look(report, read_page):
    def check(verdict):
        data = report("runs")
        assert (data["exit_status"], data["runs"][0]["verdict"]) == (2, verdict)
        pages = (Path("report/report.html"), Path(f"report/runs/{data['runs'][0]['id']}.html"))
        for text in (*(read_page(page).text for page in pages), Path("report/report.md").read_text()):
            assert all(words in text for words in (str(directory), "torch/logs/workerlog.1", "align run tiny --fresh"))
            assert ("did not finish" in text) == (verdict == "Error")
        assert ("1 still running." in read_page(pages[0]).text) == (verdict != "Error")

    with run_directory("tiny", rerun="align run tiny --fresh") as directory:
        (directory / "torch/logs").mkdir(parents=True)
        (directory / "torch/logs/workerlog.1").touch()
        check("Still running")
    check("Error")


def test_a_mistyped_command_gives_way_to_any_later_run_but_a_crash_does_not(make_result, save, report):
    save(make_result("error", rerun="align run tiny --gaet bitwise"))
    save(make_result("error", rerun="align run tiny --gate bitwise", precision="lifted"))
    save(make_result())
    assert [run["rerun"] for run in report("runs")["runs"]] == ["align run tiny --gate bitwise", "align run tiny"]


def test_runs_that_are_named_all_count(make_result, save, report):
    assert report(save(make_result("diverged")), save(make_result()))["exit_status"] == 1


def test_a_copy_of_a_run_counts_once(make_result, save, report):
    save(make_result())
    shutil.copytree("runs", "downloaded")  # as an artifact store does, this turns `latest` into a folder
    assert outcomes(report("runs", "downloaded")) == [("tiny", "passed")]


@pytest.mark.parametrize(
    "damage",
    [
        lambda run: (run / "result.json").unlink(),
        lambda run: (run / "result.json").write_text('{"format": "align-res'),
        lambda run: (run / "tensors.jsonl").write_text('{"step": 1'),
        shutil.rmtree,
    ],
)
def test_an_older_pass_does_not_stand_in_for_a_broken_run(make_result, save, report, damage):
    save(make_result())
    damage(save(make_result()))
    data = report("runs")
    assert ("tiny", "error") in outcomes(data)
    assert data["exit_status"] == 2


def test_a_run_killed_in_a_directory_of_its_own_is_an_error(make_result, report):
    make_result().save(Path("runs/first"))
    with run_directory("tiny", out=Path("runs/second")):
        assert outcomes(report("runs")) == [("second", "error"), ("tiny", "passed")]


def test_a_later_variant_does_not_bring_back_the_pass_from_before_a_killed_run(make_result, save, report):
    save(make_result())
    save(None, "tiny")
    save(make_result(started="9999-01-01T00:00:00Z", rerun="align run tiny --set train.steps=1"))
    assert [run["rerun"] for run in report("runs")["runs"]] == ["align run tiny --set train.steps=1"]


def test_a_killed_run_gives_way_to_a_later_one(make_result, save, report):
    save(None, "tiny")
    save(make_result(started="9999-01-01T00:00:00Z"))
    assert outcomes(report("runs")) == [("tiny", "passed")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere: no such folder"),
        (["empty"], "empty: holds no result.json"),
        (["runs", "empty"], "empty: holds no result.json"),
        (["empty", "--history", "history"], "nothing to report"),
        (["runs/tiny/latest/tensors.jsonl"], "expected a run"),
        (["runs", "--label", "x"], "--history"),
    ],
)
def test_a_report_of_nothing_is_an_error(make_result, save, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    save(make_result())
    Path("empty").mkdir()
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "runs"]


def test_markdown_stays_within_the_size_of_a_job_summary(make_result, save, report, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_BYTES", 1000)
    for number in range(5):
        save(make_result("diverged", f"case{number}"))
    report("runs")
    summary = Path("report/report.md").read_text()
    assert len(summary.encode()) < 1100
    assert "5 diverged" in summary
    assert summary.endswith("The rest is in report.html.\n")


def test_a_run_that_was_cut_off_still_counts_in_an_upload_without_links_or_marks(tmp_path):
    with run_directory("case", root=tmp_path) as passed:
        Result(case="case", verdict="bitwise", compared=1).save(passed)
    with run_directory("case", root=tmp_path) as cut_off:
        (cut_off / "log").touch()
    for path in [tmp_path / "case/latest", *tmp_path.rglob(".*")]:
        path.unlink()
    assert [(run.result.case, run.result.verdict) for run in find_runs(tmp_path)] == [("case", "error")]
