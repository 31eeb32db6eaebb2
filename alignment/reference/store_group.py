"""A process group for Paddle on a CPU, whose ranks exchange tensors through the rendezvous store.

Paddle's gloo cannot serve a pipeline. All its groups meet under the same keys of the store, so a second group may read
the first's addresses. It also lacks the batched sends and receives that the schedules use.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import socket
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import core

_COMBINE = {core.ReduceOp.SUM: paddle.add, core.ReduceOp.MAX: paddle.maximum, core.ReduceOp.MIN: paddle.minimum}


def _send_without_delay() -> None:
    """The store writes each request in several pieces, and by default TCP holds the later ones back for 40 ms.

    Paddle does not hand out the store's sockets, so this sets the option on all of the worker's.
    """
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError), socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as found:
            found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class _Finished:
    def wait(self) -> None:
        pass


def _overwrite(tensor: paddle.Tensor, values: paddle.Tensor) -> _Finished:
    tensor.detach().copy_(values.reshape(tensor.shape).astype(tensor.dtype), True)
    return _Finished()


class StoreGroup:
    """Has those methods of Paddle's `ProcessGroup` that Fleet calls. A send never waits, and a receive always does."""

    def __init__(self, store: Any, key: str, rank: int, size: int) -> None:
        self._store, self._key, self._rank, self._size = store, key, rank, size
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()
        self._batched: list[tuple[paddle.Tensor, int]] = []
        _send_without_delay()

    def name(self) -> str:
        return "STORE"

    def _next_key(self, sender: int, receiver: int) -> str:
        self._counts[sender, receiver] += 1
        return f"align/{self._key}/{sender}/{receiver}/{self._counts[sender, receiver]}"

    def _put(self, tensor: paddle.Tensor, receiver: int) -> None:
        np.save(message := io.BytesIO(), tensor.numpy())
        self._store.set(self._next_key(self._rank, receiver), message.getvalue())

    def _take(self, sender: int) -> paddle.Tensor:
        message = self._store.get(key := self._next_key(sender, self._rank))
        self._store.set(key, "-")  # the store cannot delete a key
        return paddle.to_tensor(np.load(io.BytesIO(message)))

    def _others(self) -> list[int]:
        return [rank for rank in range(self._size) if rank != self._rank]

    def _everyones(self, tensor: paddle.Tensor) -> list[paddle.Tensor]:
        for other in self._others():
            self._put(tensor, other)
        return [tensor.detach() if rank == self._rank else self._take(rank) for rank in range(self._size)]

    def _combined(self, tensor: paddle.Tensor, op: Any) -> paddle.Tensor:
        parts = (each.astype("float32") if each.dtype == paddle.bfloat16 else each for each in self._everyones(tensor))
        return functools.reduce(_COMBINE[op], parts)

    def send(self, tensor: paddle.Tensor, receiver: int, *_: Any) -> _Finished:
        self._put(tensor, receiver)
        return _Finished()

    def recv(self, tensor: paddle.Tensor, sender: int, *_: Any) -> _Finished:
        return _overwrite(tensor, self._take(sender))

    def broadcast(self, tensor: paddle.Tensor, sender: int, *_: Any) -> _Finished:
        if sender != self._rank:
            return self.recv(tensor, sender)
        for other in self._others():
            self._put(tensor, other)
        return _Finished()

    def all_reduce(self, tensor: paddle.Tensor, op: Any, *_: Any) -> _Finished:
        return _overwrite(tensor, self._combined(tensor, op))

    def reduce(self, tensor: paddle.Tensor, receiver: int, op: Any, *_: Any) -> _Finished:
        total = self._combined(tensor, op)
        return _overwrite(tensor, total) if receiver == self._rank else _Finished()

    def all_gather(self, pieces: list[paddle.Tensor], tensor: paddle.Tensor, *_: Any) -> _Finished:
        pieces[:] = [each.clone() for each in self._everyones(tensor)]
        return _Finished()

    def barrier(self, *_: Any) -> _Finished:
        self._everyones(paddle.zeros([1]))
        return _Finished()

    # In a batch the receives come last, or ranks in a ring would wait for each other.
    send_on_calc_stream = send

    def recv_on_calc_stream(self, tensor: paddle.Tensor, sender: int) -> None:
        self._batched.append((tensor, sender))

    def _start_coalescing(self) -> None:
        self._batched = []

    def _end_coalescing(self, *_: Any) -> None:
        for tensor, sender in self._batched:
            self.recv(tensor, sender)
        self._batched = []
