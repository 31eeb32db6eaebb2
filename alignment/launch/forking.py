"""The fork executor: a side's ranks are forked from a parent that has imported the framework.

A parent lasts for one `align run`, one `align freeze` or one pytest session. Its imports start while the inputs are
being written, and none starts for a side whose dumps are all reused. Megatron's parent holds the patches without which
its libraries cannot be imported. Seeds, the lift, the accuracy patches and the user's `patch` come after the fork.

- Workers share a parent only if their interpreter, backend and whole environment are equal, except for the launcher's
  rank variables, WANDB_DIR and PYTEST_CURRENT_TEST. If an import reads one of those, the side uses `process`. Three
  known loggers may read the rank, so all forked ranks log as much as rank 0. Reads by compiled code are not seen.
- If an import leaves threads running, fails, or outlasts the `timeout`, the side uses `process`. A note says why.
- Before each fork the parent checks every module and shared library that it loaded, and the folders on its import path.
  After a change a new parent starts. Data files that an import read are not checked.
- The runs of `prove_determinism` come from a second parent, so they share no memory layout with those that they repeat.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from alignment.launch.agents.orders import ORDERS, RANK_VARIABLES, Orders
from alignment.launch.parents import CannotFork, Key, Outdated, Pool, current_pool
from alignment.launch.processes import text_of
from alignment.launch.side import PreparedSide

# These differ between workers that are otherwise alike. A parent has none of them, and each worker gets its own after
# the fork. That is sound only if no import reads them, so the parent watches for that.
_SET_AFTER_FORK = (ORDERS, "WANDB_DIR", "PYTEST_CURRENT_TEST", *RANK_VARIABLES)


def can_fork(side: PreparedSide) -> bool:
    # A GPU's driver starts at import and does not survive a fork. Without a fixed hash seed each real rank orders its
    # sets in its own way, and forked ranks, which share one seed, would hide a fault that depends on that.
    seeded = side.environment.values().get("PYTHONHASHSEED", "").isdecimal()
    local = not side.container and not side.hosts
    return bool(
        current_pool() and side.executor == "fork" and side.preload and side.device == "cpu" and local and seeded
    )


def _key(side: PreparedSide, env: Mapping[str, str], *, second: bool) -> Key:
    assert side.preload
    shared = sorted((name, value) for name, value in env.items() if name not in _SET_AFTER_FORK)
    return Key(side.python, tuple(shared), side.preload.modules, _SET_AFTER_FORK, second)


def start_importing(side: PreparedSide, *, second: bool = False) -> None:
    """Start the side's parent now, so that its imports overlap with whatever comes before the first worker."""
    if can_fork(side) and (pool := current_pool()):
        with pool.parent(_key(side, side.environment.values(), second=second)):
            pass


class ForkedNode:
    """It is to the supervisor what a `processes.Process` is. agents/forked.py is the other half."""

    def __init__(self, line: socket.socket, output: IO[bytes]) -> None:
        self.pid: int | None = None
        self._line, self._output = line, output
        self._status: int | None = None

    def status(self, flags: int = socket.MSG_DONTWAIT) -> int | None:
        if self._status is None:
            with contextlib.suppress(BlockingIOError):
                self._status = int(self._line.recv(16, flags) or -signal.SIGKILL)
        return self._status

    def output(self) -> str:
        return text_of(self._output)

    def ask_to_stop(self) -> None:
        self._line.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        self.ask_to_stop()
        if self.pid and self.status(0) == -signal.SIGKILL:  # the node itself was killed, and tidied nothing
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def forked(
    side: PreparedSide, orders: Orders, env: Mapping[str, str], keep_waiting: Callable[[], None], *, second: bool
) -> Iterator[ForkedNode]:
    """Raises CannotFork before any rank has started, if a forked rank might differ from a new process."""
    pool, key = current_pool(), _key(side, env, second=second)
    assert pool
    with contextlib.ExitStack() as stack:
        try:
            node = stack.enter_context(_fork(pool, key, side, orders, env, keep_waiting))
        except Outdated:
            node = stack.enter_context(_fork(pool, key, side, orders, env, keep_waiting))
        yield node


@contextlib.contextmanager
def _fork(
    pool: Pool, key: Key, side: PreparedSide, orders: Orders, env: Mapping[str, str], keep_waiting: Callable[[], None]
) -> Iterator[ForkedNode]:
    own = {name: value for name, value in env.items() if name in _SET_AFTER_FORK}
    ranks = [orders.rank_variables(rank) for rank in range(orders.world_size)]
    request = {"cwd": str(Path(orders.log_dir)), "env": own, "ranks": ranks}
    with pool.parent(key) as parent, tempfile.TemporaryFile() as output:
        _require_unread(side, parent.readers(keep_waiting), {*own, *ranks[0]})
        line, theirs = socket.socketpair()
        with line:
            node = ForkedNode(line, output)
            try:
                with theirs:
                    node.pid = parent.fork(request, [theirs.fileno(), output.fileno()], keep_waiting)
            except Outdated:
                pool.retire(key, parent)
                raise
            try:
                yield node
            finally:
                node.stop()


def _require_unread(side: PreparedSide, readers: Mapping[str, list[str]], variables: set[str]) -> None:
    assert side.preload
    for name in sorted(variables):
        for module in readers.get(name, ()):
            if module not in side.preload.loggers:
                raise CannotFork(f"{module} reads {name} as it is imported")
