"""Reaching what a module computes between its children: by a function that is replaced only while it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from alignment.errors import AlignError
from alignment.patches.registry import wrap


def replace_during(caller: Any, method: str, owner: Any, function: str, replacement: Callable[..., Any]) -> None:
    """While `caller.method` runs, `owner.function` is `replacement`, which gets the function of that moment first."""
    if function not in vars(owner):
        raise AlignError(f"cannot tap {owner.__name__}.{function}: the installed library has no such function")

    @wrap(caller, method)
    def scoped(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        saved = vars(owner)[function]
        setattr(owner, function, functools.partial(replacement, getattr(owner, function)))
        try:
            return original(*args, **kwargs)
        finally:
            setattr(owner, function, saved)
