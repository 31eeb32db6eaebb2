"""Whether a case needs a package that only some machines have."""

from __future__ import annotations

import contextlib
import subprocess
from pathlib import Path

from alignment.case.schema import Case
from alignment.errors import AlignError
from alignment.launch.layers import Layers
from alignment.launch.pins.receipt import Receipt
from alignment.launch.prepare import interpreter
from alignment.launch.profiles import load_platform
from alignment.spec.backends import BACKENDS

_ABSENT = 3
_LOOK = f"import importlib.util, sys; sys.exit(0 if importlib.util.find_spec(sys.argv[1]) else {_ABSENT})"


def absent_package(case: Case) -> str | None:
    """A package that is certainly absent and that nobody asked for. In any doubt the case runs, and may fail."""
    for name, side in case.sides.items():
        package = BACKENDS[side.backend].gpu_package if side.backend else ""
        if package and not (case.launch.hooks or case.launch.container or _is_pinned(package)):
            with contextlib.suppress(AlignError, OSError):
                if _lacks(case, name, package):
                    return package
    return None


def _is_pinned(package: str) -> bool:
    try:
        receipt = Receipt.load()
    except AlignError:
        return True
    return receipt is not None and package in receipt.components


def _lacks(case: Case, name: str, package: str) -> bool:
    side = case.sides[name]
    python = interpreter(side, name, BACKENDS[side.backend or ""].framework)
    layers = Layers(case, name, case.launch, {}, Path.cwd(), nodes=1, in_container=False)
    variables = layers.resolve(load_platform("cpu"), "cpu", {}).values()
    done = subprocess.run([python, "-c", _LOOK, package], env=variables, cwd="/", capture_output=True, check=False)
    return done.returncode == _ABSENT
