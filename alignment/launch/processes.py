"""Child processes that cannot outlive the harness. agents/keeper.py is the other half."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from alignment.files import strip_colour
from alignment.launch.agents import keeper

KEEPER = str(Path(keeper.__file__).resolve())
POLL_SECONDS = 0.02
TAIL_LINES = 20


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    cwd: Path


class Process:
    """Its output may hold secrets, so it goes to files that have no name."""

    def __init__(self, command: Command, stdout: IO[bytes], stderr: IO[bytes], pass_fds: Sequence[int]) -> None:
        self._stdout, self._stderr = stdout, stderr
        # In a session of its own, Ctrl-C reaches only the harness, which then stops things in order.
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", KEEPER, *command.argv],
            env=command.env,
            cwd=command.cwd,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            pass_fds=pass_fds,
            start_new_session=True,
        )

    def status(self) -> int | None:
        return self._keeper.poll()

    def wait(self, silence: float) -> int | None:
        """The exit status, or None once it has printed nothing for `silence` seconds."""
        printed, since = 0, time.monotonic()
        while (status := self.status()) is None and time.monotonic() - since < silence:
            time.sleep(POLL_SECONDS)
            if (size := _size(self._stdout) + _size(self._stderr)) != printed:
                printed, since = size, time.monotonic()
        return status

    def stdout(self) -> str:
        return text_of(self._stdout)

    def output(self) -> str:
        return self.stdout() + text_of(self._stderr)

    def ask_to_stop(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        if self._keeper.wait() < 0:  # the keeper itself was killed, and tidied nothing
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, signal.SIGKILL)


@contextlib.contextmanager
def started(command: Command, pass_fds: Sequence[int] = ()) -> Iterator[Process]:
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = Process(command, stdout, stderr, pass_fds)
        try:
            yield process
        finally:
            process.stop()


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def text_of(file: IO[bytes]) -> str:
    return strip_colour(os.pread(file.fileno(), _size(file), 0).decode(errors="replace"))


def tail(text: str, count: int = TAIL_LINES) -> str:
    """The last lines of some output, indented to follow a message."""
    lines = [line.rstrip() for line in strip_colour(text).splitlines() if line.strip()]
    return "".join(f"\n    {line[:400]}" for line in lines[-count:])
