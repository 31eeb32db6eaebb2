"""The pytest plugin. It loads nothing more until it is given a folder of cases, so it is inert elsewhere."""

from __future__ import annotations

import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from alignment.errors import AlignError, ExitStatus

if TYPE_CHECKING:
    from alignment.case.discovery import Found

_SUITE = Path(__file__).resolve().with_name("suite.py")
_FOUND: pytest.StashKey[Found] = pytest.StashKey()
_DESELECTED: pytest.StashKey[tuple[list[str], bool]] = pytest.StashKey()  # what to say, and whether it is an error


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("align", "training alignment")
    group.addoption("--align-cases", action="append", default=[], metavar="DIR", help="run the case files under DIR")
    group.addoption("--align-out", default="runs", metavar="DIR", help="where runs are kept (default: runs)")
    group.addoption(
        "--align-gate",
        choices=("rounding", "bitwise"),
        default="rounding",
        help="pass within rounding (the default), or only on equal bits",
    )
    group.addoption("--align-keep", action="store_true", help="keep the dumps of cases that pass")
    parser.addini("align_cases", "folders of case files to run", type="paths")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "heavy: an alignment case that needs a download or much memory")
    config.addinivalue_line("markers", "stack: starts a framework, as every alignment case does")
    given = [config.invocation_params.dir / folder for folder in config.getoption("align_cases")]
    folders = [folder.resolve() for folder in (*given, *config.getini("align_cases"))]
    if not folders:
        return
    from alignment.case.discovery import find_cases

    try:
        config.stash[_FOUND] = find_cases(folders, config.invocation_params.dir / config.getoption("align_out"))
    except AlignError as error:
        raise pytest.UsageError(str(error)) from None
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = [*([] if given else config.args), *map(str, given or folders)]
    else:
        config.args += map(str, given)


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """pytest passes over folders such as `dist` and `build`. One that holds cases is entered, unless it is ignored."""
    found = config.stash.get(_FOUND, None)
    if not found or not any(fnmatch(collection_path.name, pattern) for pattern in config.getini("norecursedirs")):
        return None
    folder, ignored = collection_path.resolve(), config.getoption("ignore") or ()
    if any((config.invocation_params.dir / path).resolve() == folder for path in ignored):
        return None
    return False if any(path.is_relative_to(folder) for path in found.names) else None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.name == _SUITE.name and file_path.resolve() == _SUITE:
        from alignment.suite import BundledCases

        return BundledCases.from_parent(parent, path=file_path)
    found = parent.config.stash.get(_FOUND, None)
    if found and (case_file := file_path.parent.resolve() / file_path.name) in found.names:
        from alignment.suite import UserCase

        return UserCase.from_parent(parent, path=file_path, case=found.names[case_file], clash=found.clash(case_file))
    return None


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if suite := sys.modules.get("alignment.suite"):
        config.stash[_DESELECTED] = suite.deselect_what_cannot_run(config, items)
        getattr(config, "workeroutput", {})["align_deselected"] = config.stash[_DESELECTED]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under pytest-xdist only the workers collect."""
    if deselected := getattr(node, "workeroutput", {}).get("align_deselected"):
        node.config.stash[_DESELECTED] = deselected


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.config.stash.get(_DESELECTED, ([], False))[1]:
        session.exitstatus = int(ExitStatus.ERROR)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for line in config.stash.get(_DESELECTED, ([], False))[0]:
        terminalreporter.write_line(line)
    found, home = config.stash.get(_FOUND, None), config.invocation_params.dir
    if found and found.others:
        paths = (str(path.relative_to(home) if path.is_relative_to(home) else path) for path in found.others)
        terminalreporter.write_line(
            f"align: not run, because they have no `sides` and so are not cases: {', '.join(paths)}"
        )
