"""Findings: each origin with its name, its size and its cause."""

from __future__ import annotations

from collections.abc import Sequence

from alignment.compare.bits import count_bits
from alignment.compare.explain import Evidence, explain
from alignment.compare.heatmap import heat_map
from alignment.compare.origins import BATCH, OPTIMIZER, ModuleTree, Origin, group, locate
from alignment.dump.keys import PARAMETER_KINDS
from alignment.dump.model import Dump
from alignment.result import Finding, Row

Sides = tuple[str, str]
# Without isolation all but the first finding may be mere consequences, so a few are enough.
_MOST_UNISOLATED = 12


def failing(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.status in ("diverged", "missing", "undecided")]


def origins(reference: Dump, other: Dump, rows: Sequence[Row], sides: Sides) -> list[Finding]:
    """Every independent fault, where `other` ran isolated against `reference`."""
    tree = ModuleTree(reference, other)
    return [_explained(tree, origin, sides, isolated=True) for origin in locate(tree, failing(rows))]


def first_divergence(reference: Dump, other: Dump, rows: Sequence[Row], sides: Sides) -> list[Finding]:
    """The first modules that differ in the first step that does, where both sides ran freely."""
    differing = [row for row in rows if row.status == "diverged"] or [row for row in rows if row.status == "missing"]
    differing = [row for row in differing if row.key.step == differing[0].key.step]
    tree = ModuleTree(reference, other)
    found = group(differing, (tree.owner(row.key) for row in differing))
    return [_explained(tree, origin, sides, isolated=False) for origin in found[:_MOST_UNISOLATED]]


def unequal_bits(reference: Dump, other: Dump, rows: Sequence[Row], sides: Sides) -> list[Finding]:
    """Each module that agrees only within rounding. After isolation, that is the list of what to make equal."""
    isolated = bool(other.info.get("isolated"))
    unequal = [row for row in rows if row.status == "rounding"]
    tree = ModuleTree(reference, other)
    found = group(unequal, (tree.owner(row.key) for row in unequal))
    findings = []
    for origin in found if isolated else found[:_MOST_UNISOLATED]:
        finding = describe(tree, origin, sides, isolated=isolated)
        a, b = reference.tensors[origin.rows[0].key], other.tensors[origin.rows[0].key]
        finding.cause_kind = "rounding"
        if a.resolution or b.resolution:
            finding.cause = "printed numbers are rounded, and cannot prove equal bits"
        elif (bits := count_bits(a, b)) and bits.elements:
            finding.bits = bits
            finding.cause = f"rounding: {bits.elements:,} of {bits.of:,} elements, up to {bits.max_ulps:,.0f} ULPs"
        else:
            finding.cause = origin.rows[0].detail or "the bits differ"
        findings.append(finding)
    return findings


def describe(tree: ModuleTree, origin: Origin, sides: Sides, *, isolated: bool) -> Finding:
    """A finding that has everything but its cause."""
    row, key = origin.rows[0], origin.rows[0].key
    dumps = dict(zip(sides, (tree.reference, tree.other), strict=True))
    finding = Finding(
        step=key.step,
        phase=key.phase,
        name=_name(origin),
        cause="",
        tensor=key.name,
        kind=key.kind,
        micro=key.micro,
        native={side: dump.tensors[key].native or key.name for side, dump in dumps.items() if key in dump.tensors},
        isolated=isolated,
        tensors=len(origin.rows),
    )
    if row.status != "missing" and row.error != 0:
        finding.rel_l2, finding.rel_max, finding.limit = row.rel_l2, row.rel_max, row.limit
        finding.worst_index = list(row.worst_index) if row.worst_index else None
    return finding


def _name(origin: Origin) -> str:
    """The module, or its one tensor where that says more: a parameter, or a part of the batch."""
    first = origin.rows[0].key
    alike = {row.key.name for row in origin.rows if (row.key.step, row.key.kind) == (first.step, first.kind)}
    single = first.kind in PARAMETER_KINDS and len(alike) == 1
    whole_update = origin.module == OPTIMIZER and len({row.key.name for row in origin.rows}) > 1
    return first.name if origin.module == BATCH or (single and not whole_update) else origin.module


def _explained(tree: ModuleTree, origin: Origin, sides: Sides, *, isolated: bool) -> Finding:
    finding = describe(tree, origin, sides, isolated=isolated)
    cause = explain(Evidence(tree.reference, tree.other, sides, origin.module, origin.rows, isolated))
    finding.cause, finding.cause_kind = cause.text, cause.kind
    finding.sides_at_fault = [cause.side] if cause.side else []
    a, b = (dump.tensors.get(origin.rows[0].key) for dump in (tree.reference, tree.other))
    if a and b:
        finding.heat_map = heat_map(a, b)
    return finding
