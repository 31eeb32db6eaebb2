"""Proof that a run repeats bit for bit, and that capturing does not change it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator

from alignment.compare.judge import judge
from alignment.dump.keys import SUMMARY_KINDS, Key
from alignment.dump.model import Dump
from alignment.result import Check, Finding
from alignment.run.diagnosis import span
from alignment.run.runner import Request, Runner

REPEAT, CAPTURE_OFF = "repeats", "capture_changes_nothing"
_REPEATED_STEPS = 3


def prove_determinism(runner: Runner, dumps: dict[str, Dump]) -> Iterator[tuple[Check, list[Finding]]]:
    """Two more runs of each side: its first steps with every tensor, and all its steps with capture off."""
    last = runner.plan.case.train.steps
    short = min(last, _REPEATED_STEPS)
    bare = [Request(side, "uncaptured", selection={"steps": ()}, fresh=True) for side in dumps]
    again = [Request(side, "repeat", steps=short, fresh=True) for side in dumps]
    runs = runner.run(*bare, *again)
    proofs = (
        (REPEAT, runs[len(dumps) :], f"a second run of {span(range(1, short + 1))}", "every tensor"),
        (CAPTURE_OFF, runs[: len(dumps)], f"a run of {span(range(1, last + 1))} with capture off", "every loss"),
    )
    for name, seconds, what, scope in proofs:
        findings = []
        for (side, first), second in zip(dumps.items(), seconds, strict=True):
            if key := _first_change(first, second, scalars_only=name == CAPTURE_OFF):
                cause = f"{side} is not deterministic: {what} gives other bits"
                findings.append(Finding(step=key.step, phase=key.phase, name=key.name, cause=cause))
                findings[-1].cause_kind, findings[-1].sides_at_fault = "nondeterminism", [side]
            else:
                shutil.rmtree(second.path)
        detail = "; ".join(f.cause for f in findings) or f"on both sides, {what} repeats {scope} bit for bit"
        yield Check(name=name, passed=not findings, detail=detail), findings


def _first_change(first: Dump, second: Dump, *, scalars_only: bool) -> Key | None:
    last = second.steps[-1]
    for row in judge(first, second):
        if row.key.step <= last and row.status != "bitwise" and (row.key.kind in SUMMARY_KINDS or not scalars_only):
            return row.key
    return None
