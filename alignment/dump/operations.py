"""Traces: the operations that led to chosen tensors, with their source lines and results. A dump may hold one."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alignment.dump.keys import Key
from alignment.errors import AlignError
from alignment.files import write_atomic

MOST_VALUES = 1 << 20  # of one result
_BUCKETS = 251.3  # no round number, so that values with few digits spread too


class Line(NamedTuple):
    file: str
    number: int


@dataclass(eq=False)
class Operation:
    """One result of one call. A value that the trace did not see being made has no lines."""

    name: str  # the framework's own; for a value that a tap passed on, the tap's
    lines: tuple[Line, ...] = ()  # the call, and then its callers, outside the framework
    operands: tuple[int, ...] = ()  # earlier operations, by their place in the trace
    constants: tuple[float, ...] = ()  # the Python floats among its arguments
    shape: tuple[int, ...] = ()
    dtype: str = "float64"
    scale: float = 0.0  # in a backward pass, the gradient of a counted token's loss; otherwise 0
    thinning: int = 0  # `values` has only the elements that `thinned` keeps at this level
    cut: bool = False  # it keeps the gradient from its operand
    tapped_at: tuple[Line, ...] = ()  # the lines of the call of the module whose tap passed it on
    values: np.ndarray | None = field(default=None, repr=False)  # None: not seen, or not kept


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)  # in each rank's order of execution
    ends: dict[Key, list[int]] = field(default_factory=dict)  # the operation that gave a tensor, on each rank

    def leading_to(self, ends: Sequence[int]) -> list[int]:
        seen, pending = set(ends), list(ends)
        while pending:
            fresh = set(self.operations[pending.pop()].operands) - seen
            seen |= fresh
            pending += fresh
        return sorted(seen)


def forward_of(gradient: Key) -> Key:
    """The key of the ends of the forward pass that a wanted gradient flows back through."""
    return gradient._replace(kind=f"before {gradient.kind}")


def thinned(values: np.ndarray, level: int) -> np.ndarray:
    """One in `2 ** level`, chosen by value, so that both sides keep the same ones whatever their layouts."""
    with np.errstate(invalid="ignore"):
        return values[np.modf(np.abs(np.frexp(values)[0]) * _BUCKETS)[0] < 0.5**level] if level else values


def write_trace(dump: Path, rank: int, trace: Trace) -> None:
    """Only the operations that its ends depend on are written."""
    kept = trace.leading_to([end for ends in trace.ends.values() for end in ends])
    place = {old: new for new, old in enumerate(kept)}
    records, arrays = [], {}
    for old in kept:
        operation = trace.operations[old]
        records.append(vars(operation) | {"operands": [place[each] for each in operation.operands], "values": None})
        if operation.values is not None:
            arrays[str(place[old])] = operation.values
    index = {"operations": records, "ends": [[key, [place[end] for end in ends]] for key, ends in trace.ends.items()]}
    arrays["index"] = np.frombuffer(json.dumps(index).encode(), np.uint8)
    np.savez(data := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    write_atomic(dump / f"operations.rank{rank}.npz", data.getvalue())


def read_trace(dump: Path) -> Trace:
    """All ranks' operations as one trace."""
    trace = Trace()
    for path in sorted(dump.glob("operations.rank*.npz")):
        try:
            with np.load(path) as arrays:
                _append(trace, arrays)
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise AlignError(f"{path}: not a trace of operations: {error}") from None
    return trace


def _append(trace: Trace, arrays: Mapping[str, np.ndarray]) -> None:
    index, first, names = json.loads(arrays["index"].tobytes()), len(trace.operations), set(arrays)
    for number, record in enumerate(index["operations"]):
        read = Operation(**record)
        trace.operations.append(
            replace(
                read,
                lines=tuple(Line(*each) for each in read.lines),
                tapped_at=tuple(Line(*each) for each in read.tapped_at),
                operands=tuple(first + each for each in read.operands),
                constants=tuple(read.constants),
                shape=tuple(read.shape),
                values=arrays[str(number)] if str(number) in names else None,
            )
        )
    for key, ends in index["ends"]:
        trace.ends.setdefault(Key(*key), []).extend(first + end for end in ends)
