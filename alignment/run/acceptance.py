"""Differences that a case accepts: waived tensors and known divergences. One that no longer occurs fails."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from alignment.case.schema import KnownDivergence, Waiver
from alignment.result import Finding, Row


class Acceptance:
    def __init__(self, waivers: Sequence[Waiver], known: Sequence[KnownDivergence]) -> None:
        self._waivers, self._known = waivers, known
        self._occurred: set[Waiver | KnownDivergence] = set()
        self._waived: dict[Waiver, Finding] = {}

    def waive(self, rows: Sequence[Row], *, bitwise: bool = False) -> None:
        """Mark the failing rows that a waiver covers. Only a distance can be waived, never a NaN, shape or choice."""
        for waiver in self._waivers:
            for row in rows:
                if row.status not in ("rounding", "diverged") or not fnmatchcase(row.key.name, waiver.name):
                    continue
                # A bound below the limit is about bits, and any other about a divergence.
                if row.status == "diverged" or bitwise or waiver.bound <= row.limit:
                    self._occurred.add(waiver)
                fails = row.status == "diverged" or bitwise
                if fails and row.problem in ("", "precision") and row.error <= waiver.bound:
                    row.status, row.detail = "waived", waiver.reason
                    cause = f"{row.error:.1e}, within the waived {waiver.bound:g}"
                    finding = Finding(step=row.key.step, phase=row.key.phase, name=row.key.name, cause=cause)
                    finding.cause_kind, finding.accepted = "waived", waiver.reason
                    self._waived.setdefault(waiver, finding)

    def known(self, finding: Finding) -> KnownDivergence | None:
        named = (known for known in self._known if fnmatchcase(finding.name, known.name))
        return next((known for known in named if known.phase in (None, finding.phase)), None)

    def sort(self, findings: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
        """The findings that fail the run, and those that the case accepts."""
        failing, accepted = [], list(self._waived.values())
        for finding in findings:
            known = self.known(finding)
            # Without isolation a known divergence would hide whatever comes after it.
            if known:
                self._occurred.add(known)
            if known and finding.isolated:
                accepted.append(finding.model_copy(update={"accepted": known.reason}))
            else:
                failing.append(finding)
        entries: list[Waiver | KnownDivergence] = [*self._waivers, *self._known]
        for entry in entries:
            if entry not in self._occurred:
                section = "waive" if isinstance(entry, Waiver) else "known"
                cause = f"listed under `{section}` ({entry.reason}), but it no longer occurs; remove it from the case"
                phase = getattr(entry, "phase", None) or "forward"
                failing.append(
                    Finding(step=1, phase=phase, name=entry.name, cause=cause, cause_kind="no_longer_occurs")
                )
        return failing, accepted
