"""Tracing: one more short run of each side, which records the operations inside the origins."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from alignment.compare.modules import Modules, clearest_key
from alignment.descent.findings import Precision, descend
from alignment.dump.model import Dump
from alignment.dump.operations import Trace, read_trace
from alignment.errors import AlignError
from alignment.result import Finding
from alignment.run.runner import Request, Runner

MOST_TRACED = 48  # distinct faults in one run
_SECONDS_TO_PAIR = 120  # of CPU time, for all of them

Traces = Mapping[str, Trace]  # by run
Follow = Callable[[Finding, Traces, float], None]  # its last argument is a deadline


class Conditions(NamedTuple):
    """How a finding was measured, so that a traced run can reproduce it."""

    reference: Dump  # whose tensors both sides were given
    dumps: Mapping[str, Dump]  # in which it was seen, by side
    steps: Sequence[int]
    precision: Precision


def trace_origins(
    runner: Runner, findings: Sequence[Finding], conditions: Conditions, request: Callable[..., Request]
) -> None:
    """`request(side, steps=...)` asks for an isolated run. Whatever goes wrong, the findings stand."""

    def trace(traced: Sequence[Finding]) -> Traces:
        steps = [step for step in conditions.steps if step <= max(finding.step for finding in traced)]
        requests, packed = [], {bool(dump.info.get("packed")) for dump in conditions.dumps.values()}
        padding = {"whole_rows": True} if len(packed) > 1 else {}
        for side, dump in conditions.dumps.items():
            isolated = request(side, steps=steps)
            job, lifted = isolated.job | tracing(traced, dump) | padding, conditions.precision == "lifted"
            requests.append(dataclasses.replace(isolated, job=job, lifted=lifted))
        return {each.side: read_trace(dump.path) for each, dump in zip(requests, runner.run(*requests), strict=True)}

    def follow(finding: Finding, traces: Traces, deadline: float) -> None:
        descend(finding, clearest_key(finding), traces, conditions.precision, deadline)

    follow_origins(findings, trace, follow)


def follow_origins(findings: Sequence[Finding], trace: Callable[[Sequence[Finding]], Traces], follow: Follow) -> None:
    """`trace` makes the runs for some of the findings, and `follow` then gives each of those its lines."""
    groups = _repeating([finding for finding in findings if finding.phase != "load"])
    for finding in (each for group in groups[MOST_TRACED:] for each in group):
        finding.source_note = f"only the first {MOST_TRACED} origins are traced"
    if not (groups := groups[:MOST_TRACED]):
        return
    try:
        traces = trace([finding for group in groups for finding in (group[0], *group[1:][-1:])])
    except AlignError as error:
        for finding in (each for group in groups for each in group):
            finding.source_note = f"tracing failed: {_in_one_line(error)}"
        return
    deadline = time.thread_time() + _SECONDS_TO_PAIR
    for group in groups:
        _descend(group, traces, follow, deadline)


def _descend(group: list[Finding], traces: Traces, follow: Follow, deadline: float) -> None:
    """Trace the first and the last. If those end at the same lines, the findings between them get these too."""
    first, last, kind = group[0], group[-1], group[0].cause_kind
    for finding in (first, *group[1:][-1:]):
        try:
            follow(finding, traces, deadline)
        except Exception as error:  # a fault of ours must not cost the user a verdict
            finding.source_note = f"pairing the operations failed: {type(error).__name__}: {_in_one_line(error)}"
    is_one_fault = _best_lines(first) == _best_lines(last)
    for finding in group[1:-1]:
        if is_one_fault:
            _copy(first, finding, with_cause=first.cause_kind != kind and first.cause == last.cause)
        else:
            finding.source_note = f"{finding.name} was not traced; the origins like it end at different lines"
    for finding in group:
        for part in finding.parts[:1]:
            _copy(finding, part, with_cause=True)


def _best_lines(finding: Finding) -> list[tuple[str, int]]:
    return [(places[0].file, places[0].line) for places in finding.source.values()]


def _in_one_line(error: Exception) -> str:
    """A worker's failure starts with what happened, and ends with its log."""
    first, *rest = [line.strip() for line in str(error).strip().split("\n")]
    return "; ".join([first, *rest[-1:]])


def _repeating(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Findings that differ only in the number of a layer or an expert."""
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        names = (re.sub(r"(?<![^.])\d+(?![^.])", "N", name) for name in (finding.name, finding.tensor))
        classes = (each.name for each in finding.classes.values())
        groups.setdefault((*names, *classes, finding.kind, finding.cause_kind), []).append(finding)
    return list(groups.values())


def tracing(findings: Sequence[Finding], dump: Dump) -> dict[str, Any]:
    """The fields of a job that traces these findings. `dump` is a run of the same side."""
    modules = Modules(dump)
    targets = tuple((*clearest_key(finding), modules.region(finding), finding.name) for finding in findings)
    return {"trace": targets, "digests_only": True}


def _copy(first: Finding, finding: Finding, *, with_cause: bool) -> None:
    finding.source, finding.last_shared, finding.excerpts = first.source, first.last_shared, first.excerpts
    is_elsewhere = first.source and finding.name != first.name
    finding.source_note = f"traced in {first.name}" if is_elsewhere else first.source_note
    if with_cause:
        finding.cause_kind, finding.cause, finding.cause_by_side = first.cause_kind, first.cause, first.cause_by_side
    if first.bits and finding.bits:
        finding.bits.kind, finding.bits.first_operation = first.bits.kind, first.bits.first_operation
