import itertools
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from alignment.cli.main import main
from alignment.dump.keys import Key
from alignment.result import Finding, GateState, HeatMap, Result, Row, Side, Source

MODULE = "model.layers.1.norm"


class Page(HTMLParser):
    """An HTML file as a parser sees it: its elements, its visible text and its scripts."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.scripts, self._texts, self._inside = [], [], [], None
        self.feed(path.read_text())
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self._inside = tag

    def handle_endtag(self, tag):
        self._inside = None

    def handle_data(self, data):
        if self._inside != "style":
            (self.scripts if self._inside == "script" else self._texts).append(data)

    def find(self, tag, style=None):
        return [at for name, at in self.elements if name == tag and style in (None, *at.get("class", "").split())]

    @property
    def tone(self):
        return self.find("header")[0]["class"]

    @property
    def table(self):
        return json.loads(self.scripts[0])


@pytest.fixture(scope="session")
def read_page():
    return Page


@pytest.fixture(scope="session")
def make_result():
    """A small result, each one started later than the one before."""
    clock = itertools.count()

    def make(verdict="rounding", case="tiny", *, module=MODULE, commit="a" * 40, paddle="3.3", variables=(), **fields):
        bad = verdict == "diverged"
        rows = [
            Row(Key(1, None, "weight", "embed.weight"), "bitwise", limit=1e-10),
            Row(Key(1, 0, "output", "embed"), "rounding", 1e-16, 2e-16, 1e-10),
            Row(Key(1, 0, "output", module), *(("diverged", 4e-6, 5e-6) if bad else ("rounding", 1e-15, 1e-15)), 1e-10),
        ]
        finding = Finding(
            step=1,
            phase="forward",
            name=module,
            cause="norm epsilon differs",
            tensor=module,
            kind="output",
            native={"torch": "decoder.layers.1.q_norm", "paddle": module},
            baseline={"torch": "matches", "paddle": "moved"},
            rel_l2=4e-6,
            limit=1e-10,
            isolated=True,
            heat_map=HeatMap(rows="token", columns="channel", extent=(2, 2), cells=[[0, 1e-6], [1e-9, 1e-6]]),
        )
        info = {"packages": {"paddlepaddle": {"version": paddle, "location": "site"}}}
        sides = {
            "torch": Side(backend="megatron", losses={1: 5.5, 2: 5.25}),
            "paddle": Side(backend="paddle", losses={1: 5.5, 2: 5.26}, info=info, environment=dict(variables)),
        }
        usual = {
            "compared": 3,
            "differing": int(bad),
            "max_error": rows[-1].error,
            "findings": [finding] * bad,
            "rows": rows,
            "sides": sides,
            "gate_state": GateState(sources={"torch/megatron-core": Source(checked_out_commit=commit)}),
        }
        known = {"started": f"2026-01-01T00:00:00.{next(clock):06}Z", "rerun": f"align run {case}"}
        crashed = {"error": "paddle crashed"}
        return Result(case=case, verdict=verdict, **known | (crashed if verdict == "error" else usual) | fields)

    return make


@pytest.fixture
def save(tmp_path):
    """Put a result where `align run` would, or with no result leave what a killed run does."""
    stamps = itertools.count()

    def save(result, case=None):
        directory = tmp_path / "runs" / (case or result.case) / f"20260101-{next(stamps):06}"
        directory.mkdir(parents=True)
        if result:
            result.save(directory)
        latest = directory.with_name("latest")
        latest.unlink(missing_ok=True)
        latest.symlink_to(directory.name)
        return directory

    return save


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Run `align report` in the test's folder, and return report.json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ALIGN_TRACEBACK", "1")

    def report(*arguments):
        Path("report/report.json").unlink(missing_ok=True)
        status = main(["report", *map(str, arguments)])
        data = json.loads(Path("report/report.json").read_text(), parse_constant=pytest.fail)
        assert data["exit_status"] == status
        return data

    return report


@pytest.fixture
def night(save, report):
    """Run some cases in a folder that keeps earlier nights' runs, and add that folder to the history."""
    numbers = itertools.count(1)

    def night(*results, options=(), alone=False):
        if alone:
            shutil.rmtree("runs")
        for result in results:
            save(result)
        return report("runs", "--history", "history", "--label", f"n{next(numbers)}", *options)

    return night
