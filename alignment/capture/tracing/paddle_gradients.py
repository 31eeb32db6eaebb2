"""Paddle's backward pass. Its engine shows no operations, so each gradient is assigned to lines of the forward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import paddle

from alignment.capture.tracing.tracer import Tracer
from alignment.dump.operations import Operation


@dataclass
class _Use:
    call: Operation
    results: list[Flow]
    custom: bool  # a PyLayer, whose backward is traced like any other code


@dataclass
class Flow:
    """One tensor's gradient."""

    tensor: paddle.Tensor  # held, so that no other gets its id
    uses: list[_Use] = field(default_factory=list)
    arrived: list[int] = field(default_factory=list)  # a parameter has one for each microbatch


class Gradients:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._flows: dict[int, Flow] = {}
        self._hooks: list[Any] = []

    def flows(self, tensors: Sequence[paddle.Tensor], *, new: bool = False) -> list[Flow]:
        """Of those that take a gradient. A tensor that was changed in place needs a `new` one."""
        if not (self._tracer.wants_backward and paddle.is_grad_enabled()):
            return []
        wanted = [each for each in tensors if not each.stop_gradient and each.is_floating_point()]
        for tensor in wanted:
            if new or id(tensor) not in self._flows:
                flow = self._flows[id(tensor)] = Flow(tensor)
                self._hooks.append(tensor.register_hook(functools.partial(self._arrive, flow)))
        return [self._flows[id(each)] for each in wanted]

    def used(
        self, flows: list[Flow], call: Operation, results: Sequence[paddle.Tensor], *, custom: bool = False
    ) -> None:
        """A call that returns its operand, as a cast to the same type does, has used nothing."""
        if not call.name.endswith(("_", "_dygraph")) or call.name.startswith(("__", "_getitem")):
            results = [each for each in results if not any(each is flow.tensor for flow in flows)]
        if flows and (made := self.flows(results, new=True)):
            for flow in flows:
                flow.uses.append(_Use(call, made, custom))

    def _arrive(self, flow: Flow, gradient: paddle.Tensor | None) -> None:
        if gradient is None or not self._tracer.is_on:
            return
        with self._tracer.recording() as graph:
            uses, flow.uses = flow.uses, []
            shares = [share for use in uses if (share := self._share(use, tuple(gradient.shape)))]
            seen = graph.see(gradient)
            if not (seen and shares) or graph.knows(seen):
                flow.arrived += graph.operands([gradient])
            elif len(shares) == 1:
                flow.arrived.append(graph.add(shares[0], seen))
            else:
                unseen = (graph.add(replace(each, shape=seen.raw.shape, dtype=seen.dtype)) for each in shares)
                flow.arrived.append(graph.add(Operation("add", shares[0].lines, tuple(unseen)), seen))

    def _share(self, use: _Use, shape: tuple[int, ...]) -> Operation | None:
        operands = [number for result in use.results for number in result.arrived]
        if operands and use.custom:
            later = list(enumerate(self._tracer.graph.operations))[max(operands) + 1 :]
            operands += [number for number, each in later if each.shape == shape and each.operands][-1:]
        name = f"{use.call.name.strip('_')}_backward"
        return replace(use.call, name=name, operands=(*operands, *use.call.operands)) if operands else None

    def accumulated(self) -> None:
        """After a backward pass, in which the engine has added each parameter's gradient to the earlier ones."""
        with self._tracer.recording() as graph:
            for flow in self._flows.values():
                if flow.arrived and flow.tensor.is_leaf and flow.tensor.grad is not None:
                    graph.result(Operation("add", operands=tuple(flow.arrived)), flow.tensor.grad)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
