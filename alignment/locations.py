"""Where cases, baselines and environments live, in a checkout and in an installed package."""

from __future__ import annotations

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
RECIPES = "recipes"  # stands for the name of a case in a run of two recipes, and so names its folder
AUDIT_SUFFIX = ".audit"  # follows the name of a case in the name of its audit


def checkout() -> Path | None:
    return PACKAGE.parent if (PACKAGE.parent / "build.sh").is_file() else None


def bundled() -> Path:
    """The folder that holds the project's own configs/ and baselines/."""
    return checkout() or PACKAGE / "bundled"


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "align")


def environments() -> Path:
    """The folder that holds the `torch` and `paddle` environments."""
    if chosen := os.environ.get("ALIGN_ENVS"):
        return Path(chosen).absolute()
    root = checkout()
    return root / ".envs" if root else cache() / "envs"
