"""When to trace: in one step, near the tensors that were asked for."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alignment.capture.tracing.floats import Floats
from alignment.capture.tracing.graph import Graph
from alignment.capture.tracing.lines import calling_lines
from alignment.capture.tracing.totals import parts_of
from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.operations import Operation, Trace, forward_of, write_trace

if TYPE_CHECKING:
    from alignment.capture.session import Session

_MOST_OPERATIONS = 200_000


class Tracer:
    """The framework's own part, `torch_operations` or `paddle_operations`, asks it what to add to the graph."""

    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self.graph = Graph(session.stack.adapter)
        self._regions = {Key(*each[:4]): each[4] for each in session.options.trace}
        self._origins = {Key(*each[:4]): each[5] for each in session.options.trace}
        self._ends: dict[Key, list[int]] = {}
        self._following = contextlib.ExitStack()
        self._step = 0  # that is being followed
        self._start = 0  # the first operation of its passes, and later of its update
        self._updating = self.busy = self.wants_backward = False
        self._near: dict[tuple[object, ...], bool] = {}

    def begin_microbatch(self) -> None:
        keys = [key for key in self._regions if key.step == self._recorder.step]
        if not keys or self._step:
            return
        self._step, self._updating, self._start = self._recorder.step, False, len(self.graph.operations)
        self.wants_backward = any(key.phase == "backward" for key in keys)
        framework = importlib.import_module(f"alignment.capture.tracing.{self._session.stack.framework}_operations")
        self._following.enter_context(framework.following(self))
        if any(not self._regions[key] or key.phase == "update" or "loss" in key.name for key in keys):
            self._following.callback(Floats(self.graph, lambda: not self._session.scopes and self.is_near()).stop)

    def end_step(self) -> None:
        self._following.close()
        self.graph.forget()
        self._step = 0

    def write(self, dump: Path, rank: int) -> None:
        write_trace(dump, rank, Trace(self.graph.operations, self._ends))

    @property
    def is_on(self) -> bool:
        return bool(self._step) and not self.busy and len(self.graph.operations) < _MOST_OPERATIONS

    @property
    def in_module(self) -> bool:
        return bool(self._session.scopes)

    def is_near(self) -> bool:
        """Whether the code that is running may lead to a wanted tensor without passing a tap."""
        if not self.is_on:
            return False
        session = self._session
        in_pass = session.in_forward or self._recorder.recomputing
        module = session.scopes[-1].native if session.scopes else ""
        if (place := (self._step, self._recorder.micro, self._updating, in_pass, module)) not in self._near:
            self._near[place] = any(self._leads_to(key, in_pass, module) for key in self._regions)
        return self._near[place]

    def _leads_to(self, key: Key, in_pass: bool, module: str) -> bool:
        if key.step != self._step or key.micro not in (None, self._recorder.micro):
            return False
        if key.phase == "update":  # a router's bias is updated before the optimizer steps
            return not in_pass
        region = self._regions[key]
        is_near = not module or f"{region}.".startswith(f"{module}.") or module.startswith(f"{region}.")
        return is_near and not self._updating

    @contextlib.contextmanager
    def recording(self) -> Iterator[Graph]:
        """What runs meanwhile is the capture's own, or the inside of one operation."""
        recorder, outer, self.busy = self._recorder, self.busy, True
        self.graph.scale = recorder.scale_of(recorder.micro) if recorder.recomputing else 0.0
        try:
            yield self.graph
        finally:
            self.busy = outer

    def tap(self, keys: Sequence[Key], tensor: Any, observe: Callable[[], Any]) -> Any:
        """`observe` records a tensor, and returns the one to go on with."""
        if not (self.is_on and keys):
            return observe()
        with self.recording() as graph:
            for key in self._regions.keys() & keys:
                if key not in self._ends and (seen := graph.see(tensor)):
                    handed = Operation("argument", calling_lines(), graph.operands([tensor]))
                    is_argument = key.kind in ("input", "output", "choice")  # the call itself may be at fault
                    self._ends[key] = [graph.add(handed, seen)] if is_argument else list(handed.operands)
            for key in self._backward_through(keys[0]):
                self._ends.setdefault(forward_of(key), []).extend(graph.operands([tensor]))
            passed, key = observe(), keys[0]
            if key.kind == "grad" and not self._updating:
                self._updating, self._start = True, len(graph.operations)
            if passed is not tensor and self._is_used(key):
                graph.pass_on(passed, f"{key.name} ({key.kind})", calling_lines())
        return passed

    def pass_on_parts(self, gradients: Sequence[Any]) -> None:
        """A tap may hand on the terms of the gradient that it was shown, in place of their sum."""
        for gradient in gradients if self.is_on else ():
            with self.recording() as graph:
                graph.pass_on(gradient, "one use of a module's input (input_grad)")

    def _backward_through(self, tap: Key) -> Iterator[Key]:
        """The wanted gradients whose module has this tensor in its forward pass."""
        for key, origin in self._origins.items() if tap.kind in ("input", "output") else ():
            module = origin.rpartition(".")[0] if key.kind == "grad" and origin == key.name else origin
            # The gradient of a tensor is not affected by how that tensor was made, unless that has cut it off.
            is_before = (tap.name, tap.kind) in ((module, "input"), (key.name, "output")) and key.kind != "input_grad"
            is_inside = f"{tap.name}.".startswith(f"{module}.") and not is_before
            if key.phase == "backward" and is_inside and tap.micro == (key.micro or 0):
                yield key

    def _is_used(self, tap: Key) -> bool:
        if tap.kind in PARAMETER_KINDS:
            return tap.kind == "grad" and any(key.phase == "update" for key in self._regions)
        return any(key.micro in (None, tap.micro) and key.phase != "update" for key in self._regions)

    def number(self, key: Key, value: float) -> None:
        if key in self._regions and self._step:
            end = self.graph.number(value := float(value))
            if end is None or not self.graph.operations[end].lines:
                is_given = key.name.endswith(".lr")  # a schedule has set it before the step
                parts = () if is_given else parts_of(value, self.graph.operations, self._start)
                end = self.graph.add_number(Operation("", operands=parts), value)
            self._ends[key] = [end]
