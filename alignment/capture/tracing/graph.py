"""The flow of data between operations. It is followed by content, so it survives views, taps and custom functions."""

from __future__ import annotations

import collections
import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from alignment.capture.adapter import Adapter
from alignment.dump.dtypes import decode
from alignment.dump.operations import MOST_VALUES, Line, Operation, thinned

_MOST_BYTES = 1 << 29  # of values in memory; the oldest make room
_HASHED = 1 << 10  # elements, beside the sum of all


class Seen(NamedTuple):
    """A tensor at one moment. `raw` may share its memory."""

    content: Hashable
    raw: np.ndarray
    dtype: str


class _Write(NamedTuple):
    start: int
    end: int
    operation: int
    tensor: Any  # held, so that no other tensor gets its address


class _Cut(NamedTuple):
    content: Hashable
    operation: int
    tensor: Any  # held, so that no other tensor gets its id


class Graph:
    def __init__(self, adapter: Adapter) -> None:
        self.operations: list[Operation] = []
        self.scale = 0.0  # for the operations to come
        self._adapter = adapter
        self._makers: dict[Hashable, int] = {}  # by content, the latest
        self._passed_on: dict[Hashable, Operation] = {}  # by content, the first tap
        self._numbers: dict[str, int] = {}  # by their digits, so that a NaN is found too
        self._writes: list[_Write] = []
        self._cuts: dict[int, _Cut] = {}
        self._holders: collections.deque[Operation] = collections.deque()
        self._bytes = 0

    def see(self, tensor: Any) -> Seen | None:
        """None for a tensor that is empty, or has no plain values."""
        try:
            raw, dtype = self._adapter.export(tensor)
        except (RuntimeError, TypeError, ValueError):
            return None
        if not raw.size:
            return None
        if raw.dtype.kind == "c":
            raw = np.stack([raw.real, raw.imag], -1)
            dtype = raw.dtype.name
        bits = raw.view(f"u{raw.itemsize}")
        sample = bits if raw.size <= _HASHED else bits.flat[:: raw.size // _HASHED | 1]
        digest = hashlib.sha1(sample.tobytes(), usedforsecurity=False).digest()
        return Seen((raw.shape, dtype, digest, int(bits.sum(dtype=np.uint64))), raw, dtype)

    def maker(self, seen: Seen) -> int | None:
        return self._makers.get(seen.content)

    def knows(self, seen: Seen) -> bool:
        return seen.content in self._makers or seen.content in self._passed_on

    def operand(self, tensor: Any) -> int | None:
        """The operation that made a tensor. One that was not seen being made enters the graph here."""
        if (seen := self.see(tensor)) is None:
            return None
        if (cut := self._cuts.get(id(tensor))) and cut.content == seen.content:
            return cut.operation
        if (known := self.maker(seen)) is not None:
            return known
        tap = self._passed_on.get(seen.content)
        return self.add(tap or self._through_memory(tensor) or Operation(""), seen)

    def operands(self, tensors: Iterable[Any], constants: Iterable[float] = ()) -> tuple[int, ...]:
        found = [*map(self.operand, tensors), *map(self.number, constants)]
        return tuple(each for each in found if each is not None)

    def operands_among(self, values: Sequence[Any]) -> tuple[int, ...]:
        """Of a line of Python, which can only have used tensors of one element."""
        tensors = [
            each for each in values if isinstance(each, self._adapter.tensor_type) and math.prod(each.shape) == 1
        ]
        return self.operands(tensors, [float(each) for each in values if isinstance(each, float)])

    def number(self, value: float) -> int | None:
        """The operation that gave this number. One with few digits may have come from anywhere."""
        return self._numbers.get(value.hex()) if float(f"{value:.6g}") != value else None

    def result(self, call: Operation, tensor: Any, *, in_place: bool = False) -> None:
        """A result that only repeats the one operand is no new value, unless it was written into another tensor."""
        if (seen := self.see(tensor)) and (in_place or (self.maker(seen),) != call.operands):
            number = self.add(call, seen)
            if in_place:
                self._writes.append(_Write(*self._span(tensor), number, tensor))

    def cut(self, call: Operation, tensor: Any, detached: Any) -> None:
        """A detached tensor has its source's content, so it is known by its identity."""
        if (source := self.operand(tensor)) is not None and (seen := self.see(detached)):
            made = replace(self.operations[source], name=call.name, lines=call.lines, constants=(), operands=(source,))
            self._cuts[id(detached)] = _Cut(seen.content, self.add(replace(made, cut=True)), detached)

    def add(self, call: Operation, seen: Seen | None = None) -> int:
        operation, number = replace(call, scale=self.scale), len(self.operations)
        self.operations.append(operation)
        if seen:
            self._makers[seen.content] = number
            self._keep(operation, seen)
            if seen.raw.size == 1:
                self._numbers[float(decode(seen.raw, seen.dtype).item()).hex()] = number
        return number

    def add_number(self, call: Operation, value: float) -> int:
        return self.add(call, Seen(value, np.array(value, np.float64), "float64"))

    def pass_on(self, tensor: Any, tap: str, lines: tuple[Line, ...] = ()) -> None:
        """Both sides continue from this value, so the operations before it no longer matter."""
        if seen := self.see(tensor):
            self._makers.pop(seen.content, None)
            self._passed_on.setdefault(seen.content, Operation(tap, tapped_at=lines))

    def forget(self) -> None:
        """Whatever comes next starts afresh."""
        for known in (self._makers, self._passed_on, self._numbers, self._cuts, self._writes):
            known.clear()

    def _keep(self, operation: Operation, seen: Seen) -> None:
        values = decode(seen.raw, seen.dtype)
        operation.shape, operation.dtype = values.shape, seen.dtype
        operation.thinning = max(0, math.ceil(math.log2(values.size / MOST_VALUES)))
        operation.values = (
            np.array(thinned(values, operation.thinning))[:MOST_VALUES] if operation.thinning else values.copy()
        )
        self._holders.append(operation)
        self._bytes += operation.values.nbytes
        while self._bytes > _MOST_BYTES:
            oldest = self._holders.popleft()
            self._bytes -= 0 if oldest.values is None else oldest.values.nbytes
            oldest.values = None

    @staticmethod
    def _span(tensor: Any) -> tuple[int, int]:
        return (start := tensor.data_ptr()), start + math.prod(tensor.shape) * tensor.element_size()

    def _through_memory(self, tensor: Any) -> Operation | None:
        """A tensor may have been changed through a view of a part of it, or through a buffer that it is a part of."""
        start, end = self._span(tensor)
        writes = [each for each in self._writes if each.start < end and start < each.end]
        last: Operation | None = None
        earlier: Sequence[int] = ()
        for write in writes:
            last = replace(self.operations[write.operation], values=None)
            if write.end - write.start <= end - start:
                earlier = (*earlier, write.operation)
                last.operands = tuple(earlier)
            else:  # the buffer's other parts are of no concern
                small = (each for each in last.operands if math.prod(self.operations[each].shape) == 1)
                last.operands = (*earlier, *small) if earlier else last.operands
                earlier = [self.add(last)] if write is not writes[-1] else earlier
        return last
