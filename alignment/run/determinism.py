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
_STEPS = 5  # the steps that are captured by default, and two that follow from them


def prove_determinism(runner: Runner, dumps: dict[str, Dump]) -> Iterator[tuple[Check, list[Finding]]]:
    """Two more runs of each side's first steps: one as before, and one with capture off."""
    steps = range(1, min(runner.plan.case.train.steps, _STEPS) + 1)
    again = [Request(side, "repeat", steps=steps[-1], fresh=True) for side in dumps]
    bare = [Request(side, "uncaptured", steps=steps[-1], job={"steps": ()}, fresh=True) for side in dumps]
    runs = runner.run(*again, *bare)
    proofs = (
        (REPEAT, runs[: len(dumps)], f"a second run of {span(steps)}", "every tensor"),
        (CAPTURE_OFF, runs[len(dumps) :], f"a run of {span(steps)} with capture off", "every loss"),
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
