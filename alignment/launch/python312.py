"""Find or get Python 3.12, the version that the environments need.

build.sh runs this file before anything is installed, as `python3 -I python312.py UV FOLDER`, so it imports only the
standard library and runs on Python 3.8.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ADVICE = "no Python 3.12 found, and neither uv nor conda-forge could supply one; put a python3.12 on PATH"
_PROBE = "import sys; assert sys.version_info[:2] == (3, 12); print(sys._base_executable)"


def _output(*command: str) -> str:
    """What `command` prints, or nothing if it fails."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return "" if done.returncode else done.stdout.strip()


def _candidates(uv: str, folder: Path) -> Iterator[object]:
    """Cheapest first: nothing is downloaded until everything on the machine has been tried."""
    yield sys.executable
    yield from (Path(entry, "python3.12") for entry in os.get_exec_path())
    # Outside a folder whose .python-version names 3.12, pyenv's shim fails although the interpreter is there.
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from sorted(pyenv.glob("versions/3.12*/bin/python3.12"))
    yield folder / "bin/python3.12"
    find_with_uv = (uv, "python", "find", "--no-project", "--system", "3.12")
    yield _output(*find_with_uv)
    print("getting Python 3.12", file=sys.stderr)
    _output(uv, "python", "install", "--no-bin", "3.12")
    yield _output(*find_with_uv)
    for conda in filter(shutil.which, ("micromamba", "mamba", "conda")):
        _output(conda, "create", "-y", "-p", str(folder), "--override-channels", "-c", "conda-forge", "python=3.12")
        yield folder / "bin/python3.12"


def find(uv: str, folder: Path) -> str | None:
    """An interpreter that is neither a shim nor in a virtual environment. One from conda-forge goes in `folder`."""
    return next(filter(None, (_output(str(python), "-I", "-c", _PROBE) for python in _candidates(uv, folder))), None)


if __name__ == "__main__":
    print(find(sys.argv[1], Path(sys.argv[2]).absolute()) or sys.exit(ADVICE))
