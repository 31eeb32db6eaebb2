"""Editing a library's source for one process, while its installed files stay as they are.

The edited text goes to a copy of the file, with the same line numbers, and each function that changed is given the code
compiled from that copy. Frames and tracebacks then name the copy, which holds the faulty line.
This file runs in a trainer, and needs only the standard library.
"""

from __future__ import annotations

import ast
import gc
import importlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType

RECORD = "seeded.json"
Edit = tuple[str, str]  # a fragment of the library's text, and what replaces it


class SeedingError(Exception):
    pass


def seed(module: str, edits: Sequence[Edit], folder: str) -> None:
    """Edits functions of the module. The copy goes under `folder`, with a record of the statements that changed."""
    installed = str(importlib.import_module(module).__file__)
    before = Path(installed).read_text(encoding="utf-8")
    after = _edited(before, edits, installed)
    relative = Path(*module.split(".")).with_suffix(".py")
    copy = Path(folder, relative)
    _write(copy, after)

    pairs = zip(before.split("\n"), after.split("\n"), strict=True)
    changed = {number for number, (old, new) in enumerate(pairs, 1) if old != new}
    trees = ast.parse(before), ast.parse(after)
    compiled = {_key(code): code for code in _nested(compile(after, str(copy), "exec", dont_inherit=True))}
    for key in {_function_at(trees[0], line, installed) for line in changed}:
        for function in _live(installed, key):
            function.__code__ = compiled[key]
    lines = changed.union(*(_statements(tree, changed) for tree in trees))
    _write(Path(folder, RECORD), json.dumps({"file": relative.as_posix(), "lines": sorted(lines)}))


def _edited(text: str, edits: Sequence[Edit], file: str) -> str:
    for old, new in edits:
        if (count := text.count(old)) != 1:
            raise SeedingError(f"{file}: expected {old!r} once, and found it {count} times")
        if old == new or old.count("\n") != new.count("\n"):
            raise SeedingError(f"{file}: the edit of {old!r} must change the text and keep its number of lines")
        text = text.replace(old, new)
    return text


def _write(path: Path, text: str) -> None:
    """Every rank writes the same text, and none may read half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _function_at(tree: ast.Module, line: int, file: str) -> tuple[str, int]:
    """The outermost one, which the walk meets first. A code object starts at its first decorator."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.body[0].lineno <= line < _span(node).stop:
            return node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno
    raise SeedingError(f"{file}: line {line} is in no function's body, so an edit there would have no effect")


def _live(file: str, key: tuple[str, int]) -> list[FunctionType]:
    """The collector finds a function behind any decorator or patch, where its name would give the wrapper."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    if frozen:
        gc.freeze()
    found = [each for each in functions if each.__code__.co_filename == file and _key(each.__code__) == key]
    if not found:
        raise SeedingError(f"{file}: nothing in this process runs {key[0]} of line {key[1]}")
    return found


def _statements(tree: ast.Module, changed: set[int]) -> set[int]:
    """The lines of each statement that has a changed line. Of an `if` or a loop, only the heading counts."""
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            span = range(node.lineno, body[0].lineno) if body else _span(node)
            if changed.intersection(span):
                lines.update(span)
    return lines
