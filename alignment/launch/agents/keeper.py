"""`python keeper.py COMMAND...`: run a command, and leave none of its processes behind.

The harness holds the other end of standard input and never writes to it. It closes when the harness asks for a stop
or dies, however it dies, and that reaches through srun and `docker run` as well. This file is run by its path and
imports nothing of ours, since it is what puts our package on the command's path.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

GRACE_SECONDS = 3.0
_PR_SET_CHILD_SUBREAPER = 36
_STDIN = 0
Poll = Callable[[], int | None]  # an exit status, once there is one


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def _signal_all(signum: int) -> None:
    for pid in _descendants():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signum)


def _all_ended(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.01)
    except ChildProcessError:
        return True
    return False


def _end_all() -> None:
    if _all_ended(0.01):
        return
    _signal_all(signal.SIGTERM)
    if _all_ended(GRACE_SECONDS):
        return
    # A process may fork between the look and the kill, and one inside a hung driver may never end.
    for _ in range(25):
        _signal_all(signal.SIGKILL)
        if _all_ended(0.2):
            return


@contextlib.contextmanager
def keeping() -> Iterator[Callable[[Poll], int]]:
    """Start processes in this block, and none outlives it. It yields the way to wait for them, or for a stop."""
    # Orphans become our children instead of init's, so even a daemon that left its session is found.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for signum in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda *_: None)

    def keep(poll: Poll) -> int:
        while (status := poll()) is None:
            ready = select.select([_STDIN, signals], [], [])[0]
            if _STDIN in ready or set(os.read(signals, 64)) != {signal.SIGCHLD}:
                return 128 + signal.SIGTERM
        return status if status >= 0 else 128 - status

    try:
        yield keep
    finally:
        _end_all()


def _run(command: list[str], environment: dict[str, str]) -> int:
    with keeping() as keep:
        try:
            # Only what the harness chose to pass is left open.
            child = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, close_fds=False)
        except OSError as error:
            print(f"{command[0]}: {error.strerror}", file=sys.stderr)
            return 127
        assert child.stdin
        with child.stdin:
            return keep(child.poll)


def main(command: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="align-") as scratch:
        # The package's own parent may be the harness's site-packages, whose numpy must not reach a trainer.
        folder = Path(scratch, "path")
        folder.mkdir()
        (folder / "alignment").symlink_to(Path(__file__).resolve().parents[2])
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        return _run(command, {**os.environ, "PYTHONPATH": path, "ALIGN_SCRATCH": scratch})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
