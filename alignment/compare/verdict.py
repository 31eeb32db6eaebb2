"""The verdict: one pure function of the rows and a policy. `align run`, `align diff`, pytest and the API all use it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from alignment.compare.acceptance import sort_findings
from alignment.compare.policy import Policy, size_of
from alignment.compare.shares import is_derived, is_objective
from alignment.compare.tree import optimizer_part
from alignment.dump.keys import PHASES, Key
from alignment.result import Finding, Result, Row, Strength, Verdict, WorstAccepted


@dataclass(frozen=True)
class Comparison:
    """All that is known of two sides. Findings only explain rows: a failing row that none explains still fails."""

    rows: Sequence[Row]  # in execution order
    isolated: Sequence[Row] = ()  # from further runs, in which every module had identical inputs
    findings: Sequence[Finding] = ()
    beside: Sequence[Finding] = ()  # from other proofs: the baseline, determinism, the optimizers' settings
    doubts: Sequence[str] = ()  # reasons why agreement would be no pass
    evidence: Strength = "tensors"
    planned: bool = False  # the dumps were checked to be complete, so a tensor that one lacks is a difference
    ranks_apart: frozenset[Key] = frozenset()  # where the reference's own ranks disagree


def decide(comparison: Comparison, policy: Policy) -> Result:
    """A result that has the verdict and all that it rests on, and nothing about the run."""
    rows = policy.apply(comparison.rows)
    found = sort_findings(comparison.findings, [*rows, *policy.apply(comparison.isolated)], policy)
    accepted = [row for finding in found.accepted for row in finding.rows]
    findings = found.failing
    if not any(finding.is_fault for finding in findings):
        findings = [*_unexplained_fault(rows, accepted, comparison), *findings]
    if not findings and policy.gate == "bitwise":
        findings = _unexplained_bits(rows, accepted, comparison)
    findings = _distinct([*comparison.beside, *findings])
    doubts = [*comparison.doubts, *policy.refusals(rows, accepted)] or list(_gaps(rows, comparison))
    verdict: Verdict
    if any(finding.is_fault for finding in findings):
        verdict = "diverged"
    elif doubts:
        verdict = "error"
    else:
        verdict = "bitwise" if all_bitwise(rows) else "rounding"
    errors = [row.error for row in rows if row.status not in ("missing", "undecided")]
    worst = max(accepted, key=size_of, default=None)
    result = Result(
        verdict=verdict,
        gate=policy.gate,
        error="\n".join(doubts) if verdict == "error" else None,
        compared=len(errors),
        differing=sum(_differs(row, comparison) for row in rows),
        max_error=math.nan if any(map(math.isnan, errors)) else max(errors, default=None),
        findings=findings,
        accepted=_distinct(found.accepted),
        accepted_tensors=len({row.key for row in accepted}),
        worst_accepted=worst and WorstAccepted(**worst.key._asdict(), error=size_of(worst)),
        notes=list(dict.fromkeys([*(doubts if verdict == "diverged" else ()), *found.notes])),
        untested=list(dict.fromkeys(found.untested)),
        evidence=comparison.evidence,
    )
    result.rows = rows
    return result


def all_bitwise(rows: Sequence[Row]) -> bool:
    return bool(rows) and all(row.status == "bitwise" for row in rows)


def _differs(row: Row, comparison: Comparison) -> bool:
    return row.differs or (comparison.planned and row.status in ("missing", "undecided"))


def _distinct(findings: Sequence[Finding]) -> list[Finding]:
    """In execution order. Several runs of one module show one fault, in each phase."""
    first: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        place = finding.name, finding.phase, optimizer_part(finding.kind, finding.tensor)
        first.setdefault((*place, finding.accepted, finding.is_fault, finding.isolated or finding.cause), finding)
    return sorted(first.values(), key=lambda finding: (finding.step, PHASES.index(finding.phase)))


def _gaps(rows: Sequence[Row], comparison: Comparison) -> Iterator[str]:
    if not rows:
        yield "there is no tensor to compare"
    elif not comparison.planned and (gaps := [row for row in rows if row.status in ("missing", "undecided")]):
        yield f"{len(gaps):,} of {len(rows):,} tensors were not judged, the first being {gaps[0].key}: {gaps[0].detail}"


def _unexplained_fault(rows: Sequence[Row], accepted: Sequence[Row], comparison: Comparison) -> list[Finding]:
    """The first row that fails, is not accepted, and does not merely follow from one that is."""
    direct = set(accepted)
    reach = _Reach.of([row for row in accepted if row.problem or size_of(row) > row.limit], comparison)
    for row in (row for row in rows if _differs(row, comparison)):
        if _blinds_isolation(row, comparison) or not (row in direct or reach.covers(row)):
            note = "; no waiver or known divergence covers it" if accepted else ""
            return [Finding.of(row, (row.detail or "unknown") + note, _cause_kind(row))]
    return []


def _unexplained_bits(rows: Sequence[Row], accepted: Sequence[Row], comparison: Comparison) -> list[Finding]:
    """The same for equal bits. Numbers that were printed rounded cannot prove them, whatever is waived."""
    direct, reach = set(accepted), _Reach.of(accepted, comparison)
    if comparison.evidence == "rounded" and rows:
        return [Finding.of(rows[0], "printed numbers are rounded, and cannot prove equal bits", "rounding")]
    unequal = (row for row in rows if row.status == "rounding" and not (row in direct or reach.covers(row)))
    unequal = (row for row in unequal if not (accepted and is_derived(row.key)))
    return [Finding.of(row, row.detail or "the bits differ", "rounding") for row in itertools.islice(unequal, 1)]


def _cause_kind(row: Row) -> str:
    return "absent" if row.status == "missing" else row.problem if row.problem not in ("", "choice") else "unknown"


def _blinds_isolation(row: Row, comparison: Comparison) -> bool:
    """Whether isolation could not pass this tensor on, so that other faults may be hidden behind it."""
    lacking = row.status == "missing" and row.key.phase != "backward"
    return lacking or row.problem in ("nonfinite", "shape", "length") or row.key in comparison.ranks_apart


@dataclass(frozen=True)
class _Reach:
    """The rows that accepted differences can have changed."""

    start: tuple[float, int]  # a step and a phase
    only_losses: bool  # no tensor is computed from a loss's value but a loss
    cuts_graph: bool

    @classmethod
    def of(cls, accepted: Sequence[Row], comparison: Comparison) -> _Reach:
        """Empty without isolation, because only isolation can show that later differences are just consequences."""
        rows = accepted if comparison.isolated else ()
        start = min((_place(row) for row in rows), default=(math.inf, 0))
        return cls(start, all(row.key.kind == "loss" for row in rows), any(row.status == "missing" for row in rows))

    def covers(self, row: Row) -> bool:
        if row.status in ("missing", "undecided") and not self.cuts_graph:
            return False
        return _place(row) >= self.start and (row.key.kind == "loss" or not self.only_losses)


def _place(row: Row) -> tuple[float, int]:
    """The weights of the objective's terms show only in the backward pass."""
    return row.key.step, PHASES.index("backward" if is_objective(row.key) else row.key.phase)
