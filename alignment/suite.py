"""What `pytest alignment/` collects: one set of tests for each case file. `alignment.plugin` wires it in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from alignment import locations
from alignment.case.load import LoadedCase, case_files, load_case
from alignment.errors import AlignError
from alignment.report.terminal import render
from alignment.result import Result
from alignment.run.against_baseline import BASELINE
from alignment.run.case_run import SIDES_AGREE, RunOptions, run_case
from alignment.run.determinism import CAPTURE_OFF, REPEAT
from alignment.run.directory import drop_dumps


class BundledCases(pytest.File):
    def collect(self) -> Iterator[pytest.Collector]:
        for path in case_files(locations.bundled() / "configs"):
            yield CaseTests.from_parent(self, name=path.stem, case_file=path)


class UserCase(pytest.File):
    def collect(self) -> Iterator[pytest.Collector]:
        yield CaseTests.from_parent(self, name=self.path.stem, case_file=self.path)


class CaseTests(pytest.Collector):
    """The tests of one case, which share one run of it."""

    def __init__(self, *, case_file: Path, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case_file = case_file
        self.shown_by: str | None = None  # the test whose failure gives the whole result

    def collect(self) -> Iterator[pytest.Item]:
        names = [SIDES_AGREE, BASELINE]
        # A file that does not load fails its own tests. An error here would stop every other case too.
        with contextlib.suppress(AlignError):
            names += [REPEAT, CAPTURE_OFF] * self._loaded.case.prove_determinism
            if self._loaded.case.heavy:
                self.add_marker("heavy")
        return (CheckItem.from_parent(self, name=name) for name in names)

    @functools.cached_property
    def _loaded(self) -> LoadedCase:
        return load_case(self._case_file)

    @functools.cached_property
    def result(self) -> Result:
        config = self.config
        root = config.invocation_params.dir / config.getoption("align_out")
        capture = config.pluginmanager.getplugin("capturemanager")
        try:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                options = RunOptions(gate=config.getoption("align_gate"), root=root)
                result = run_case(self._loaded, options).result
        except AlignError as error:
            result = Result(case=self.name, verdict="error", error=str(error))
        result.rows = []
        config.add_cleanup(lambda: self._clean_up(result))
        return result

    def _clean_up(self, result: Result) -> None:
        """At the end of the session, so that later cases can reuse the dumps."""
        if result.passed and not self.config.getoption("align_keep"):
            drop_dumps(Path(result.directory))


class CheckItem(pytest.Item):
    parent: CaseTests

    def runtest(self) -> None:
        result = self.parent.result
        self.user_properties += [("case", result.case), ("verdict", result.verdict), ("directory", result.directory)]
        self.user_properties += [("untested", warning) for warning in result.untested]
        check = next((check for check in result.checks if check.name == self.name), None)
        # A result that fails for a reason outside every check must still fail a test.
        if check and check.passed and (result.passed or not all(each.passed for each in result.checks)):
            return
        if self.parent.shown_by in (None, self.name):
            self.parent.shown_by = self.name
            pytest.fail(render(result), pytrace=False)
        reason = check.detail if check else "not checked, because the run failed before it"
        pytest.fail(f"{result.case}: {reason}; see {self.parent.shown_by}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.parent.name}: {self.name}"
