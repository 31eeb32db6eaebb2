"""Facts about the process that wrote a dump."""

from __future__ import annotations

import importlib.metadata
import platform
import sys
from pathlib import Path
from typing import Any

import alignment

# Import name -> distributions that may provide it.
STACK = {
    "torch": ("torch",),
    "megatron.core": ("megatron-core",),
    "mcore_bridge": ("mcore-bridge",),
    "swift": ("ms-swift",),
    "transformers": ("transformers",),
    "paddle": ("paddlepaddle-gpu", "paddlepaddle"),
    "paddleformers": ("paddleformers",),
    "paddlefleet": ("paddlefleet",),
    "paddlefleet_ops": ("paddlefleet-ops",),
    "numpy": ("numpy",),
}


def _installed(distributions: tuple[str, ...]) -> tuple[str, str | None]:
    for name in distributions:
        try:
            return name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return distributions[-1], None


def process_facts() -> dict[str, Any]:
    """`packages` lists only what this process really imported, and from where."""
    packages = {}
    for module, distributions in STACK.items():
        if file := getattr(sys.modules.get(module), "__file__", None):
            name, version = _installed(distributions)
            packages[name] = {"version": version, "location": str(Path(file).resolve().parent)}
    return {
        "align": alignment.__version__,
        "python": sys.executable,
        "python_version": platform.python_version(),
        "machine": platform.machine(),
        "packages": packages,
    }
