"""The three instruments in order: lift, isolate, arbitrate."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from alignment.compare.findings import failing, first_divergence, origins, unequal_bits
from alignment.compare.judge import LIFTED_LIMIT, judge, verdict_of
from alignment.compare.noise import Measured, arbitrate, nearer_truth
from alignment.compare.origins import hides_faults
from alignment.dump.keys import PHASES, SUMMARY_KINDS, Key
from alignment.dump.model import Dump
from alignment.errors import AlignError
from alignment.result import Finding, Gate, Row
from alignment.run.acceptance import Acceptance
from alignment.run.runner import Request, Runner

Pair = tuple[Dump, Dump]
# A module's own error may be under the limit and still grow past it. Honest float64 noise stays below this too.
_FAINT_LIMIT = LIFTED_LIMIT / 100
# A step moves a weight by a hundredth or less, which dilutes the step's error as much. So an isolated update is always
# held to the faint limit, and one that differs this much in the free runs is worth isolating.
_SUSPECT_UPDATE = LIFTED_LIMIT / 10
_TOO_NOISY = 0.25


@dataclass
class Diagnosis:
    rows: list[Row]
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    bitwise: bool = False


def only_steps(dump: Dump, steps: Collection[int]) -> Dump:
    return dataclasses.replace(dump, tensors={key: t for key, t in dump.tensors.items() if key.step in steps})


def span(steps: Sequence[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


class Diagnostician:
    def __init__(self, runner: Runner, gate: Gate, acceptance: Acceptance) -> None:
        self._runner, self._gate, self._acceptance = runner, gate, acceptance
        reference, other = runner.plan.sides
        self._sides = reference, other
        self._reference = runner.plan.sides[reference]

    def diagnose(self, own: dict[str, Dump], lifted: dict[str, Dump]) -> Diagnosis:
        """`own` is the sides' free runs in the case's precision, and `lifted` their free runs in float64."""
        first, second = self._sides
        diagnosis = self._lifted(lifted[first], lifted[second])
        if self._runner.plan.case.precision != "lifted":
            self._native(own[first], own[second], diagnosis)
        elif self._wants_bits(diagnosis):
            reference, isolated = self._isolate(lifted[first], self._first_steps(), "bits")
            diagnosis.findings += self._unequal_bits(reference, isolated, judge(reference, isolated))
        # Findings from different runs of the same module are one fault, but a known one does not stand for another.
        unique: dict[tuple[str, bool], Finding] = {}
        for finding in diagnosis.findings:
            unique.setdefault((finding.name, self._acceptance.known(finding) is None), finding)
        diagnosis.findings = sorted(unique.values(), key=lambda f: (f.step, PHASES.index(f.phase)))
        return diagnosis

    def _lifted(self, reference: Dump, other: Dump) -> Diagnosis:
        rows = judge(reference, other)
        diagnosis = Diagnosis(rows, bitwise=verdict_of(rows) == "bitwise")
        self._acceptance.waive(rows)
        steps = self._first_steps()
        if differing := failing(rows):
            step = differing[0].key.step
            self._find_origins(reference, other, steps if step in steps else [*range(1, step + 1)][-2:], diagnosis)
            self._refuse_to_accept(reference, other, differing, diagnosis)
        elif any(row.key.kind == "updated" and row.key.step in steps and row.error > _SUSPECT_UPDATE for row in rows):
            pair = self._isolate(reference, steps, "isolated")
            isolated = self._judge_isolated(pair, LIFTED_LIMIT)
            diagnosis.findings = origins(*pair, isolated, self._sides)
            wrong = {row.key: row for row in failing(isolated)}
            diagnosis.rows = [wrong.get(row.key, row) for row in rows]
        return diagnosis

    def _find_origins(self, reference: Dump, other: Dump, steps: list[int], diagnosis: Diagnosis) -> None:
        try:
            pair = self._isolate(reference, steps, "isolated")
        except AlignError as error:
            diagnosis.notes.append(f"isolation failed, so later findings may be consequences of the first: {error}")
            diagnosis.findings = first_divergence(reference, other, diagnosis.rows, self._sides)
            return
        # The isolated run is padded like the reference, so only the free runs show unequal lengths.
        lengths = [row for row in diagnosis.rows if row.problem == "length" and row.key.kind == "batch"]
        diagnosis.findings = first_divergence(reference, other, lengths, self._sides)
        for limit in (LIFTED_LIMIT, _FAINT_LIMIT):
            isolated = self._judge_isolated(pair, limit)
            diagnosis.findings += origins(*pair, isolated, self._sides)
            if diagnosis.findings or _waivers_explain(isolated, diagnosis.rows):
                break
        else:
            diagnosis.notes.append("from identical inputs no module differs: the error builds up, or comes and goes")
            diagnosis.findings = first_divergence(reference, other, diagnosis.rows, self._sides)
        if steps[-1] < self._reference.recipe.steps:
            diagnosis.untested.append(f"isolation covered {span(steps)}; a fault that starts later is not named")

    def _refuse_to_accept(self, reference: Dump, other: Dump, free: list[Row], diagnosis: Diagnosis) -> None:
        """Where the case would accept every finding, a row of the free runs that may hide others still fails."""
        waived_only = not diagnosis.findings  # a known divergence may be a cut graph, but no waiver is
        blinding = [row for row in free if hides_faults(reference, row) or (waived_only and row.status == "missing")]
        if blinding and all(self._acceptance.known(finding) and finding.isolated for finding in diagnosis.findings):
            diagnosis.findings[:0] = first_divergence(reference, other, blinding, self._sides)[:1]
            diagnosis.notes.append(f"no waiver or known divergence covers {blinding[0].key}: {blinding[0].detail}")

    def _judge_isolated(self, pair: Pair, limit: float) -> list[Row]:
        rows = judge(*pair, lambda tensor, _: _FAINT_LIMIT if tensor.key.kind == "updated" else limit)
        self._acceptance.waive(rows)
        return rows

    def _native(self, reference: Dump, other: Dump, diagnosis: Diagnosis) -> None:
        free = judge(reference, other)
        diagnosis.bitwise = verdict_of(free) == "bitwise" and not diagnosis.findings
        if diagnosis.bitwise:
            diagnosis.rows = free
            return
        steps = self._first_steps()
        reference = self._captured(reference, steps, lifted=False)
        exact_reference, isolated, exact_other = self._runner.run(
            dataclasses.replace(self._request(self._sides[0], "truth", reference, steps), lifted=True),
            self._request(self._sides[1], "pinned", reference, steps),
            dataclasses.replace(self._request(self._sides[1], "truth", reference, steps), lifted=True),
        )
        reference = only_steps(reference, steps)
        a = Measured.of(self._sides[0], reference, only_steps(exact_reference, steps))
        b = Measured.of(self._sides[1], only_steps(isolated, steps), only_steps(exact_other, steps))
        judged = arbitrate(a, b)
        for rows in (judged.logic, judged.native):
            self._acceptance.waive(rows)
        diagnosis.findings += origins(a.truth, b.truth, judged.logic, self._sides)
        for finding in origins(a.native, b.native, judged.native, self._sides):
            if side := judged.lossy.get(_key(finding)):
                finding.sides_at_fault = [side]
            diagnosis.findings.append(finding)
        # The free runs drift apart by flipped choices, which proves nothing; a NaN or a hole in them still counts.
        broken = [row for row in free if row.problem == "nonfinite" or row.status == "missing"]
        if broken and not diagnosis.findings:
            diagnosis.findings = first_divergence(reference, other, broken, self._sides)
        self._refuse_to_accept(reference, other, broken, diagnosis)
        wrong = {row.key: row for row in (*failing(judged.logic), *broken)}
        later = [row for row in diagnosis.rows if row.key.step not in steps]
        diagnosis.rows = [wrong.get(row.key, row) for row in (*judged.native, *later)]
        if self._wants_bits(diagnosis):
            diagnosis.findings += self._unequal_bits(a.native, b.native, judged.native)
            for finding in diagnosis.findings:
                if finding.bits:
                    finding.bits.nearer_truth = nearer_truth(a, b, _key(finding))
        diagnosis.notes.append(
            f"each tensor was bounded by its noise against a lifted run; the largest ratio between the sides' "
            f"noises is {judged.largest_ratio:.1f}"
        )
        if noisy := sorted({row.key.name for row in judged.native if row.limit > _TOO_NOISY and not row.problem}):
            diagnosis.untested.append(
                f"rounding alone may move {noisy[0]} and {len(noisy) - 1:,} more by over {_TOO_NOISY:.0%}, "
                "so only their logic is well tested"
            )
        if later:
            diagnosis.untested.append(f"native rounding was measured in {span(steps)}; other steps were judged lifted")

    def _wants_bits(self, diagnosis: Diagnosis) -> bool:
        """Unequal bits are worth listing once no fault is left but those that the case knows of."""
        return (
            self._gate == "bitwise" and not diagnosis.bitwise and all(map(self._acceptance.known, diagnosis.findings))
        )

    def _unequal_bits(self, reference: Dump, isolated: Dump, rows: list[Row]) -> list[Finding]:
        self._acceptance.waive(rows, bitwise=True)
        return unequal_bits(reference, isolated, rows, self._sides)

    def _first_steps(self) -> list[int]:
        """The first unbroken run of captured steps. Across a gap the optimizer's state would carry an error in."""
        captured = self._reference.selection.steps or ()
        return [step for position, step in enumerate(captured) if step - position == captured[0]]

    def _request(self, side: str, label: str, reference: Dump, steps: list[int]) -> Request:
        """An isolated run, on batches padded as the reference's were."""
        layout = self._reference.parallel
        padding = self._reference.recipe.pad_multiple or (layout.tp if layout.sp else 1)
        selection = {"steps": tuple(steps)}
        return Request(side, label, steps=steps[-1], selection=selection, against=reference, pad_multiple=padding)

    def _captured(self, reference: Dump, steps: list[int], *, lifted: bool) -> Dump:
        """The reference with the tensors of `steps`, which takes another run when it kept only their losses."""
        if set(steps) <= {key.step for key in reference.tensors if key.kind not in SUMMARY_KINDS}:
            return reference
        again = Request(self._sides[0], "late", lifted, steps[-1], {"steps": tuple(steps)})
        return self._runner.run(again)[0]

    def _isolate(self, reference: Dump, steps: list[int], label: str) -> Pair:
        reference = self._captured(reference, steps, lifted=True)
        request = dataclasses.replace(self._request(self._sides[1], label, reference, steps), lifted=True)
        return only_steps(reference, steps), only_steps(self._runner.run(request)[0], steps)


def _waivers_explain(isolated: list[Row], free: list[Row]) -> bool:
    """What follows a waived tensor inherits its difference. No tensor is computed from a loss's value but a loss."""
    waived = {row.key.kind for row in isolated if row.status == "waived"}
    return bool(waived) and (waived != {"loss"} or all(row.key.kind == "loss" for row in failing(free)))


def _key(finding: Finding) -> Key:
    return Key(finding.step, finding.micro, finding.kind, finding.tensor)
