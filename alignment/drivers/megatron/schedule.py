"""Which microbatch Megatron's schedule is working on. Under 1F1B, forward and backward passes of several interleave."""

from __future__ import annotations

import collections
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules

from alignment.capture.recorder import Recorder
from alignment.files import write_atomic
from alignment.patches.registry import patch, wrap

_SCHEDULES = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")


class Pass(NamedTuple):
    direction: str  # forward or backward
    microbatch: int  # its place in the global batch
    chunk: int  # the virtual pipeline stage


Observer = Callable[[Pass], contextlib.AbstractContextManager[None]]
_observers: list[Observer] = []


def observe_passes(observer: Observer) -> None:
    """Run each forward and backward pass inside `observer(pass)`."""
    watch_schedule()
    if observer not in _observers:
        _observers.append(observer)


def _observed(current: Pass, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for observer in _observers:
            stack.enter_context(observer(current))
        return step(*args, **kwargs)


def _first(tensors: Any) -> torch.Tensor:
    return tensors[0] if isinstance(tensors, list) else tensors


@patch
def watch_schedule() -> None:
    """A backward step is told only a tensor. Remember which forward step made it."""
    started: collections.Counter[int] = collections.Counter()  # forward passes so far, by chunk
    origins: dict[int, Pass] = {}

    def schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        started.clear()
        origins.clear()
        return original(*args, **kwargs)

    for name in _SCHEDULES:
        wrap(schedules, f"forward_backward_{name}")(schedule)

    @wrap(schedules, "forward_step")
    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        chunk = kwargs.get("vp_stage") or 0
        rank, size = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        current = Pass("forward", started[chunk] * size + rank, chunk)
        started[chunk] += 1
        result = _observed(current, original, *args, **kwargs)
        origins[id(_first(result[0]))] = current
        return result

    @wrap(schedules, "backward_step")
    def backward(original: Callable[..., Any], inputs: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        current = origins.pop(id(_first(outputs)))._replace(direction="backward")
        return _observed(current, original, inputs, outputs, *args, **kwargs)


def follow_microbatches(recorder: Recorder) -> None:
    """Keep the recorder on the microbatch at hand. Whatever runs forward within a backward pass is a recomputation."""

    @contextlib.contextmanager
    def attribute(current: Pass) -> Iterator[None]:
        recorder.micro, recorder.recomputing = current.microbatch, current.direction == "backward"
        try:
            yield
        finally:
            recorder.micro, recorder.recomputing = None, False

    observe_passes(attribute)


class Trace:
    """One rank's passes in Chrome's trace format, which Perfetto opens. Wall-clock times line the ranks up."""

    def __init__(self, folder: Path, rank: int, recorder: Recorder) -> None:
        self._path, self._rank, self._recorder = folder / f"trace.rank{rank}.json", rank, recorder
        self._events: list[dict[str, Any]] = []
        observe_passes(self._time)

    @contextlib.contextmanager
    def _time(self, current: Pass) -> Iterator[None]:
        where = {"step": self._recorder.step, "microbatch": current.microbatch, "chunk": current.chunk}
        event = {"name": f"{current.direction} {current.microbatch}", "cat": current.direction, "ph": "X"}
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

    def write(self) -> None:
        write_atomic(self._path, json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}))
