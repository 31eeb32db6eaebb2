"""`python parent.py SOCKET PLAN`: import some modules once, then fork a node for each request on the socket.

Every message is one JSON object. The first says whether this process is fit to be forked, and which watched variables
its imports read. Each later one answers a request, with the new node's process id or with a file that has changed.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from alignment.launch.agents import forked, preload, trainer

MESSAGE_BYTES = 1 << 17


def _printed() -> bytes:
    """What this process has written so far. The harness has pointed both streams at files."""
    sys.stdout.flush()
    sys.stderr.flush()
    return b"".join(os.pread(stream, os.fstat(stream).st_size, 0) for stream in (1, 2))


def _serve(harness: socket.socket, code: preload.LoadedCode) -> None:
    inherited = forked.Inherited(_printed(), {signum: signal.getsignal(signum) for signum in forked.SIGNALS})
    signal.signal(signal.SIGCHLD, lambda *_: _reap())
    signal.signal(signal.SIGTERM, lambda *_: _leave())
    while True:
        request, descriptors, _, _ = socket.recv_fds(harness, MESSAGE_BYTES, 2)
        if not request:
            return
        answer: dict[str, object]
        if changed := code.changed():
            answer = {"changed": changed}
        elif pid := preload.fork():
            answer = {"pid": pid}
        else:
            harness.close()
            forked.become_node(json.loads(request), *descriptors, inherited=inherited)
        for descriptor in descriptors:
            os.close(descriptor)
        harness.send(json.dumps(answer).encode())


def _reap() -> None:
    """A node gives its status to the harness itself."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _leave(pid: int = os.getpid()) -> NoReturn:
    """Libraries remove their temporary files at exit. Freeing their objects as well would take a second."""
    if pid == os.getpid():  # a node has this handler too, until its keeper replaces it
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        atexit._run_exitfuncs()
    os._exit(0)


def main(harness: socket.socket, modules: list[str], watched: list[str], started_ns: int) -> NoReturn:
    harness.set_inheritable(False)
    os.chdir(os.environ["ALIGN_SCRATCH"])
    if sys.path[0] == str(Path(__file__).parent):
        del sys.path[0]
    code = preload.LoadedCode(started_ns)
    trainer.supply_argument_defaults()
    readers = preload.import_all(modules, set(watched))
    code.settle()
    harness.send(json.dumps({"threads": preload.lost_threads(), "readers": readers}).encode())
    _serve(harness, code)
    _leave()


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), **json.loads(sys.argv[2]))
