"""The pytest plugin. It loads nothing more until a folder of cases is collected, so it is inert elsewhere."""

from __future__ import annotations

from pathlib import Path

import pytest

_SUITE = Path(__file__).resolve().with_name("suite.py")
_FOLDERS = pytest.StashKey[list[Path]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("align", "training alignment")
    group.addoption("--align-cases", action="append", default=[], metavar="DIR", help="run the case files in DIR")
    group.addoption("--align-out", default="runs", metavar="DIR", help="where runs are kept (default: runs)")
    group.addoption("--align-gate", choices=("rounding", "bitwise"), default="rounding", help="what it takes to pass")
    group.addoption("--align-keep", action="store_true", help="keep the dumps of cases that pass")
    parser.addini("align_cases", "folders of case files to run", type="paths")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "heavy: an alignment case that needs a download or much memory")
    given = [config.invocation_params.dir / folder for folder in config.getoption("align_cases")]
    folders = config.stash[_FOLDERS] = [folder.resolve() for folder in (*given, *config.getini("align_cases"))]
    for folder in folders:
        if not [*folder.glob("*.yaml"), *folder.glob("*.yml")]:
            raise pytest.UsageError(f"{folder}: no case files there")
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = [*([] if given else config.args), *map(str, given or folders)]
    else:
        config.args += map(str, given)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.name == _SUITE.name and file_path.resolve() == _SUITE:
        from alignment.suite import BundledCases

        return BundledCases.from_parent(parent, path=file_path)
    if file_path.suffix in (".yaml", ".yml") and file_path.parent.resolve() in parent.config.stash[_FOLDERS]:
        from alignment.suite import UserCase

        return UserCase.from_parent(parent, path=file_path)
    return None
