"""Python imports this at start-up, in every process of a command that `align capture` runs.

It has to parse on any Python 3, since a training script may start tools of its system's.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def _follow() -> None:
    """Load our package by its path: the folder that holds it may be the harness's site-packages."""
    spec = importlib.util.spec_from_file_location("alignment", _HERE.parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["alignment"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["alignment"])
    importlib.import_module("alignment.capture.start").wait_for_frameworks()


def _run_displaced() -> None:
    """Import the sitecustomize that Python would have found without this one."""
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _HERE]
    if importlib.machinery.PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


try:
    if os.environ.get("ALIGN_CAPTURE") and sys.version_info >= (3, 10):
        _follow()
finally:
    _run_displaced()
