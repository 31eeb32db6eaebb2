"""Python's own arithmetic. Loss scales and clip factors are often plain floats, which no framework sees."""

from __future__ import annotations

import linecache
import math
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from alignment.capture.tracing.graph import Graph
from alignment.capture.tracing.lines import calling_lines, is_open, line_of
from alignment.dump.operations import Operation

_NAME = re.compile(r"[A-Za-z_]\w*")


class Floats:
    """Adds to the graph each new float that a line assigns or returns, made from the variables that the line names."""

    def __init__(self, graph: Graph, is_wanted: Callable[[], bool]) -> None:
        self._graph, self._is_wanted, self._earlier = graph, is_wanted, sys.gettrace()
        sys.settrace(self._called)

    def stop(self) -> None:
        sys.settrace(self._earlier)

    def _called(self, frame: FrameType, event: str, _: Any) -> Any:
        if not (is_open(frame.f_code.co_filename) and self._is_wanted()):
            return None
        line, before = 0, dict(frame.f_locals)

        def step(frame: FrameType, event: str, returned: Any) -> Any:
            nonlocal line, before
            now = dict(frame.f_locals)
            fresh = {name: value for name, value in now.items() if value is not before.get(name)}
            for name, value in (*fresh.items(), (frame.f_code.co_name, returned)) if line else ():
                if isinstance(value, float) and self._is_new(float(value)):
                    self._add(name, float(value), frame, line, before)
            line, before = frame.f_lineno, now
            return step

        return step

    def _is_new(self, value: float) -> bool:
        return math.isfinite(value) and float(f"{value:.6g}") != value and self._graph.number(value) is None

    def _add(self, name: str, value: float, frame: FrameType, line: int, variables: dict[str, Any]) -> None:
        named = [variables.get(word) for word in _NAME.findall(linecache.getline(frame.f_code.co_filename, line))]
        lines = (line_of(frame, line), *calling_lines(frame)[1:])
        self._graph.add_number(Operation(name, lines, self._graph.operands_among(named)), value)
