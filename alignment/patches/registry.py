"""Named changes to third-party libraries. Each applies once, fails if its target moved, and is listed in the dump."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from alignment.errors import AlignError

P = ParamSpec("P")

# Like the libraries that it describes, this is state of the whole process.
_applied: list[str] = []


def patch(function: Callable[P, None]) -> Callable[P, None]:
    """Mark a function as a patch. Its docstring says what it works around."""
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    @functools.wraps(function)
    def apply_once(*args: P.args, **kwargs: P.kwargs) -> None:
        if name in _applied:
            return
        try:
            function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise AlignError(
                f"patch {name} does not fit the installed library; its target has moved: {error}"
            ) from error
        _applied.append(name)

    return apply_once


def applied() -> list[str]:
    return list(_applied)


def wrap(owner: Any, attribute: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.attribute`, which must exist, by the decorated function. That gets the original first."""
    original = getattr(owner, attribute)

    def install(replacement: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, attribute, wrapper)

    return install
