"""The input of an explanation (the evidence), and its output (the cause)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    upstream: str = ""  # an earlier finding that has already made this tensor's inputs differ


@dataclass(frozen=True)
class Cause:
    kind: str  # one word for scripts; docs/causes.md lists them
    text: str  # about `side`; without one it only says how the sides differ
    side: str | None = None  # set only where the tensors themselves show who is at fault
    # The same about one side, for when it turns out to be at fault. "X on A, Y on B" needs none.
    by_side: Mapping[str, str] = field(default_factory=dict)
    sides: tuple[str, ...] = ()  # in place of `side`, where each side was held against itself

    def plus(self, remark: str) -> Cause:
        by_side = {side: text + remark for side, text in self.by_side.items()}
        return replace(self, text=self.text + remark, by_side=by_side)
