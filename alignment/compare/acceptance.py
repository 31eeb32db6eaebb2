"""Sorting findings into those that fail and those that the policy accepts. Nothing here reads a tensor.

Each kind of tensor in a module is explained and matched on its own, and so is one that is over ten times worse than the
first of its kind. A known clip factor therefore covers no learning rate. The backward pass behind a known forward
difference is accepted up to ten times the forward error, and above 0.1 up to twice that error.

Entries are refused if those without a bound of 0.02 or less together match more than half of the names. A `cause`
stands in for that bound while no accepted error is larger. Under `--gate bitwise`, waivers may not match every name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from alignment.compare.parameters import UNPAIRED
from alignment.compare.policy import BitWaiver, KnownDivergence, Policy, Waiver, largest_error, size_of
from alignment.compare.shares import is_share
from alignment.result import Finding, Row

# A known difference in a module's forward pass reaches the module's own backward pass, at about its own size.
CARRY = 10.0
# A large one leaves less room, so that a gradient of the wrong sign or twice the size is never taken for it.
_LARGE, _LARGE_CARRY = 0.1, 2.0


@dataclass
class Sorted:
    failing: list[Finding] = field(default_factory=list)
    accepted: list[Finding] = field(default_factory=list)  # each with the rows that it accounts for
    notes: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)


def sort_findings(findings: Sequence[Finding], rows: Sequence[Row], policy: Policy) -> Sorted:
    """`rows` are all that were judged, free or isolated, with the policy applied."""
    result = Sorted(accepted=list(_waived(rows, policy)))
    used: set[Waiver | KnownDivergence] = {
        waiver for waiver in policy.waivers if any(waiver.is_needed_for(row, policy.gate) for row in rows)
    }
    for origin in findings:
        used.update(entry for entry in policy.known for part in _parts(origin) if entry.names(origin, part))
        _sort_origin(origin, policy.known, result)
    entries: list[Waiver | KnownDivergence] = [*policy.waivers, *policy.known]
    for entry in entries:
        if entry in used:
            continue
        if isinstance(entry, BitWaiver):
            result.notes.append(f"the waiver of {entry.name} covers no unequal tensor")
        else:
            result.failing.append(no_longer_occurs(entry))
    return result


def _parts(origin: Finding) -> list[Finding]:
    return origin.parts or [origin]


def _waived(rows: Sequence[Row], policy: Policy) -> Iterator[Finding]:
    """One finding for each waiver in use, about its worst tensor."""
    waived = [row for row in rows if row.status == "waived"]
    for waiver in policy.waivers:
        own = [row for row in waived if row.detail == waiver.reason and waiver.is_needed_for(row, policy.gate)]
        if own:
            worst = max(own, key=size_of)
            bound = f"the waived {waiver.bound:g}" if waiver.bound else "its limit"
            finding = Finding.of(worst, f"{worst.error:.1e}, within {bound}", "waived" if waiver.bound else "rounding")
            finding.accepted, finding.rows, finding.tensors = waiver.reason, own, len({row.key for row in own})
            yield finding


def _sort_origin(origin: Finding, known: Sequence[KnownDivergence], result: Sorted) -> None:
    """An entry covers the parts in its own phase. A part in another phase fails, unless it only follows from those."""
    covered: dict[KnownDivergence, list[Finding]] = {}
    left: list[Finding] = []
    unpaired = any(row.problem == UNPAIRED for row in origin.rows)
    if unpaired and any(entry.names(origin, part) for entry in known for part in _parts(origin)):
        result.notes.append(f"no `known` entry can cover {origin.name}: a parameter that one side lacks never passes")
    # Without isolation a known divergence would hide whatever comes after it.
    for part in _parts(origin) if origin.isolated and not unpaired else ():
        entries = [entry for entry in known if entry.names(origin, part)]
        if entry := next((entry for entry in entries if not entry.objection(part)), None):
            covered.setdefault(entry, []).append(part)
        elif entry := next((entry for entry, parts in covered.items() if _echoes(part, parts, entry)), None):
            covered[entry].append(part)
        else:
            left.append(part)
            result.notes += [
                f"the `known` entry {entry.name} does not cover {part.name}: {entry.objection(part)}"
                for entry in entries[:1]
            ]
    if not covered:
        result.failing.append(origin)
        return
    result.failing += {part.phase: part for part in reversed(left)}.values()
    for entry, parts in covered.items():
        rows = [row for part in parts for row in part.rows]
        result.accepted.append(
            parts[0].model_copy(update={"accepted": entry.reason, "rows": rows, "tensors": len(rows)})
        )
        if not (entry.cause or entry.bound):
            size = largest_error(row for row in rows if row.key.phase == parts[0].phase)
            result.untested.append(
                f"the `known` entry {entry.name} has neither `cause` nor `bound`, so it accepts any {parts[0].phase} "
                f"difference there. This one has `cause: {parts[0].cause_kind}`, and is {size:.1e}"
            )
        if parts[0].is_fault and any(part.phase != parts[0].phase for part in parts):
            result.untested.append(
                f"the backward pass of {origin.name} inherits its known difference, "
                f"so it only had to be within {_most_carried(parts):.1e}"
            )


def _echoes(part: Finding, accepted: Sequence[Finding], entry: KnownDivergence) -> bool:
    first, size = accepted[0], largest_error(part.rows)
    if first.cause_kind == "averaging" and part.kind == "grad":  # nothing shows that averaging is all that they have
        return False
    if first.cause_kind == part.cause_kind == "averaging" and is_share(part.rows[0].key):
        return size <= (entry.bound or size)
    if part.phase == first.phase:  # another tensor of the module, which shows the same fault less clearly
        follows = part.cause_kind == "unknown" and size <= (entry.bound or size)
    else:
        follows = (first.phase, part.phase) == ("forward", "backward")
    if not (first.is_fault or part.is_fault):  # unequal bits have no size worth comparing
        return follows
    return follows and size <= _most_carried(accepted)


def _most_carried(accepted: Sequence[Finding]) -> float:
    own = [row for each in accepted if each.phase == accepted[0].phase for row in each.rows]
    size = max((row.error for row in own if size_of(row) == row.error), default=0.0)
    return min(CARRY * size, max(_LARGE, _LARGE_CARRY * size))


def no_longer_occurs(entry: Waiver | KnownDivergence) -> Finding:
    section, phase = ("waive", None) if isinstance(entry, Waiver) else ("known", entry.phase)
    cause = f"listed under `{section}` ({entry.reason}), but it no longer occurs; remove it from the case"
    return Finding(step=1, phase=phase or "forward", name=entry.name, cause=cause, cause_kind="no_longer_occurs")
