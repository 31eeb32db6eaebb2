"""Torch's operations, as its dispatcher sees them: in the forward pass, the backward pass and the optimizer."""

from __future__ import annotations

import bisect
import linecache
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from alignment.capture.tracing.arguments import constants_in, tensors_in
from alignment.capture.tracing.graph import Graph
from alignment.capture.tracing.lines import calling_lines
from alignment.capture.tracing.tracer import Tracer
from alignment.dump.operations import Line, Operation

_UNWRITTEN = re.compile(r"empty|send|recv|barrier|record_|resize|^set_|^is_|^_local_scalar|^equal")
_SHAPED_LIKE = re.compile(r"_like$|^new_")
_ARITHMETIC = re.compile(r"(add|r?sub|mul|div|pow)_?")
_FORMULA = re.compile(r"\w+Backward\d")
_DETACHES = re.compile(r"\.detach\b|\.data\b")


class _Mode(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        # Autograd numbers its nodes as it makes them. Each has the lines that made it, if those were traced.
        self._nodes: list[int] = []
        self._makers: list[tuple[Line, ...] | None] = []
        self._collective: tuple[Line, ...] | None = None  # the lines of the last operation, if it was one

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lines = self._lines() if self._tracer.is_on else None
        if lines is None or _UNWRITTEN.search(name := func.overloadpacket.__name__):
            return func(*args, **kwargs)
        if func.namespace != "c10d" and lines == self._collective:  # gloo copies the result again when it is waited for
            return func(*args, **kwargs)
        self._collective = lines if lines and func.namespace == "c10d" else None
        with self._tracer.recording() as graph, torch._C.DisableTorchFunction():
            if name == "detach":  # autograd calls it too, for what it saves
                result = func(*args, **kwargs)
                if lines and not graph.scale and _DETACHES.search(linecache.getline(*lines[0])):
                    graph.cut(Operation(name, lines), args[0], result)
                return result
            return _traced(graph, Operation(self._running_node() or name, lines), func, args, kwargs)

    @staticmethod
    def _running_node() -> str:
        """Of the framework's own backward formulas, which no line of Python stands for."""
        node = torch._C._current_autograd_node()
        return node.name() if node is not None and _FORMULA.fullmatch(node.name()) and not calling_lines() else ""

    def _lines(self) -> tuple[Line, ...] | None:
        """None where the operation is not to be traced."""
        tracer, node = self._tracer, torch._C._current_autograd_node()
        if node is None or tracer.in_module or torch.is_grad_enabled():  # forward, or a recomputation
            lines = calling_lines() if tracer.is_near() else None
            if (newest := torch.autograd._get_sequence_nr() - 1) > (self._nodes or [-1])[-1]:
                self._nodes.append(newest)
                self._makers.append(lines)
            return lines
        if not (tracer.wants_backward and tracer.is_near()):
            return None
        at = bisect.bisect_left(self._nodes, node._sequence_nr())
        made = self._makers[at] if at < len(self._nodes) else ()  # or it is a parameter's
        if node.name() == "_CutBackward":  # after a tap's node, the engine adds up a tensor's gradients
            return made or ()
        return None if made is None else (*calling_lines(), *made)


def _traced(graph: Graph, call: Operation, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    parts = list(_parts(func.overloadpacket.__name__, args, kwargs))
    calls = [_with_operands(graph, call, part) for part in parts]
    result = func(*args, **kwargs)
    is_collective = func.namespace == "c10d"
    if is_collective:
        for work in tensors_in(result, torch.ScriptObject):
            torch.distributed.Work.unbox(work).wait()
    written = tensors_in(args[0] if is_collective else list(_written(func, args, kwargs)), torch.Tensor)
    for number, tensor in enumerate(written or tensors_in(result, torch.Tensor)):
        graph.result(calls[number % len(calls)], tensor, in_place=bool(written))
    return result


def _parts(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[list[Any]]:
    """The arguments of each of the operations that one call may do on lists of tensors."""
    given = [*args, *(value for key, value in kwargs.items() if key != "out")]
    if name.startswith(("_foreach_", "_fused_")) and isinstance(args[0], list) and args[0]:
        for number in range(count := len(args[0])):
            yield [each[number] if isinstance(each, list) and len(each) == count else each for each in given]
    elif _ARITHMETIC.fullmatch(name):
        yield [float(each) if type(each) is int else each for each in given]
    else:
        yield given[1:] if _SHAPED_LIKE.search(name) or name in ("copy_", "fill_", "zero_") else given


def _with_operands(graph: Graph, call: Operation, given: list[Any]) -> Operation:
    constants = constants_in(given)
    return Operation(call.name, call.lines, graph.operands(tensors_in(given, torch.Tensor), constants), constants)


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    for number, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield args[number] if number < len(args) else kwargs.get(argument.name)


def following(tracer: Tracer) -> TorchDispatchMode:
    return _Mode(tracer)
