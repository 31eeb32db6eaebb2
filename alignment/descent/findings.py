"""What two sides' traces add to a finding."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from alignment.descent import suspects
from alignment.descent.bits import first_unequal
from alignment.descent.causes import shown_cause
from alignment.descent.code import Code
from alignment.descent.detaches import one_sided_detaches
from alignment.descent.parting import Parting
from alignment.descent.sharing import NativeSharing, Sharing, Side
from alignment.dump.keys import Key
from alignment.dump.operations import Operation, Trace, forward_of
from alignment.result import Finding, Place

Precision = Literal["lifted", "native"]


def descend(
    finding: Finding, key: Key, traces: Mapping[str, Trace], precision: Precision, deadline: float = math.inf
) -> None:
    """`traces` has the reference's first. A cause that a hypothesis has proved is kept."""
    error = next((row.error for row in finding.rows if row.key == key), finding.rel_l2 or 0.0)
    distance = _native_distance(finding, precision)
    a, b = (Parting(each, backward=key.phase == "backward") for each in _sharings(traces, key, distance, deadline))
    leads: list[list[Operation]] = [[], []]
    if not finding.is_fault:
        if finding.bits and (first := first_unequal(a, b)):
            finding.bits.kind, finding.bits.first_operation = first.kind, first.text
            leads = [[] if n is None else [p.side[n]] for p, n in zip((a, b), first.operations, strict=True)]
    elif key.phase == "backward":
        forward = _sharings(traces, forward_of(key), distance, deadline)
        leads = [[each.ours[number] for number in one_sided_detaches(each)[:1]] for each in forward]
    both_ended = bool(a.side.ends and b.side.ends)
    if distance is None and both_ended and finding.cause_kind == "unknown" and (shown := shown_cause(a, b, error)):
        finding.cause_kind, finding.cause, finding.cause_by_side = shown.kind, shown.text, {}
    code = Code()
    for parting, other, lead in zip((a, b), (b, a), leads, strict=True):
        lead += [parting.side[each] for each in suspects.first_nan(parting.side)]
        likely = [*lead, *(parting.side[each] for each in suspects.likely(parting, other))]
        likely[1:1] = suspects.wrong_operands(parting)[:1]
        _show(finding, parting, code, code.places(likely, (parting.side[each] for each in suspects.possible(parting))))
    if not finding.source:
        finding.source_note = f"no traced operation leads to {key.name}"


def _native_distance(finding: Finding, precision: Precision) -> float | None:
    """How far apart two whole tensors may be and count as one. None where float64 lets single numbers be paired."""
    if not finding.is_fault:
        return 0.0
    return None if precision == "lifted" else (finding.rel_l2 or 0.0) / 4


def _sharings(traces: Mapping[str, Trace], key: Key, distance: float | None, deadline: float) -> Sequence[Sharing]:
    a, b = (Side(name, trace, trace.ends.get(key, ()), deadline) for name, trace in traces.items())
    if distance is None:
        return Sharing(a, b), Sharing(b, a)
    return NativeSharing(a, b, distance), NativeSharing(b, a, distance)


def _show(finding: Finding, parting: Parting, code: Code, places: list[Place]) -> None:
    if not places:
        return
    name, marked = parting.side.name, list(places)
    finding.source[name] = places
    if parting.last_shared is not None:
        shared = parting.side[parting.last_shared]
        if shared.lines:
            marked.append(code.place(shared.name, shared.lines[0]))
            finding.last_shared[name] = marked[-1]
        elif shared.name and not shared.operands:
            finding.last_shared[name] = Place(file="", line=0, op=shared.name, code="")
    finding.excerpts[name] = code.excerpts(marked)
