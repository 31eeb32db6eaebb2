"""Watching a launch to its end, whichever executor started it. That end comes promptly, and leaves no process."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from alignment.errors import AlignError
from alignment.files import write_atomic
from alignment.launch.agents.orders import Orders
from alignment.launch.processes import POLL_SECONDS, tail
from alignment.launch.ranks import Rank, cause_is_known, describe_failure, describe_hang
from alignment.launch.side import PreparedSide

# After the first sign of failure: time for an earlier one to be heard, and for files to cross from another node.
_SETTLE_SECONDS = 1.0
# A rank that has lost its peer proves that the peer is going. On a busy machine, the peer's report can take this long.
_CAUSE_SECONDS = 30.0
_STACK_SECONDS = 10.0


class Cancelled(AlignError):
    """The caller stopped this side, usually because the other one failed."""


class Node(Protocol):
    """One node's processes, as an executor hands them over."""

    def status(self) -> int | None: ...
    def output(self) -> str: ...
    def ask_to_stop(self) -> None: ...


class Supervisor:
    def __init__(self, side: PreparedSide, orders: Orders, redact: Callable[[str], str]) -> None:
        self.side, self.orders, self.redact = side, orders, redact
        self.ranks = [Rank(rank, orders.events(rank), orders.log(rank)) for rank in range(orders.world_size)]
        self.nodes: list[Node] = []
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Supervisor:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._stop()

    def add(self, node: contextlib.AbstractContextManager[Node]) -> None:
        self.nodes.append(self._stack.enter_context(node))

    def supervise(self, timeout: float, on_progress: Callable[[str], None], cancel: threading.Event) -> None:
        heard, printed, launcher_ended = time.monotonic(), 0, math.inf
        while True:
            statuses = [node.status() for node in self.nodes]  # first, so that no rank's last word is missed
            news = [rank.update() for rank in self.ranks]
            for line in news[0]:
                on_progress(line)
            now = time.monotonic()
            if any(news) or (self.orders.framework is None and printed != (printed := self.ranks[0].log_size())):
                heard = now
            if any(rank.failed for rank in self.ranks):
                self._wait_for_the_cause(cancel)
                raise self._error(describe_failure(self.ranks))
            if all(rank.ended for rank in self.ranks):
                return
            if cancel.is_set():
                raise Cancelled(f"side {self.side.name}: cancelled")
            if any(statuses) or None not in statuses:
                launcher_ended = min(launcher_ended, now)
                if not self.side.hosts or now - launcher_ended > _SETTLE_SECONDS:
                    raise self._error(self._describe_lost_launcher())
            if now - heard > timeout:
                raise self._error(self._describe_hang(timeout))
            cancel.wait(POLL_SECONDS)

    def _stop(self) -> None:
        for node in self.nodes:
            node.ask_to_stop()
        # Read before the stop takes effect: a launcher's complaints about being stopped would only mislead.
        output = self._launcher_output()
        if output and not all(rank.status == 0 for rank in self.ranks):
            with contextlib.suppress(AlignError):
                write_atomic(Path(self.orders.log_dir, "launcher.log"), output)

    def _wait_for_the_cause(self, cancel: threading.Event) -> None:
        """No rank is stopped during this wait, so the rank that failed first can still report its own error."""

        def all_ended() -> bool:
            return all(rank.ended for rank in self.ranks)

        def no_more_to_hear() -> bool:
            return all_ended() or cancel.is_set() or any(node.status() is not None for node in self.nodes)

        self._wait_until(lambda: no_more_to_hear() or cause_is_known(self.ranks), _CAUSE_SECONDS)
        self._wait_until(all_ended, _SETTLE_SECONDS)

    def _wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for rank in self.ranks:
                rank.update()

    def _describe_hang(self, timeout: float) -> str:
        if self.orders.framework is None:  # a user's command has no handler for the signal, and would die of it
            return describe_hang(self.ranks, timeout)
        running = [dataclasses.replace(rank) for rank in self.ranks]  # the signal may end a rank that is starting
        self.orders.stack_request.touch()
        self._wait_until(lambda: all(rank.ended or rank.stack() for rank in self.ranks), _STACK_SECONDS)
        time.sleep(0.1)  # for the rest of the last stack
        return describe_hang(running, timeout)

    def _describe_lost_launcher(self) -> str:
        status = next((status for node in self.nodes if (status := node.status())), 0)
        waiting = ", ".join(str(rank.number) for rank in self.ranks if not rank.ended)
        return f"the launcher ended with status {status} before rank {waiting} did{tail(self._launcher_output())}"

    def _launcher_output(self) -> str:
        return self.redact("".join(node.output() for node in self.nodes))

    def _error(self, message: str) -> AlignError:
        return AlignError(self.redact(f"side {self.side.name}: {message}"))
