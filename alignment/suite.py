"""What `pytest alignment/` collects: one set of tests for each case file. `alignment.plugin` wires it in."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from alignment import locations
from alignment.baseline.store import Store
from alignment.case.discovery import find_cases
from alignment.case.load import LoadedCase, case_argument, load_case
from alignment.errors import AlignError
from alignment.folders.directory import drop_dumps, failure, record_failure
from alignment.launch.optional import absent_package
from alignment.launch.parents import warm_parents
from alignment.report.terminal import render
from alignment.result import Result
from alignment.run.against_baseline import BASELINE
from alignment.run.case_run import SIDES_AGREE, RunOptions, run_case
from alignment.run.determinism import CAPTURE_OFF, REPEAT


def _runs_folder(config: pytest.Config) -> Path:
    return config.invocation_params.dir / str(config.getoption("align_out"))


class BundledCases(pytest.File):
    def collect(self) -> Iterator[pytest.Collector]:
        found = find_cases([locations.bundled() / "configs"], _runs_folder(self.config))
        for path, name in found.names.items():
            yield CaseTests.from_parent(self, name=name, case_file=path, clash=found.clash(path), bundled=True)
        for path in found.others:
            self.warn(
                pytest.PytestCollectionWarning(f"{path}: not run, because it has no `sides` and so is not a case")
            )


class UserCase(pytest.File):
    def __init__(self, *, case: str, clash: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case, self._clash = case, clash

    def collect(self) -> Iterator[pytest.Collector]:
        yield CaseTests.from_parent(self, name=self._case, case_file=self.path, clash=self._clash)


class CaseTests(pytest.Collector):
    """The tests of one case, which share one run of it."""

    def __init__(self, *, case_file: Path, clash: str | None, bundled: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case_file, self._clash, self._bundled = case_file, clash, bundled
        self.shown_by: str | None = None  # the test whose failure gives the whole result

    def collect(self) -> Iterator[pytest.Item]:
        self.add_marker("stack")
        names = [SIDES_AGREE, BASELINE]
        # A file that does not load fails its own tests. An error here would stop every other case too.
        with contextlib.suppress(AlignError):
            names += [REPEAT, CAPTURE_OFF] * self._loaded.case.prove_determinism
            if not (self._loaded.case.needs_baseline or Store.beside(self._loaded.path).lifted.exists()):
                names.remove(BASELINE)
            if self._loaded.case.heavy:
                self.add_marker("heavy")
        return (CheckItem.from_parent(self, name=name) for name in names)

    @functools.cached_property
    def absent_package(self) -> str | None:
        """A user's own case is a gate that they chose, so it is never left out."""
        with contextlib.suppress(AlignError):
            return absent_package(self._loaded.case) if self._bundled else None
        return None

    @functools.cached_property
    def _loaded(self) -> LoadedCase:
        if self._clash:
            raise AlignError(self._clash)
        return dataclasses.replace(load_case(self._case_file), alias=self.name)

    @functools.cached_property
    def result(self) -> Result:
        config = self.config
        until_the_session_ends = contextlib.ExitStack()
        until_the_session_ends.enter_context(warm_parents())
        config.add_cleanup(until_the_session_ends.close)
        root = _runs_folder(config)
        capture = config.pluginmanager.getplugin("capturemanager")
        try:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                options = RunOptions(gate=config.getoption("align_gate"), root=root)
                result = run_case(self._loaded, options).result
        except AlignError as error:
            result = failure(self.name, str(error))
            rerun = "" if self._clash else shlex.join(["align", "run", case_argument(self._case_file)])
            with contextlib.suppress(AlignError):  # the folder of runs may be what is wrong
                result = record_failure(self.name, str(error), root=root, rerun=rerun)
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
            pytest.fail(render(result, verbose=self.config.getoption("verbose") > 0), pytrace=False)
        reason = check.detail if check else "not checked, because the run failed before it"
        pytest.fail(f"{result.case}: {reason}; see {self.parent.shown_by}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.parent.name}: {self.name}"


def deselect_what_cannot_run(config: pytest.Config, items: list[pytest.Item]) -> tuple[list[str], bool]:
    """Take out the cases that need an absent package. Returns a line for each, and whether one was asked for.

    Then nothing runs.
    """
    cases = {item.parent.name: item.parent for item in items if isinstance(item, CheckItem)}
    absent = {name: case for name, case in cases.items() if case.absent_package}
    kept = [item for item in items if item.parent not in absent.values()]
    refused = bool(absent) and (not kept or any(_is_named(config, name) for name in absent))
    if absent:
        config.hook.pytest_deselected(items=[item for item in items if refused or item.parent in absent.values()])
        items[:] = [] if refused else kept
    outcome = "nothing was run" if refused else "deselected"
    lines = [
        f"align: {outcome}, because {name} needs {case.absent_package}, which is not installed"
        for name, case in absent.items()
    ]
    return lines, refused


def _is_named(config: pytest.Config, name: str) -> bool:
    """By its test id, or by a word of `-k` that fits no other case."""
    others = {path.stem for path in (locations.bundled() / "configs").glob("*.yaml")} - {name}
    words = set(re.findall(r"[\w.]+", config.getoption("keyword").lower()))
    by_word = any(word in name and not any(word in other for other in others) for word in words)
    return by_word or any(name in argument.split("::") for argument in config.args)
