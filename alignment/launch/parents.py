"""Parents: processes that have imported a framework, and wait to be forked. agents/parent.py is the other half."""

from __future__ import annotations

import contextlib
import json
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.launch.agents.parent import MESSAGE_BYTES
from alignment.launch.processes import KEEPER, POLL_SECONDS, Command, started

_PROGRAM = str(Path(KEEPER).with_name("parent.py"))
_MOST_IDLE = 6  # each holds up to 1 GiB


class CannotFork(Exception):
    """Its message is the reason. This is not an error: the worker starts as a new process instead."""


class Outdated(CannotFork):
    """This parent cannot be forked any more, but a new one might."""


@dataclass(frozen=True)
class Key:
    """Workers share a parent only if all of this is equal."""

    python: str
    env: tuple[tuple[str, str], ...]
    modules: tuple[str, ...]
    watched: tuple[str, ...]  # variables that each worker gets only after the fork
    second: bool  # a worker that is to repeat another must not share its memory layout


class Parent:
    def __init__(self, key: Key) -> None:
        self.users = 0
        self.refusal: str | None = None
        self._readers: dict[str, list[str]] | None = None
        self._unanswered = 0
        self._talking = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        plan = {"modules": key.modules, "watched": key.watched, "started_ns": time.time_ns()}
        with theirs:
            command = Command([key.python, _PROGRAM, str(theirs.fileno()), json.dumps(plan)], dict(key.env), Path("/"))
            self._process = self._stack.enter_context(started(command, pass_fds=[theirs.fileno()]))
        self._stack.enter_context(self._socket)

    def readers(self, keep_waiting: Callable[[], None]) -> dict[str, list[str]]:
        """Wait for the imports, and say which modules read which watched variables. `keep_waiting` raises to end it."""
        while self._readers is None and not self.refusal:
            keep_waiting()
            with self._talking:
                if self._readers is None and not self.refusal and self._has_spoken():
                    self._hear_of_imports()
        if self.refusal:
            raise CannotFork(self.refusal)
        return self._readers or {}

    def _has_spoken(self) -> bool:
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        return bool(waiting.poll(POLL_SECONDS * 1000))

    def _hear_of_imports(self) -> None:
        message = self._receive()
        if not message:
            self.refusal = "the process that was to import its framework failed"
        elif threads := message["threads"]:
            self.refusal = f"importing its framework started threads ({', '.join(sorted(set(threads)))})"
        else:
            self._readers = message["readers"]

    def fork(self, request: dict[str, Any], descriptors: Sequence[int], keep_waiting: Callable[[], None]) -> int:
        """The process id of a new node."""
        with self._talking:
            try:
                socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
                self._unanswered += 1
                while self._unanswered:  # an earlier caller may have given up before its answer came
                    if self._has_spoken():
                        answer = self._receive()
                        self._unanswered -= 1
                    else:
                        keep_waiting()
            except OSError:
                answer = {}
        if "pid" not in answer:
            raise Outdated(f"{answer['changed']} keeps changing" if answer else "its parent process ended")
        return int(answer["pid"])

    def _receive(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._socket.recv(MESSAGE_BYTES) or "{}"))
        except ConnectionError:
            return {}

    def ask_to_stop(self) -> None:
        self._process.ask_to_stop()

    def stop(self) -> None:
        self._stack.close()


class Pool:
    def __init__(self) -> None:
        self._current: dict[Key, Parent] = {}  # the one that was used longest ago first
        self._retired: list[Parent] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def parent(self, key: Key) -> Iterator[Parent]:
        """The key's parent, which is started if there is none, and is not stopped during the block."""
        with self._lock:
            parent = self._current.pop(key) if key in self._current else Parent(key)
            self._current[key] = parent
            parent.users += 1
        try:
            yield parent
        finally:
            with self._lock:
                parent.users -= 1
                idle = [each for each, its_parent in self._current.items() if not its_parent.users]
                self._retired += [self._current.pop(each) for each in idle[:-_MOST_IDLE]]
                unused = [each for each in self._retired if not each.users]
                self._retired = [each for each in self._retired if each.users]
            _stop(unused)

    def retire(self, key: Key, parent: Parent) -> None:
        """The next worker gets a new parent. This one stops once the workers that it has forked are done."""
        with self._lock:
            if self._current.get(key) is parent:
                self._retired.append(self._current.pop(key))

    def close(self) -> None:
        _stop([*self._current.values(), *self._retired])


def _stop(parents: Sequence[Parent]) -> None:
    for parent in parents:
        parent.ask_to_stop()
    for parent in parents:
        parent.stop()


_pool: Pool | None = None


def current_pool() -> Pool | None:
    return _pool


@contextlib.contextmanager
def warm_parents() -> Iterator[None]:
    """Workers are forked only inside this block, and no parent outlives it. An inner block shares the outer one's."""
    global _pool
    if _pool:
        yield
        return
    pool = _pool = Pool()
    try:
        yield
    finally:
        _pool = None
        pool.close()
