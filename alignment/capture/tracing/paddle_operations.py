"""Paddle's operations. It has no hook on its dispatcher, but all its functions end in these few tables of kernels."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import paddle

from alignment.capture.tracing.arguments import constants_in, tensors_in
from alignment.capture.tracing.lines import calling_lines
from alignment.capture.tracing.paddle_gradients import Gradients
from alignment.capture.tracing.tracer import Tracer
from alignment.dump.operations import Operation

_OPERATORS = "add radd sub rsub mul rmul div truediv rtruediv floordiv mod pow rpow matmul rmatmul gt ge lt le eq ne"
_METHODS = (
    *(f"__{name}__" for name in _OPERATORS.split()),
    *("_getitem_dygraph", "_setitem_dygraph", "copy_", "clone", "contiguous", "detach"),
)
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", "alltoall_single", "broadcast", "reduce")
_SHAPED_LIKE = re.compile(r"_like$|^copy_$")
_CALLS_WITH_INTEGERS = re.compile(r"__\w+__|scale_?|pow_?")


class _Operations:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self.gradients = tracer, Gradients(tracer)

    def traced(self, name: str, original: Callable[..., Any], *, collective: bool = False) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._tracer.is_near():
                return original(*args, **kwargs)
            with self._tracer.recording() as graph:
                given = [*args, *kwargs.values()]
                if _CALLS_WITH_INTEGERS.fullmatch(name):
                    given = [float(each) if type(each) is int else each for each in given]
                tensors = tensors_in(given[1:] if _SHAPED_LIKE.search(name) else given, paddle.Tensor)
                constants, flows = constants_in(given), self.gradients.flows(tensors)
                operation = Operation(name, calling_lines(), graph.operands(tensors, constants), constants)
                result = original(*args, **kwargs)
                if name == "detach":
                    if flows:
                        graph.cut(operation, args[0], result)
                    return result
                if collective and hasattr(result, "wait"):
                    result.wait()
                in_place = collective or name == "_setitem_dygraph" or (name.endswith("_") and name[0] != "_")
                results = tensors_in(result, paddle.Tensor) or tensors_in(given[:1] * in_place, paddle.Tensor)
                for tensor in results:
                    graph.result(operation, tensor, in_place=in_place)
                self.gradients.used(flows, operation, results)
            return result

        return call

    def applied(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of `PyLayer.apply`."""
        is_wanted = self._tracer.is_near() and not kind.__module__.startswith("alignment.capture.")
        flows = self.gradients.flows(tensors_in([args, kwargs], paddle.Tensor)) if is_wanted else []
        result = super(paddle.autograd.PyLayer, kind).apply(*args, **kwargs)  # type: ignore[misc]
        if flows:
            call = Operation(kind.__name__, calling_lines())
            self.gradients.used(flows, call, tensors_in(result, paddle.Tensor), custom=True)
        return result

    def backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self.gradients.accumulated()
        return result


@contextlib.contextmanager
def following(tracer: Tracer) -> Iterator[None]:
    operations = _Operations(tracer)
    with contextlib.ExitStack() as stack:

        def put(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        for table in (paddle._C_ops, paddle._legacy_C_ops):
            kernels = {name: vars(table)[name] for name in (*table.__all__, "_run_custom_op") if name in vars(table)}
            kernels = {name: each for name, each in kernels.items() if callable(each) and "empty" not in name}
            vars(table).update({name: operations.traced(name, each) for name, each in kernels.items()})
            stack.callback(vars(table).update, kernels)
        for name in _METHODS:
            if hasattr(paddle.Tensor, name):
                put(paddle.Tensor, name, operations.traced(name, getattr(paddle.Tensor, name)))
        for owner in (paddle.distributed, paddle.distributed.stream):
            for name in _COLLECTIVES:
                put(owner, name, operations.traced(name, getattr(owner, name), collective=True))
        put(paddle.autograd.PyLayer, "apply", classmethod(lambda *args, **kwargs: operations.applied(*args, **kwargs)))
        engine = paddle.base.core.eager
        put(engine, "run_backward", functools.partial(operations.backward, engine.run_backward))
        stack.callback(operations.gradients.close)
        yield
