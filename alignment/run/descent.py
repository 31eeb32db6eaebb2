"""The fourth instrument: one more short run of each side, which traces the operations inside the origins."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from alignment.compare.modules import Modules, key_of
from alignment.descent.findings import Precision, descend
from alignment.dump.model import Dump
from alignment.dump.operations import read_trace
from alignment.errors import AlignError
from alignment.result import Finding
from alignment.run.runner import Request, Runner

MOST_TRACED = 24  # distinct faults in one run


class Conditions(NamedTuple):
    """How a finding was measured, and so how to meet it again."""

    reference: Dump  # whose tensors both sides were given
    dumps: Mapping[str, Dump]  # in which it was seen, by side
    steps: Sequence[int]
    precision: Precision


def trace_origins(
    runner: Runner, findings: Sequence[Finding], conditions: Conditions, request: Callable[..., Request]
) -> None:
    """`request(side, steps=...)` asks for an isolated run. Whatever goes wrong, the findings stand."""
    groups = _repeating([finding for finding in findings if finding.phase != "load"])
    for finding in (each for group in groups[MOST_TRACED:] for each in group):
        finding.source_note = f"only the first {MOST_TRACED} origins are traced"
    if not (groups := groups[:MOST_TRACED]):
        return
    firsts = [group[0] for group in groups]
    steps = [step for step in conditions.steps if step <= max(finding.step for finding in firsts)]
    try:
        requests = [_tracing(request(side, steps=steps), firsts, conditions) for side in conditions.dumps]
        traces = {each.side: read_trace(dump.path) for each, dump in zip(requests, runner.run(*requests), strict=True)}
    except AlignError as error:
        for finding in (each for group in groups for each in group):
            finding.source_note = f"tracing failed: {_in_one_line(error)}"
        return
    for first, *others in groups:
        before = first.cause
        try:
            descend(first, key_of(first), traces, conditions.precision)
        except Exception as error:  # a fault of ours must not cost the user a verdict
            first.source_note = f"pairing the operations failed: {type(error).__name__}: {_in_one_line(error)}"
        for finding in (*first.parts[:1], *others, *(part for each in others for part in each.parts[:1])):
            _copy(first, finding, with_cause=first.cause != before)


def _in_one_line(error: Exception) -> str:
    """A worker's failure starts with what happened, and ends with its log."""
    first, *rest = [line.strip() for line in str(error).strip().split("\n")]
    return "; ".join([first, *rest[-1:]])


def _repeating(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Findings that differ only in the number of a layer or an expert. Their errors have to be of one size too."""
    groups: dict[tuple[object, ...], list[list[Finding]]] = {}
    ordered = []
    for finding in findings:
        names = (re.sub(r"(?<![^.])\d+(?![^.])", "N", name) for name in (finding.name, finding.tensor))
        classes = (each.name for each in finding.classes.values())
        alike = groups.setdefault((*names, *classes, finding.kind, finding.cause_kind), [])
        group = next((each for each in alike if _of_one_size(each[0], finding)), None)
        if group is None:
            alike.append(group := [])
            ordered.append(group)
        group.append(finding)
    return ordered


def _of_one_size(a: Finding, b: Finding) -> bool:
    return not (a.is_fault and a.rel_l2 and b.rel_l2) or 0.1 < a.rel_l2 / b.rel_l2 < 10


def _tracing(request: Request, findings: Sequence[Finding], conditions: Conditions) -> Request:
    modules = Modules(conditions.dumps[request.side])
    targets = tuple((*key_of(finding), modules.region(finding), finding.name) for finding in findings)
    selection = request.selection | {"trace": targets, "digests_only": True}
    return dataclasses.replace(request, selection=selection, lifted=conditions.precision == "lifted")


def _copy(first: Finding, finding: Finding, *, with_cause: bool) -> None:
    finding.source, finding.last_shared, finding.excerpts = first.source, first.last_shared, first.excerpts
    is_elsewhere = first.source and finding.name != first.name
    finding.source_note = f"traced in {first.name}" if is_elsewhere else first.source_note
    if with_cause:
        finding.cause_kind, finding.cause, finding.cause_by_side = first.cause_kind, first.cause, {}
    if first.bits and finding.bits:
        finding.bits.kind, finding.bits.first_operation = first.bits.kind, first.bits.first_operation
