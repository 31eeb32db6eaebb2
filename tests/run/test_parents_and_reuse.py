"""Reused dumps and forked workers together: neither may stand in for code that has changed."""

from pathlib import Path

import pytest

from alignment.launch import parents

pytestmark = pytest.mark.stack


def test_no_framework_starts_when_every_dump_is_reused(project, cli, monkeypatch):
    assert cli("run", "small").status == 0
    monkeypatch.setattr(parents, "_pool", None)
    monkeypatch.setattr(parents, "Parent", lambda key: pytest.fail(f"a parent was started for {key.modules}"))
    done = cli("run", "small", "--json")
    assert done.status == 0 and all(side["reused"] for side in done.json["sides"].values())


def test_an_edit_between_two_runs_of_a_session_reaches_the_workers(project, cli):
    (project / "site").mkdir()
    module = project / "site/sitecustomize.py"

    def run():
        flags = ["--set=train.steps=1", f"--env=PYTHONPATH={module.parent}", "--env=PYTHONDONTWRITEBYTECODE=1"]
        result = cli("run", "small", "--json", *flags).json
        assert result["passed"] and not [note for note in result["notes"] if "not forked" in note]
        log = Path(result["directory"], "left/logs/workerlog.0").read_text()
        return log.splitlines()[0], result["sides"]["left"]["reused"]

    module.write_text("print('first')")
    assert [run(), run()] == [("first", False), ("first", True)]
    module.write_text("print('later')")
    assert [run(), run()] == [("later", False), ("later", True)]
