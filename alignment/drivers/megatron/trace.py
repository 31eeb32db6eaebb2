"""A timeline of one rank's passes in Chrome's trace format, which Perfetto opens.

Each forward and backward pass is one event. `pid` is the rank, times are wall-clock microseconds, and `args` holds
`step`, `microbatch` (its place in the global batch) and `chunk` (the virtual stage). The file is also written after an
exception, where the pass that raised has `failed: true`.
"""

from __future__ import annotations

import collections
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules

from alignment.files import write_atomic
from alignment.patches.registry import wrap


def _first(tensors: Any) -> torch.Tensor:
    return tensors[0] if isinstance(tensors, list) else tensors


class Trace:
    """Wall-clock times line the ranks up."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._path, self._rank, self._step = folder / f"trace.rank{rank}.json", rank, 0
        self._events: list[dict[str, Any]] = []
        self._started: collections.Counter[int] = collections.Counter()  # this step's forward passes, by chunk
        self._origins: dict[int, dict[str, Any]] = {}  # a backward pass is told only the tensor that a forward made
        wrap(schedules, "forward_step")(self._forward)
        wrap(schedules, "backward_step")(self._backward)

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        """The file is written after each step, since a rank that is killed never reaches the end."""
        self._step = number
        self._started.clear()
        try:
            yield
        finally:
            write_atomic(self._path, json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}))

    def _forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        chunk = kwargs.get("vp_stage") or 0
        rank, size = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        where = {"step": self._step, "microbatch": self._started[chunk] * size + rank, "chunk": chunk}
        self._started[chunk] += 1
        with self._timed("forward", where):
            result = original(*args, **kwargs)
        self._origins[id(_first(result[0]))] = where
        return result

    def _backward(self, original: Callable[..., Any], inputs: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._timed("backward", dict(self._origins.pop(id(_first(outputs))))):
            return original(inputs, outputs, *args, **kwargs)

    @contextlib.contextmanager
    def _timed(self, direction: str, where: dict[str, Any]) -> Iterator[None]:
        event = {"name": f"{direction} {where['microbatch']}", "cat": direction, "ph": "X"}
        start = time.time_ns() // 1000
        try:
            yield
            torch.cuda.synchronize()  # or a GPU's pass would end when its last kernel is queued
        except BaseException:
            where["failed"] = True
            raise
        finally:
            duration = time.time_ns() // 1000 - start
            self._events.append({**event, "pid": self._rank, "tid": 0, "ts": start, "dur": duration, "args": where})
