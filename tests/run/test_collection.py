"""Which files pytest takes for cases, and under which names. No framework starts."""

import subprocess
import sys
from pathlib import Path

import pytest

from alignment.case.discovery import find_cases
from alignment.errors import AlignError
from alignment.folders.directory import run_directory
from alignment.result import Result

CASE = "model: {tiny: llama}\nsides: {a: {backend: paddle}, b: {backend: paddle}}\n"
RECIPE = "model: org/name\ntrain_iters: 3\nlr: 0.1\n"


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text, *paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def find(*folders):
    return find_cases([Path(folder).resolve() for folder in folders], Path("cases/out"))


def test_subfolders_are_searched_and_folders_of_other_things_are_not():
    write(CASE, "cases/x.yaml", "cases/moe/x.yaml", "cases/moe/deep/y.yml", "elsewhere/z.yaml")
    write(CASE, *(f"cases/{folder}/x.yaml" for folder in ("runs", ".git", "out", "named/inputs", "env/lib")))
    write("", "cases/named/.align-run", "cases/env/pyvenv.cfg")
    Path("cases/link").symlink_to("../elsewhere")
    Path("cases/moe/loop").symlink_to("..")
    assert sorted(find("cases").names.values()) == ["link.z", "moe.deep.y", "moe.x", "x"]


def test_the_same_name_in_two_folders_is_told_apart():
    write(CASE, "a/x.yaml", "a/y.yaml", "b/x.yaml", "b/c/x.yaml")
    found = find("a", "b", "b/c")
    assert sorted(found.names.values()) == ["a.x", "b.c.x", "b.x", "y"]
    assert not any(map(found.clash, found.names))


@pytest.mark.parametrize("other", ["cases/a.x.yml", "cases/configs/a.x.yaml", "cases/a/x.yaml"])
def test_cases_that_would_share_a_baseline_or_a_name_are_refused(other):
    write(CASE, "cases/a.x.yaml", other)
    found = find("cases")
    assert ["rename one" in found.clash(path) for path in found.names] == [True, True]


@pytest.mark.parametrize("text", ["", "modle: {}\n", CASE.replace("sides", "side"), CASE + "train: [", "\x00"])
def test_a_broken_case_is_still_a_case(text):
    write(text, "cases/sub/broken.yaml")
    assert list(find("cases").names.values()) == ["sub.broken"]


@pytest.mark.parametrize("text", [RECIPE, "detect: []\nenv: {}\n", "- a\n", "kind: Job\n---\nkind: Pod\n"])
def test_other_yaml_is_listed_and_is_not_enough(text):
    write(text, "cases/other.yaml")
    with pytest.raises(AlignError, match=r"no case files there.*other\.yaml"):
        find("cases")
    write(CASE, "cases/x.yaml")
    assert [path.name for path in find("cases").others] == ["other.yaml"]


def test_pytest_fails_cases_in_subfolders_that_cannot_start_and_leaves_no_earlier_pass(cli):
    write(CASE + "timout: 3\n", "cases/x.yaml")
    write(CASE.replace("llama", "lama"), "cases/dist/x.yaml")
    write(RECIPE, "cases/dist/swift.yaml")
    with run_directory("x") as directory:
        Result(case="x", verdict="bitwise", compared=1).save(directory)
    command = [sys.executable, "-m", "pytest", "-q", "--align-cases", "cases"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    for part in (
        "4 failed",
        "cases/x.yaml::x::sides_agree",
        "cases/dist/x.yaml::dist.x::sides_agree",
        "dist/swift.yaml",
    ):
        assert part in output
    assert [Result.load(Path("runs", case, "latest")).case for case in ("x", "dist.x")] == ["x", "dist.x"]
    assert cli("report", "runs/x/latest").status == 2
