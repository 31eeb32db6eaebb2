"""Which lines of the call stack an engineer can change: none of the framework's, Python's or the capture's."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType

from alignment.dump.classes import Definition
from alignment.dump.operations import Line

_DEPTH = 4
_PACKAGE = Path(__file__).parents[2]
_OURS = ("capture", "worker", "launch", "dump", "pairing", "spec", "patches/registry.py", "patches/emulation.py")
_FRAMEWORKS = ("torch", "paddle", "numpy", "decorator")
_ENGINE = "run_backward"  # the code that calls it did not make the node that is running
_HANDS_ON = re.compile(r"(return |\w+ = )?[\w.]+\((\w+, )*\*args, \*\*kwargs\)")
_MODES = ("__torch_function__", "__torch_dispatch__")


@functools.cache
def is_open(file: str) -> bool:
    if file.startswith("<"):
        return False
    path = Path(file).resolve()
    closed = [_PACKAGE.resolve() / each for each in _OURS]
    for name in _FRAMEWORKS:
        if source := getattr(sys.modules.get(name), "__file__", None):
            closed.append(_root(Path(source).resolve()))
    is_python = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()) and "site-packages" not in path.parts
    return not is_python and not any(path.is_relative_to(each) for each in closed)


def _root(source: Path) -> Path:
    return source.parent if source.name == "__init__.py" else source


@functools.cache
def _absolute(file: str) -> str:
    return os.path.realpath(file)


def line_of(frame: FrameType, number: int | None = None) -> Line:
    return Line(_absolute(frame.f_code.co_filename), number or frame.f_lineno or 0)


@functools.cache
def _passes_on(code: CodeType, number: int) -> bool:
    """Whether the line is in a wrapper, and only hands on whatever call that was given."""
    return code.co_name in _MODES or bool(_HANDS_ON.fullmatch(linecache.getline(code.co_filename, number).strip()))


def calling_lines(frame: FrameType | None = None) -> tuple[Line, ...]:
    """The innermost first."""
    lines: list[Line] = []
    frame = frame or sys._getframe(1)
    while frame and len(lines) < _DEPTH and _ENGINE not in frame.f_code.co_names:
        if is_open(frame.f_code.co_filename) and not _passes_on(frame.f_code, frame.f_lineno):
            lines.append(line_of(frame))
        frame = frame.f_back
    return tuple(lines)


def definition_of(owner: object, method: str) -> Definition:
    """Its class, and the method that is in effect, which a patch may have replaced. Our own wrappers do not count."""
    function = inspect.unwrap(getattr(owner, method, None) or type(owner))
    if code := getattr(function, "__code__", None):
        return Definition(type(owner).__name__, _absolute(code.co_filename), code.co_firstlineno)
    return Definition(type(owner).__name__, getattr(sys.modules.get(type(owner).__module__), "__file__", None) or "", 0)
