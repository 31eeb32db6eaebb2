"""Each rerun command that a report prints is run, and must give the findings or the error that stand above it."""

import functools
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from alignment.case.load import load_case
from alignment.run.case_run import RunOptions, run_case

CASE = """\
model: {tiny: llama, num_hidden_layers: 1, hidden_size: 8, num_attention_heads: 2, num_key_value_heads: 2, head_dim: 4}
data: {length: 5}
train: {steps: 1, microbatches: 1, micro_batch_size: 1}
sides: {left: {backend: paddle}, right: {backend: paddle, patch: scale.py}}
capture: {include: [model.norm]}
"""
RECIPES = [str(Path(__file__).parents[2] / "examples/qwen3_moe" / name) for name in ("swift.yaml", "paddle.yaml")]
PATCH = """\
import os
def patch(model):
    layer = dict(model.named_sublayers())["model.norm"]
    layer.register_forward_post_hook(lambda _, __, out: out * float(os.environ.get("SCALE", 1)))
"""


class _Page(HTMLParser):
    """The parts of a page that matter here, in the order in which they are read."""

    def __init__(self, path):
        super().__init__()
        self.parts, self._inside = [], False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        styles = dict(attrs).get("class", "").split()
        for kind in {"module", "cause", "crash", "cwd", "rerun"}.intersection(styles):
            self.parts.append([kind, ""])
            self._inside = True

    def handle_endtag(self, tag):
        self._inside = False

    def handle_data(self, data):
        if self._inside:
            self.parts[-1][1] += data


def _markdown_parts(path):
    for token in MarkdownIt().parse(path.read_text()):
        words = "".join(child.content for child in token.children or ())
        if token.type == "fence":
            yield "rerun" if token.info == "sh" else "crash", token.content.rstrip("\n")
        elif found := re.fullmatch(r"(?:New: )?(.*) \(step \d+, \w+\): (.*)", words):
            yield from zip(("module", "cause"), found.groups(), strict=True)
        elif found := re.fullmatch(r"To run it again, in (.*):", words):
            yield "cwd", found[1]


def printed_commands(path):
    """Each command, with what stands between it and the command before."""
    above = {"module": [], "cause": [], "crash": [], "cwd": []}
    for kind, text in _Page(path).parts if path.suffix == ".html" else _markdown_parts(path):
        if kind == "rerun":
            yield text, above
            above = {kind: [] for kind in above}
        else:
            above[kind].append(text)


@pytest.fixture
def rerun_all(cli, tmp_path, monkeypatch):
    """Run every command in some files of a report. Returns, for each file, what its commands found."""
    monkeypatch.chdir(tmp_path)

    @functools.cache
    def run(command, cwd):
        program, *words = shlex.split(command)
        assert program == "align"
        with monkeypatch.context() as inside:
            inside.chdir(cwd)
            return cli(*words, "--json")

    def check(command, above):
        [cwd] = above["cwd"]
        done = run(command, cwd)
        shown = list(zip(above["module"], above["cause"], strict=True))
        assert set(shown) <= {(finding["name"], finding["cause"]) for finding in done.json["findings"]}
        assert above["crash"] == [done.json["error"]] * bool(done.json["error"])
        assert done.status == (2 if above["crash"] else 1 if shown else 0)
        return done.json["findings"][0]["cause_kind"] if shown else "error" if above["crash"] else "pass"

    return lambda *paths: [[check(*each) for each in printed_commands(Path(path))] for path in paths]


@pytest.fixture
def diffs(tmp_path):
    """The words of five comparisons, which work only in the folder `inputs`."""
    values = np.random.default_rng(0).normal(size=(4, 6))
    sides = {"a": values, "it's doubled": values * 2, "$negated": -values, "near": values * (1 + 1e-13)}
    (tmp_path / "inputs").mkdir()
    for name, array in sides.items():
        np.savez(tmp_path / f"inputs/{name}.npz", **{"layers.0.norm": array})
    return {
        "pass": ["a.npz", "near.npz"],
        "factor": ["a.npz", "it's doubled.npz"],
        "sign": ["a.npz", "$negated.npz", "--limit=0.5"],
        "error": ["a.npz", "absent.npz"],
        "rounding": ["--gate", "bitwise", "a.npz", "near.npz", "--json"],
    }


@pytest.fixture
def diff(cli, tmp_path, monkeypatch, diffs):
    def diff(kind, out):
        with monkeypatch.context() as inside:
            inside.chdir(tmp_path / "inputs")
            cli("diff", "--out", tmp_path / out, *diffs[kind])

    return diff


def test_the_commands_of_an_overview_and_of_its_runs(cli, diffs, diff, rerun_all):
    for kind in diffs:
        diff(kind, f"runs/{kind}")
        cli("report", f"runs/{kind}", "--out", kind)
        assert rerun_all(f"{kind}/report.html", f"{kind}/report.md") == [[kind]] * 2
    cli("report", "runs")
    assert rerun_all("report/report.html", "report/report.md") == [["factor", "rounding", "sign", "error"]] * 2
    assert sorted(rerun_all(*Path("report/runs").iterdir())) == [[kind] for kind in sorted(diffs)]


def test_the_commands_of_a_history_whose_failure_changes_every_night(cli, diffs, diff, rerun_all):
    for kind in diffs:
        diff(kind, "runs/pair")
        cli("report", "runs", "--history", "history", "--label", kind)
    cli("report", "history", "--out", "again")  # four of the five runs are gone by now
    for out in ("report", "again"):
        assert rerun_all(f"{out}/report.html", f"{out}/report.md") == [["rounding", "error", "sign", "factor"]] * 2
        assert sorted(rerun_all(*Path(out, "runs").iterdir())) == [[kind] for kind in sorted(diffs)]


@pytest.mark.parametrize(
    ("words", "case"),
    [
        (["run", "small.yaml"], "small"),
        (["audit", "small.yaml"], "small.audit"),
        (["audit", "--side", "right", "--check", "padding", "small.yaml"], "small.audit"),
        (["run", *RECIPES], "recipes"),
        (["audit", *RECIPES], "recipes.audit"),
    ],
)
@pytest.mark.parametrize("fault", ["sides.{side}.patch=absent one.py", "train.stepz=1"])
def test_the_command_of_a_run_that_was_refused(cli, rerun_all, read_page, make_result, words, case, fault):
    """The first fault is found once the run has its directory, and the second before."""
    Path("small.yaml").write_text(CASE)
    make_result(case=case).save(Path("runs", case, "earlier"))
    assert cli(*words, "--set", fault.format(side="paddle" if "recipes" in case else "right")).status == 2
    cli("report", f"runs/{case}/latest")
    assert rerun_all("report/report.html", "report/report.md") == [["error"]] * 2
    [(command, _)] = printed_commands(Path("report/report.html"))
    assert set(words) < set(shlex.split(command))
    assert ("The audit could not be completed" in read_page(Path("report/report.html")).text) == ("audit" in words)


def test_the_command_of_a_run_that_pytest_made_has_its_gate(rerun_all):
    Path("small.yaml").write_text(CASE)
    result = run_case(load_case("small.yaml"), RunOptions(gate="bitwise")).result
    assert result.rerun == "align run small.yaml --gate bitwise"
    assert rerun_all("runs/small/latest/report.html") == [["error"]]


@pytest.mark.stack
def test_the_command_of_a_run_that_was_to_write_a_baseline(cli, rerun_all):
    """Without its --env the sides would agree, and without --no-baseline the absent baseline would be an error."""
    Path("small.yaml").write_text(CASE)
    Path("scale.py").write_text(PATCH)
    assert cli("freeze", "small.yaml", "--env", "SCALE=2").status == 1
    own_page = Path("runs/small/latest/report.html").resolve()
    cli("report", "runs", "--history", "history")
    assert rerun_all(own_page, "report/report.html", "report/report.md") == [["factor"]] * 3


@pytest.mark.stack
def test_the_command_of_an_audit(cli, rerun_all):
    Path("small.yaml").write_text(CASE)
    Path("scale.py").write_text(PATCH.replace('out * float(os.environ.get("SCALE", 1))', "out + out.flip([1])"))
    done = cli("audit", "small.yaml", "--side", "right", "--check", "later_tokens", "--json")
    [finding] = done.json["findings"]
    assert (finding["name"], finding["audit"]) == ("model.norm", "later_tokens")
    own_page = Path("runs/small.audit/latest/report.html").resolve()
    cli("report", "runs", "--history", "history")
    assert rerun_all(own_page, "report/report.html", "report/report.md") == [[finding["cause_kind"]]] * 3
