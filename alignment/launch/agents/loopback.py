"""Both frameworks open their rendezvous store on every interface, whatever address they are given."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignment.launch.agents.orders import LOOPBACK

_open_stores: list[Any] = []  # a store serves for as long as it is referenced


def listen(port: int) -> socket.socket:
    return socket.create_server((LOOPBACK, port))


def open_torch_store(listener: socket.socket) -> None:
    """Torch shares one server among the multi-tenant stores of a port, so the launcher's own store will use this."""
    from torch.distributed import TCPStore

    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    _open_stores.append(store)


def open_paddle_store(listener: socket.socket) -> None:
    """Paddle's store takes no socket and no address. Open it on a spare port, then swap our socket in for its own."""
    # The older server polls by descriptor number, and so follows the swap. libuv's would not.
    os.environ.update(FLAGS_tcp_store_using_libuv="0")
    import paddle
    from paddle.base import core

    with contextlib.suppress(ValueError):  # a Paddle without the flag has only the older server
        paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})  # a forked rank is past the import that reads it

    with listener, reserved_port() as spare:
        with _variables(PADDLE_MASTER=f"{LOOPBACK}:{spare}", PADDLE_TRAINERS_NUM="1"):
            store = core.create_or_get_global_tcp_store()
        os.dup2(listener.fileno(), _listener_on(spare), inheritable=False)
    store.set("align/loopback", "1")  # wakes the server, which is still waiting on the old socket


@contextlib.contextmanager
def reserved_port(address: str = LOOPBACK) -> Iterator[int]:
    """A port that the system gives to nobody else while it is held, but on which a server may listen."""
    with socket.socket() as holder:
        holder.bind((address, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


def _listener_on(port: int) -> int:
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError), socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as found:
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and found.getsockname()[1] == port:
                return int(link.name)
    raise RuntimeError("this Paddle did not open its store on PADDLE_MASTER, so it cannot be kept to loopback")


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.update(before)
