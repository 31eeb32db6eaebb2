"""What an explanation starts from, and what it ends in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from alignment.dump.model import Dump
from alignment.result import Row


@dataclass(frozen=True)
class Evidence:
    reference: Dump
    other: Dump
    sides: tuple[str, str]
    module: str  # the dotted owner, or "optimizer"
    rows: Sequence[Row]  # one origin's differing rows in execution order; the first is the one to explain
    isolated: bool  # the other side's modules were given the reference's inputs


@dataclass(frozen=True)
class Cause:
    kind: str  # one word for scripts; docs/causes.md lists them
    text: str
    side: str | None = None  # set only where the tensors themselves show who is at fault
