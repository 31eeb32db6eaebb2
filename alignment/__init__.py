"""Prove that two training stacks compute the same thing."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from alignment.errors import AlignError

if TYPE_CHECKING:
    from alignment.api import Capture, assert_aligned, capture_model

__version__ = "0.1.0"
__all__ = ["AlignError", "Capture", "assert_aligned", "capture_model"]


def __getattr__(name: str) -> Any:
    """The interface needs numpy, and every process of a captured command imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("alignment.api"), name)
