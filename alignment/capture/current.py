"""The process's one session. Like the frameworks' hooks that look it up, this state is global."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from alignment.capture.session import Session

sessions: dict[int, Session] = {}  # by process, so that a forked data loader finds none


def session() -> Session | None:
    found = sessions.get(os.getpid())
    return None if found is None or found.done else found


def training() -> Session | None:
    """The session, between a step's first forward pass and its update."""
    found = session()
    return None if found is None or found.recorder.paused else found
