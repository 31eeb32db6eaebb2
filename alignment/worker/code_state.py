"""The code that a worker ran, listed so that the harness can tell when any of it has changed."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from alignment.files import write_atomic


def code_file(dump: Path, rank: int) -> Path:
    return dump.parent / f"code.rank{rank}.json"


def loaded_files() -> set[str]:
    """Every module and shared library that this process has loaded."""
    # Lazy modules import on attribute access, so read their dictionaries directly.
    modules = [
        object.__getattribute__(m, "__dict__") for m in list(sys.modules.values()) if issubclass(type(m), type(sys))
    ]
    files = {file for module in modules if isinstance(file := module.get("__file__"), str)}
    maps = Path("/proc/self/maps")
    if maps.exists():
        files |= {line[line.index("/") :] for line in maps.read_text().splitlines() if ".so" in line and "/" in line}
    return {file for file in files if file.startswith("/")}


def write_code_list(dump: Path, rank: int) -> None:
    """The files that are loaded, and the folders where a new one could shadow them."""
    # Our own modules arrive through a link that does not outlive the run.
    package = Path(__file__).parent.parent
    files = loaded_files() | set(map(str, package.glob("pairing/**/*.json")))  # with the name maps
    link, target = str(package), str(package.resolve())
    files = {file.replace(link, target, 1) for file in files}
    folders = [str(Path(entry).absolute()) for entry in sys.path if Path(entry) != package.parent]
    write_atomic(code_file(dump, rank), json.dumps({"files": sorted(files), "folders": folders}))
