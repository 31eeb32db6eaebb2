"""Saying which library failed, and why."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from alignment.errors import AlignError


@contextlib.contextmanager
def done_by(library: str, action: str) -> Iterator[None]:
    """Model code may raise any kind of exception. The traceback goes to the log."""
    try:
        yield
    except AlignError:
        raise
    except Exception as error:
        traceback.print_exc()
        last = traceback.extract_tb(error.__traceback__)[-1]
        reason = next(iter(str(error).strip().splitlines()), "")
        where = "/".join(Path(last.filename).parts[-2:])
        raise AlignError(
            f"{library} cannot {action}: {type(error).__name__}: {reason} ({where}, line {last.lineno})"
        ) from error
