"""A node that is forked from a parent. It has the keeper, ranks and trainers of any node, but starts no interpreter."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import io
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NoReturn

from alignment.launch.agents import keeper, loopback, preload, rank, trainer
from alignment.launch.agents.orders import Orders

SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Inherited:
    """What a trainer would have if it had done the parent's imports itself."""

    output: bytes
    handlers: dict[signal.Signals, Any]


class _Child:
    """A forked process, with as much of `subprocess.Popen` as a keeper and a rank use."""

    def __init__(self, task: Callable[[], int], stdout: IO[bytes] | None = None) -> None:
        self.stdout, self._status = stdout, None
        self.pid = preload.fork()
        if not self.pid:
            _exit_after(task)

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, options))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])  # type: ignore[assignment]
        return self._status

    def wait(self) -> int:
        return self.poll(0) or 0

    def send_signal(self, signum: int) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signum)


def _exit_after(task: Callable[[], int]) -> NoReturn:
    """A forked process must never return into its parent's code."""
    status = 1
    try:
        status = task()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def become_node(request: dict[str, Any], line: int, output: int, *, inherited: Inherited) -> NoReturn:
    """`line` takes the place of a keeper's standard input, and carries the node's exit status back."""

    def node() -> int:
        os.setsid()
        _redirect(line, 0)
        _redirect(output, 1, 2)
        os.chdir(request["cwd"])
        os.environ.update(request["env"])
        with keeper.keeping() as keep:
            status = keep(_start_ranks(request["ranks"], inherited))
        os.write(0, str(status).encode())
        return status

    _exit_after(node)


def _redirect(descriptor: int, *streams: int) -> None:
    for stream in streams:
        os.dup2(descriptor, stream)
    os.close(descriptor)


def _start_ranks(variables: list[dict[str, str]], inherited: Inherited) -> Callable[[], int | None]:
    """Returns the way to ask for the node's exit status, which like a launcher's is known once one rank is lost."""
    orders = Orders.received()
    # Listening before any rank starts saves an early one from being refused, and from sleeping before it tries again.
    with loopback.listen(orders.port) as listener:
        ranks = [
            _Child(functools.partial(_rank, own, listener, inherited, serves=number == 0))
            for number, own in enumerate(variables)
        ]

    def status() -> int | None:
        statuses = [each.poll() for each in ranks]
        return next(filter(None, statuses), None if None in statuses else 0)

    return status


def _rank(variables: dict[str, str], listener: socket.socket, inherited: Inherited, *, serves: bool) -> int:
    signal.set_wakeup_fd(-1)
    _redirect(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ.update(variables)
    if not serves:
        listener.close()

    def start(command: list[str]) -> _Child:
        reading, writing = os.pipe()
        stdout = os.fdopen(reading, "rb")

        def train() -> int:
            stdout.close()
            _redirect(writing, 1, 2)
            return _train(command, listener if serves else None, inherited)

        with listener:
            child = _Child(train, stdout)
        os.close(writing)
        return child

    return rank.main(start)


def _train(command: list[str], listener: socket.socket | None, inherited: Inherited) -> int:
    """Do what `python -m trainer ARGUMENT...` would, from the interpreter's start to its exit."""
    for signum, handler in inherited.handlers.items():
        signal.signal(signum, signal.SIG_DFL if handler is None else handler)
    sys.stderr.buffer.write(inherited.output)
    sys.stderr.flush()
    atexit._clear()  # what the imports asked for belongs to the parent, whose later children still need their files
    importlib.invalidate_caches()
    sys.path.insert(0, os.getcwd())  # noqa: PTH109
    sys.argv = command[2:]
    try:
        trainer.run(listener)
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        if status and not isinstance(leaving.code, int):
            print(leaving.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        status = 1
    _finish()
    return status & 0xFF


def _finish() -> None:
    """The part of an interpreter's exit that others can see. The rest frees objects, which takes a second."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    files = [each for each in gc.get_objects() if issubclass(type(each), io.TextIOWrapper | io.BufferedIOBase)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            file.flush()
    ctypes.CDLL(None).fflush(None)
