"""The parent of one rank. It keeps the rank's log free of secrets, and records when and how the rank ended.

Launchers report whichever failure they notice first, which is often a rank that only lost its peer.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Protocol

from alignment.launch.agents.orders import Orders
from alignment.launch.agents.redact import Redactor
from alignment.spec.protocol import ERROR, PROGRESS

Report = Callable[[str, object], None]


class Child(Protocol):
    stdout: IO[bytes] | None

    def wait(self) -> int: ...
    def send_signal(self, signum: int, /) -> None: ...


def _new_process(command: list[str]) -> Child:
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def _rank(orders: Orders) -> int:
    if orders.world_size == 1:
        return 0
    return int(os.environ["RANK" if orders.framework == "torch" else "PADDLE_TRAINER_ID"])


def _error_message(text: str) -> str:
    try:
        return str(json.loads(text))
    except ValueError:  # another thread wrote into the line
        return text


def _copy_output(output: IO[bytes], log: IO[bytes], report: Report) -> None:
    redact = Redactor(os.environ)
    # With `newline=""` a progress bar's carriage return ends a line too, and is kept.
    for raw in io.TextIOWrapper(output, encoding="utf-8", errors="surrogateescape", newline=""):
        line = redact(raw)
        if ERROR in raw:
            message = redact(_error_message(raw.partition(ERROR)[2].strip()))  # JSON's escapes would hide a secret
            log.write(f"{ERROR}{json.dumps(message)}\n".encode())
            report("error", message)
            continue
        log.write(line.encode(errors="surrogateescape"))
        if PROGRESS in line:
            report("progress", line.partition(PROGRESS)[2].strip())


def _watch(orders: Orders, child: Child, report: Report) -> None:
    """Pass on the harness's request for a stack dump, and do not let the rank outlive a launcher that was killed."""
    parent, asked = os.getppid(), False
    while os.getppid() == parent and orders.mailbox.exists():
        time.sleep(0.1)
        if not asked and orders.stack_request.exists():
            asked = True
            child.send_signal(signal.SIGUSR1)
    with contextlib.suppress(OSError):  # once the harness has removed the mailbox, nobody is listening
        report("error", "its launcher ended first")
    child.send_signal(signal.SIGKILL)


def _or_die(task: Callable[[], None], child: Child) -> None:
    """Without its log, as on a full disk, the rank would block on its output and look hung."""
    try:
        task()
    except OSError as error:
        child.send_signal(signal.SIGKILL)  # the keeper may be gone, and then nobody else would stop it
        print(f"cannot write the log: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(1)


def main(start: Callable[[list[str]], Child] = _new_process) -> int:
    orders = Orders.received()
    rank = _rank(orders)

    def report(kind: str, value: object) -> None:
        with orders.events(rank).open("a") as events:  # closing is what shows a write to other nodes over NFS
            events.write(json.dumps([time.time(), kind, value]) + "\n")

    # Launchers and the keeper signal the rank itself as well. Stay, to log its last words.
    signal.signal(signal.SIGTERM, lambda *_: None)
    log = orders.log(rank).open("wb", buffering=0)
    try:
        child = start(orders.command)
    except OSError as error:
        report("error", f"cannot start {orders.command[0]}: {error.strerror}")
        return 127
    output = child.stdout
    assert output
    copier = threading.Thread(target=_or_die, args=(lambda: _copy_output(output, log, report), child), daemon=True)
    copier.start()
    threading.Thread(target=_watch, args=(orders, child, report), daemon=True).start()
    status = child.wait()
    if status:
        report("failed", status)
    copier.join(2)  # a process that the rank left behind may hold the pipe open for ever
    report("ended", status)
    # A launcher that heard of the failure would stop the other ranks at once, perhaps before the one that caused it
    # has reported. The harness stops them, when it knows whom to blame.
    return int(status != 0 and orders.world_size == 1)


if __name__ == "__main__":
    sys.exit(main())
