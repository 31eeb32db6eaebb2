"""An earlier result never stands for a command that failed, and is never overwritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from alignment.folders.directory import run_directory
from alignment.result import Result

CASE = "model: {tiny: llama}\nsides: {a: {backend: paddle}, b: {backend: paddle}}\n"


@pytest.fixture(autouse=True)
def passed(tmp_path, monkeypatch, cli):
    """The cases `mine` and `other` have passed in runs/, and `mine` also in out/."""
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(CASE)
    Path("other.yaml").write_text(CASE)
    Path("bad.yaml").write_text("model: [")
    np.save("x.npy", np.arange(3.0))
    np.save("y.npy", np.arange(3.0))
    assert cli("diff", "x.npy", "y.npy", "--out", "first").status == 0
    for case, out in (("mine", None), ("other", None), ("mine", Path("out"))):
        with run_directory(case, out) as directory:
            about = {"case": case, "rerun": f"align run {case}.yaml", "started": "2020-01-01T00:00:00.000+00:00"}
            Result.load(Path("first")).model_copy(update=about).save(directory)
            for side in "ab":
                (directory / side / "dump").mkdir(parents=True)
                (directory / side / "job.json").touch()
                shutil.copy("x.npy", directory / side / "dump")
    assert cli("report", "out", "runs").status == 0


def kept(folder):
    return [Result.load(path.parent).passed for path in sorted(Path(folder).glob(".earlier/*/result.json"))]


@pytest.mark.parametrize("command", ["run", "submit"])
@pytest.mark.parametrize(
    "words",
    [
        "bad.yaml --out out",
        "nowhere --out=out",
        "--out out",
        "mine.yaml --set train.stpes=1 --ou out",
        "mine.yaml --gate exact --out out",
        "--no-such-flag 3 mine.yaml --out out",
        "mine.yaml --set --out out",
        "mine.yaml --out out --env NO_VALUE",
    ],
)
def test_a_run_that_cannot_start_takes_the_place_of_the_pass(cli, command, words):
    done = cli(command, *words.split())
    assert (done.status, cli("report", "out").status, kept("out")) == (2, 2, [True])
    assert Result.load(Path("out")).error in done.err
    assert not Path("out/a").exists() and cli("report", "runs").status == 0


@pytest.mark.parametrize(
    "words", ["run mine.yaml --set x", "run --backend other mine.yaml", "freeze mine.yaml bad.yaml", "submit mine"]
)
def test_so_it_does_in_the_default_directory(cli, words):
    earlier = Path("runs/mine/latest").resolve()
    assert cli(*words.split()).status == 2
    assert [cli("report", path).status for path in ("runs/mine/latest", "runs", "runs/other", earlier)] == [2, 2, 0, 0]
    assert sorted(path.name for path in Path("runs").iterdir()) == ["mine", "other"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ZeroDivisionError("oops"), OSError(5, "I/O error")])
@pytest.mark.parametrize("where", ["alignment.cli.run.load_case", "alignment.run.case_run.make_plan"])
def test_an_interrupt_or_an_internal_error_leaves_no_pass(cli, monkeypatch, where, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(where, fail)
    assert (cli("run", "mine.yaml", "--out", "out").status, cli("report", "out").status, kept("out")) == (2, 2, [True])


def test_a_name_with_a_dot_is_not_taken_for_another_case(cli):
    shutil.copytree("runs/other", "runs/mine.v2", symlinks=True)
    assert cli("run", "mine.v2").status == 2
    assert [cli("report", f"runs/{case}/latest").status for case in ("mine.v2", "mine")] == [2, 0]


def test_a_secret_on_a_bad_command_line_is_not_saved(cli):
    assert "--evn=HF_TOKEN=<redacted>" in cli("run", "mine.yaml", "--out", "out", "--evn=HF_TOKEN=hunter22").err
    assert "HF_TOKEN=<redacted>" in Result.load(Path("out")).error


def test_a_copy_without_hidden_files_or_links_is_replaced_too(cli):
    shutil.move("runs", "uploaded")
    shutil.copytree("uploaded", "runs", ignore=shutil.ignore_patterns(".*"))
    assert cli("run", "mine.yaml", "--set", "x").status == cli("report", "runs/mine/latest").status == 2
    assert cli("run", "bad.yaml", "--out", "first").status == cli("report", "first").status == 2
    assert kept("first") == [True]


def test_nothing_is_written_for_a_dry_run_or_where_there_was_no_result(cli):
    before = set(Path().rglob("*"))
    for words in (
        "submit bad.yaml --dry-run --out out",
        "run bad.yaml --out new",
        "run bad.yaml --out .",
        "run bad.yaml",
    ):
        assert cli(*words.split()).status == 2
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize("words", ["run bad.yaml", "diff x.npy y.npy", "diff x.npy"])
def test_a_run_in_progress_is_left_alone(cli, words):
    with run_directory("mine", Path("out")) as directory:
        shutil.copy("first/result.json", directory)
        assert cli(*words.split(), "--out", "out").status == 2
        assert (directory / "result.json").read_bytes() == Path("first/result.json").read_bytes()


def test_a_diff_sets_the_result_aside_and_leaves_the_dumps(cli):
    before = Path("out/result.json").read_bytes()
    assert cli("report", "out", "--out", "out").status == 0
    np.save("out/b/dump/x.npy", -np.arange(3.0))
    assert cli("diff", "out/a/dump", "out/b/dump", "--out", "out").status == 1
    assert [path.read_bytes() for path in Path("out").glob(".earlier/*/result.json")] == [before]
    assert Result.load(Path("out")).verdict == "diverged" and Path("out/a/dump/x.npy").exists()
    assert not list(Path("out").glob("report.*"))


@pytest.mark.parametrize("words", ["x.npy absent.npy", "x.npy y.npy --limit 7", "x.npy"])
def test_a_diff_that_fails_leaves_no_pass(cli, words):
    assert (cli("diff", *words.split(), "--out", "out").status, cli("report", "out").status) == (2, 2)
    assert kept("out") == [True] and Path("out/a/dump").exists()


def test_a_diff_does_not_overwrite_the_users_own_file(cli):
    Path("result.json").write_text("mine")
    assert "not from a run" in cli("diff", "x.npy", "y.npy", "--out", ".").err
    assert Path("result.json").read_text() == "mine"


@pytest.mark.parametrize("words", ["nowhere", "out --label x", "out --no-such-flag", "mine.yaml --out report"])
def test_a_report_that_fails_leaves_no_earlier_report(cli, words):
    done = cli("report", *words.split())
    data = json.loads(Path("report/report.json").read_text())
    assert (done.status, data["exit_status"]) == (2, 2) and data["result"]["error"] in done.err
    assert not any("Aligned" in Path("report", name).read_text() for name in ("report.html", "report.md"))
    assert [json.loads(path.read_text())["passed"] for path in Path("report").glob(".earlier/*/report.json")] == [True]
