"""Progress on standard error: one line that is rewritten on a terminal, and a line now and then elsewhere."""

from __future__ import annotations

import shutil
import sys
import threading
import time

_QUIET_SECONDS = 10.0


class Progress:
    def __init__(self, title: str) -> None:
        self._title = title
        self._tasks: dict[str, str] = {}
        self._lock = threading.Lock()
        self._started = time.monotonic()
        self._printed = -_QUIET_SECONDS

    def update(self, task: str, state: str | None) -> None:
        """Say what `task` is doing; None when it has ended."""
        with self._lock:
            if state is None:
                self._tasks.pop(task, None)
            else:
                self._tasks[task] = state
            elapsed = time.monotonic() - self._started
            line = f"{self._title} {elapsed:4.0f}s  " + " | ".join(f"{k}: {v}" for k, v in self._tasks.items())
            if sys.stderr.isatty():
                shown = line[: shutil.get_terminal_size().columns - 1] if self._tasks else ""
                print(f"\r\x1b[K{shown}", end="", file=sys.stderr, flush=True)
            elif self._tasks and elapsed - self._printed >= _QUIET_SECONDS:
                self._printed = elapsed
                print(line, file=sys.stderr, flush=True)
