"""Findings: each origin with its name, its size and its cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from alignment.compare.acceptance import CARRY
from alignment.compare.bits import count_bits
from alignment.compare.consequences import gather
from alignment.compare.explain import Evidence, explain
from alignment.compare.heatmap import heat_map
from alignment.compare.judge import comparable
from alignment.compare.origins import locate
from alignment.compare.outliers import rest_of
from alignment.compare.policy import KnownDivergence, size_of
from alignment.compare.shares import is_derived, is_share
from alignment.compare.tree import BATCH, OPTIMIZER, ModuleTree, Origin, group, optimizer_part
from alignment.compare.upstream import Upstream
from alignment.compare.values import Sides
from alignment.dump.keys import PARAMETER_KINDS, SUMMARY_KINDS, Key
from alignment.dump.model import Dump
from alignment.result import Finding, Row

# Without isolation all but the first finding may be mere consequences, so a few are enough.
_MOST_UNISOLATED = 12


def failing(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.status in ("diverged", "missing", "undecided")]


def origins(
    reference: Dump, other: Dump, rows: Sequence[Row], sides: Sides, known: Sequence[KnownDivergence] = ()
) -> list[Finding]:
    """Every independent fault, where `other` ran isolated against `reference`.

    An origin that one of `known` names is also explained part by part, so that the entry covers no second fault.
    """
    tree, findings = ModuleTree(reference, other), []
    located = locate(tree, failing(rows), [row for row in rows if row.status == "waived"])
    for origin in (part for each in located for part in _optimizer_parts(each)):
        findings.append(finding := _explained(tree, origin, sides, isolated=True))
        first, *later = _parts(origin)
        if later and any(entry.matches(name) for entry in known for name in (finding.name, *map(_name, later))):
            lead = finding.model_copy(update={"rows": first.rows, "tensors": len(first.rows)})
            finding.parts = [lead, *(_explained(tree, part, sides, isolated=True) for part in later)]
    return findings


def _optimizer_parts(origin: Origin) -> list[Origin]:
    """Isolation gives both sides the same rate and clip factor, so a wrong update is then a separate fault."""
    if origin.module != OPTIMIZER:
        return [origin]
    parts = group(origin.rows, (optimizer_part(row.key.kind, row.key.name) for row in origin.rows))
    return [dataclasses.replace(origin, rows=part.rows) for part in parts]


def _parts(origin: Origin) -> list[Origin]:
    """Rows go together while they are of one kind, fail in one way, and are not far larger than the first of them."""
    parts: dict[tuple[str, ...], list[Origin]] = {}
    ordered = []
    part_of: dict[Key, Origin] = {}
    for row in origin.rows:
        key = row.key
        name = key.name if key.kind in SUMMARY_KINDS or is_share(key) else ""
        alike = parts.setdefault((key.kind, name, row.status, row.problem), [])
        part = part_of.get(origin.proven.get(key, key))
        part = part or next((part for part in alike if size_of(row) <= CARRY * size_of(part.rows[0])), None)
        if part is None:
            alike.append(part := Origin(origin.module))
            ordered.append(part)
        part.rows.append(row)
        part_of[key] = part
    return ordered


def first_divergence(reference: Dump, other: Dump, rows: Sequence[Row], sides: Sides) -> list[Finding]:
    """The first modules that differ in the first step that does, where both sides ran freely."""
    differing = [row for row in rows if row.differs] or [row for row in rows if row.status == "missing"]
    differing = [row for row in differing if row.key.step == differing[0].key.step]
    tree = ModuleTree(reference, other)
    waived = [row for row in rows if row.status == "waived"]
    found = gather(tree, differing, {row.key: tree.owner(row.key) for row in differing}, waived, isolated=False)
    upstream, findings = Upstream(tree, rows), list[Finding]()
    names = {row.key: _name(origin) for origin in found for row in origin.rows}
    for origin in (part for each in found[:_MOST_UNISOLATED] for part in _independent_parts(each, upstream)):
        source = upstream.of(origin)
        earlier = names.get(source, source.name) if source else ""
        findings.append(_explained(tree, origin, sides, isolated=False, upstream=earlier))
    return findings


def _independent_parts(origin: Origin, upstream: Upstream) -> list[Origin]:
    """Without isolation, a part of the optimizer is its own finding only if no earlier difference can cause it."""
    first, *later = _optimizer_parts(origin)
    alone = [part for part in later if not upstream.of(part)]
    taken = {row.key for part in alone for row in part.rows}
    return [dataclasses.replace(first, rows=[row for row in origin.rows if row.key not in taken]), *alone]


def unequal_bits(reference: Dump, other: Dump, rows: Sequence[Row], sides: Sides) -> list[Finding]:
    """Each module that agrees only within rounding. After isolation, that is the list of what to make equal."""
    isolated = bool(other.info.get("isolated"))
    unequal = [row for row in rows if row.status == "rounding" and not is_derived(row.key)]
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
    key, dumps = origin.rows[0].key, dict(zip(sides, (tree.reference, tree.other), strict=True))
    finding = Finding.of(origin.rows[0], "", "unknown")
    finding.name, finding.isolated = _name(origin), isolated
    finding.native = {side: dump.tensors[key].native or key.name for side, dump in dumps.items() if key in dump.tensors}
    finding.rows, finding.tensors = origin.rows, len(origin.rows)
    if any(dump.tensors[key].is_sketched for dump in dumps.values() if key in dump.tensors):
        finding.rel_max = None
    return finding


def _name(origin: Origin) -> str:
    """The module, or its one tensor where that says more: a parameter, or a part of the batch."""
    first = origin.rows[0].key
    alike = {row.key.name for row in origin.rows if (row.key.step, row.key.kind) == (first.step, first.kind)}
    single = first.kind in PARAMETER_KINDS and len(alike) == 1
    whole_update = origin.module == OPTIMIZER and len({row.key.name for row in origin.rows}) > 1
    return first.name if origin.module == BATCH or (single and not whole_update) else origin.module


def _explained(tree: ModuleTree, origin: Origin, sides: Sides, *, isolated: bool, upstream: str = "") -> Finding:
    finding, row = describe(tree, origin, sides, isolated=isolated), origin.rows[0]
    reference, other = _as_judged(tree.reference, tree.other, row)
    cause = explain(Evidence(reference, other, sides, origin.module, origin.rows, isolated, upstream))
    cause = cause.plus(f"; {row.detail}" if row.below and row.rule and not row.problem else "")
    finding.cause, finding.cause_kind = cause.text, cause.kind
    finding.cause_by_side = dict.fromkeys(("", *sides), cause.text) | dict(cause.by_side)
    finding.sides_at_fault = [cause.side] if cause.side else list(cause.sides)
    a, b = (dump.tensors.get(row.key) for dump in (reference, other))
    if a and b:
        finding.heat_map = heat_map(a, b)
    return finding


def blame(finding: Finding, sides: Sequence[str]) -> None:
    """Say which sides are at fault. If that is one, the cause becomes a sentence about it."""
    finding.sides_at_fault = list(sides)
    if len(sides) == 1 and finding.cause in finding.cause_by_side.values():  # or a better cause has replaced it
        finding.cause = finding.cause_by_side.get(sides[0], finding.cause)


def _as_judged(reference: Dump, other: Dump, row: Row) -> tuple[Dump, Dump]:
    """The dumps, without the masks and outliers that the row set aside in its tensor."""
    pair = row.below and comparable(reference.tensors[row.key], other.tensors[row.key])
    if not pair:
        return reference, other
    a, b = (
        dataclasses.replace(dump, tensors=dump.tensors | {row.key: rest_of(tensor, pair[0], row.below)})
        for dump, tensor in zip((reference, other), pair, strict=True)
    )
    return a, b
