"""The steps of a diagnosis in order: lift to float64, isolate, measure the noise, trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from alignment.compare.findings import failing, first_divergence, origins, unequal_bits
from alignment.compare.judge import judge
from alignment.compare.limits import LIFTED_LIMIT
from alignment.compare.modules import add_classes, key_of
from alignment.compare.noise import Measured, arbitrate, nearer_truth
from alignment.compare.origins import ranks_apart
from alignment.compare.policy import Policy
from alignment.compare.resumed import RESUME
from alignment.compare.scalar_drift import CEILING, ScalarDrift, is_inherited, may_drift
from alignment.compare.shares import is_share, reweighing
from alignment.compare.verdict import Comparison, all_bitwise, decide
from alignment.descent.findings import Precision
from alignment.dump.keys import SUMMARY_KINDS, Key
from alignment.dump.model import Dump, Tensor
from alignment.errors import AlignError
from alignment.result import Finding, RoutineNote, Row
from alignment.run.descent import Conditions, trace_origins
from alignment.run.runner import Request, Runner

DumpPair = tuple[Dump, Dump]
# A module's own error may be under the limit and still grow past it. Honest float64 noise stays below this too.
_FAINT_LIMIT = LIFTED_LIMIT / 100
_TOO_NOISY = 0.25
_AGREEING = ("bitwise", "rounding")


@dataclass
class Diagnosis:
    """What the runs showed. The verdict decides what that means."""

    rows: list[Row]
    ranks_apart: frozenset[Key]
    isolated: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)

    @property
    def comparison(self) -> Comparison:
        return Comparison(self.rows, self.isolated, self.findings, planned=True, ranks_apart=self.ranks_apart)


def only_steps(dump: Dump, steps: Collection[int]) -> Dump:
    return dataclasses.replace(dump, tensors={key: t for key, t in dump.tensors.items() if key.step in steps})


def span(steps: Sequence[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


class Diagnostician:
    def __init__(self, runner: Runner, policy: Policy) -> None:
        self._runner, self._policy = runner, policy
        # Unequal bits are looked at last, so until then a waiver must not act on them.
        self._for_faults = dataclasses.replace(policy, gate="rounding")
        reference, other = runner.plan.sides
        self._sides = reference, other
        self._reference = runner.plan.sides[reference]
        self._reweigh: tuple[tuple[int, int, float], ...] = ()
        self._drift: ScalarDrift | None = None
        self._isolations: dict[tuple[int, ...], DumpPair | AlignError] = {}
        self._traceable: list[tuple[list[Finding], Conditions]] = []
        self._labels: Counter[str] = Counter()

    def diagnose(self, own: dict[str, Dump], lifted: dict[str, Dump]) -> Diagnosis:
        """`own` is the sides' free runs in the case's precision, and `lifted` their free runs in float64."""
        first, second = self._sides
        self._reweigh = reweighing(lifted[first], lifted[second])
        diagnosis = self._lifted(lifted[first], lifted[second])
        if self._runner.plan.case.precision != "lifted":
            self._native(own[first], own[second], diagnosis)
        elif self._wants_bits(diagnosis):
            reference, isolated = self._isolate(lifted[first], self._first_steps(), "bits")
            found = self._add_unequal_bits(reference, isolated, judge(reference, isolated), diagnosis)
            self._may_trace(found, reference, (reference, isolated), self._first_steps(), "lifted")
        add_classes((each for finding in diagnosis.findings for each in (finding, *finding.parts)), lifted)
        self._descend(diagnosis)
        return diagnosis

    def _may_trace(
        self, found: list[Finding], reference: Dump, pair: DumpPair, steps: list[int], at: Precision
    ) -> None:
        self._traceable.append((found, Conditions(reference, dict(zip(self._sides, pair, strict=True)), steps, at)))

    def _descend(self, diagnosis: Diagnosis) -> None:
        """Only for what fails the case, so that a known divergence costs a passing run nothing."""
        failed = set(map(id, decide(diagnosis.comparison, self._policy).findings)) if diagnosis.findings else set()
        for found, conditions in self._traceable:
            if wanted := [each for finding in found for each in (finding, *finding.parts) if id(each) in failed]:
                label, reference = self._unused("traced"), conditions.reference
                request = functools.partial(self._request, label=label, reference=reference)
                trace_origins(self._runner, wanted, conditions, request)

    def _lifted(self, reference: Dump, other: Dump) -> Diagnosis:
        rows = self._for_faults.apply(judge(reference, other))
        if may_drift(reference, other) and any(map(is_inherited, rows)):
            self._drift = ScalarDrift(reference, other, rows)
            with contextlib.suppress(AlignError):  # the rows then fail, and the search for their origins says why
                rows = self._without_drift(reference, rows, self._drift)
        diagnosis = Diagnosis(rows, frozenset(row.key for row in rows if ranks_apart(reference, row)))
        if differing := failing(rows):
            step, steps = differing[0].key.step, self._first_steps()
            self._find_origins(reference, other, steps if step in steps else [*range(1, step + 1)][-2:], diagnosis)
        self._add_wrong_loads(reference, other, rows, diagnosis)
        return diagnosis

    def _add_wrong_loads(self, reference: Dump, other: Dump, free: list[Row], diagnosis: Diagnosis) -> None:
        """A side that did not load what it saved shows that by itself, also in a step that was not isolated."""
        found = {row.key for finding in diagnosis.findings for row in finding.rows}
        if rows := [row for row in free if row.problem == RESUME and row.key not in found]:
            diagnosis.findings += self._origins(reference, other, rows)

    def _without_drift(self, reference: Dump, rows: list[Row], drift: ScalarDrift) -> list[Row]:
        """Where float32 scalars set the free runs apart, a captured tensor is judged from identical inputs instead."""
        steps = list(self._reference.selection.steps or ())
        isolated: dict[Key, Row] = {}
        last = math.inf  # the first step with a real difference, which the steps after it inherit as well
        for some in (self._first_steps(), steps):
            if some and last == math.inf:
                found = self._judge_isolated(self._isolate(reference, some, "isolated"), LIFTED_LIMIT)
                isolated = {row.key: row for row in found}
                real = (row.key for row in found if row.status not in _AGREEING and row.key.kind != "loss")
                last = min((key.step for key in real), default=last)
        if last == 1:
            return rows
        judged = []
        for free, wide in zip(rows, self._for_faults.apply(drift.rows(steps)), strict=True):
            own = isolated.get(free.key)
            if not is_inherited(free) or free.key.step > last:
                judged.append(free)
            elif free.key.step not in steps:
                judged.append(wide)
            elif own and own.status in _AGREEING and wide.status in _AGREEING:
                judged.append(own._replace(status="rounding", detail="judged from identical inputs"))
            else:
                judged.append(free)
        return judged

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
            diagnosis.isolated = self._judge_isolated(pair, limit)
            diagnosis.findings += (found := self._origins(*pair, diagnosis.isolated))
            self._may_trace(found, pair[0], pair, steps, "lifted")
            if diagnosis.findings or self._waivers_explain(diagnosis):
                break
        else:
            diagnosis.notes.append(
                "from identical inputs no module differs: the error builds up, or occurs only sometimes"
            )
            diagnosis.findings = first_divergence(reference, other, diagnosis.rows, self._sides)
        if steps[-1] < self._reference.recipe.steps:
            diagnosis.untested.append(f"isolation covered {span(steps)}; a fault that starts later is not named")

    def _judge_isolated(self, pair: DumpPair, limit: float) -> list[Row]:
        steps = pair[0].steps
        unbroken = [step for position, step in enumerate(steps, 1) if step == position]

        def limit_of(a: Tensor, _: Tensor) -> float:
            """Steps that ran freely have left their drift in the weights and in the optimizer's moments."""
            if not self._drift or a.key.step in unbroken or a.key.kind not in ("weight", "updated"):
                return limit
            return self._drift.limit(a.key) if a.key.kind == "weight" else CEILING

        return self._for_faults.apply(judge(*pair, limit_of))

    def _origins(self, reference: Dump, other: Dump, rows: list[Row]) -> list[Finding]:
        return origins(reference, other, rows, self._sides, self._policy.known)

    def _native(self, reference: Dump, other: Dump, diagnosis: Diagnosis) -> None:
        free = judge(reference, other)
        if any(map(_lacks_input_gradients, (reference, other))):
            free = [row for row in free if (row.status, row.key.kind) != ("missing", "input_grad")]
        if all_bitwise(free) and not failing(diagnosis.rows):
            diagnosis.isolated += [row for row in diagnosis.rows if row.status == "waived"]
            diagnosis.rows = free
            return
        steps = self._first_steps()
        a, b = self._measure(reference, steps)
        judged = arbitrate(a, b)
        logic, native = (self._for_faults.apply(rows) for rows in (judged.logic, judged.native))
        diagnosis.findings += (found := self._origins(a.truth, b.truth, logic))
        self._may_trace(found, a.native, (a.truth, b.truth), steps, "lifted")
        found = self._origins(a.native, b.native, native)
        self._may_trace(found, a.native, (a.native, b.native), steps, "native")
        for origin in found:
            for finding in (origin, *origin.parts):
                if side := judged.lossy.get(key_of(finding)):
                    finding.sides_at_fault = [side]
            diagnosis.findings.append(origin)
        # The free runs drift apart by flipped choices, which proves nothing; a NaN, hole or dtype in them still counts.
        self._add_wrong_loads(reference, other, free, diagnosis)
        broken = [row for row in free if row.problem in ("nonfinite", "dtype", RESUME) or row.status == "missing"]
        if broken and not diagnosis.findings:
            diagnosis.findings = first_divergence(reference, other, broken, self._sides)
        diagnosis.isolated += [*logic, *native, *(row for row in diagnosis.rows if row.status == "waived")]
        wrong = {row.key: row for row in (*failing(logic), *broken)}
        later = [row for row in diagnosis.rows if row.key.step not in steps]
        diagnosis.rows = [wrong.get(row.key, row) for row in (*native, *later)]
        if all_bitwise(diagnosis.rows):  # from identical inputs only, which must not read as equal runs
            unequal = {row.key for row in free if row.status != "bitwise"}
            diagnosis.rows = [row._replace(status="rounding") if row.key in unequal else row for row in diagnosis.rows]
        if self._wants_bits(diagnosis):
            found = self._add_unequal_bits(a.native, b.native, native, diagnosis)
            self._may_trace(found, a.native, (a.native, b.native), steps, "native")
            for finding in found:
                if finding.bits:
                    finding.bits.nearer_truth = nearer_truth(a, b, key_of(finding))
        compared = "each side's noise against a lifted run was compared with the other side's"
        diagnosis.notes.append(RoutineNote(f"{compared}; the largest ratio is {judged.largest_ratio:.1f}"))
        if noisy := sorted({row.key.name for row in native if row.limit > _TOO_NOISY and not row.problem}):
            diagnosis.untested.append(
                f"rounding alone may move single elements of {noisy[0]} and {len(noisy) - 1:,} more by over "
                f"{_TOO_NOISY:.0%}, so only their logic and their systematic error are well tested"
            )
        if later:
            diagnosis.untested.append(f"rounding noise was measured in {span(steps)}; other steps only in float64")

    def _measure(self, reference: Dump, steps: list[int]) -> tuple[Measured, Measured]:
        """Each side's native result and its float64 result, all from the inputs of the first side's native run."""
        first, second = self._sides
        reference = self._captured(reference, steps, lifted=False)
        runs = self._runner.run(
            dataclasses.replace(self._request(first, "truth", reference, steps), lifted=True),
            self._request(second, "pinned", reference, steps),
            dataclasses.replace(self._request(second, "truth", reference, steps), lifted=True),
        )
        ours, our_truth, theirs, their_truth = (only_steps(dump, steps) for dump in (reference, *runs))
        return Measured(first, ours, our_truth), Measured(second, theirs, their_truth)

    def _leaves_no_fault(self, diagnosis: Diagnosis) -> bool:
        """Whether the case accepts all that has been found. Its entries may be for runs that are still to come."""
        found = decide(diagnosis.comparison, self._for_faults).findings
        return all(finding.cause_kind == "no_longer_occurs" for finding in found)

    def _waivers_explain(self, diagnosis: Diagnosis) -> bool:
        """Whether each distance between the free runs can follow from a tensor that is waived in isolation."""
        distances = [row for row in diagnosis.rows if row.status == "diverged" and row.problem in ("", "choice")]
        waived = any(row.status == "waived" for row in diagnosis.isolated)
        return waived and self._leaves_no_fault(dataclasses.replace(diagnosis, rows=distances))

    def _wants_bits(self, diagnosis: Diagnosis) -> bool:
        return self._policy.gate == "bitwise" and not all_bitwise(diagnosis.rows) and self._leaves_no_fault(diagnosis)

    def _add_unequal_bits(self, reference: Dump, other: Dump, rows: list[Row], diagnosis: Diagnosis) -> list[Finding]:
        rows = self._policy.apply(rows)
        found = unequal_bits(reference, other, rows, self._sides)
        diagnosis.isolated += rows
        diagnosis.findings += found
        return found

    def _first_steps(self) -> list[int]:
        """The first unbroken run of captured steps. Across a gap the optimizer's state would carry an error in."""
        captured = self._reference.selection.steps or ()
        return [step for position, step in enumerate(captured) if step - position == captured[0]]

    def _request(self, side: str, label: str, reference: Dump, steps: list[int]) -> Request:
        """An isolated run, on batches padded as the reference's were."""
        layout = self._reference.parallel
        padding = self._reference.recipe.pad_multiple or (layout.tp if layout.sp else 1)
        job = {"steps": tuple(steps)}
        request = Request(side, label, steps=steps[-1], job=job, against=reference, pad_multiple=padding)
        reweigh = tuple(each for each in self._reweigh if each[0] <= steps[-1] and side == self._sides[1])
        return dataclasses.replace(request, reweigh=reweigh)

    def _unused(self, label: str) -> str:
        """Each run of a side needs a folder of its own."""
        self._labels[label] += 1
        return label if self._labels[label] == 1 else f"{label}{self._labels[label]}"

    def _captured(self, reference: Dump, steps: list[int], *, lifted: bool) -> Dump:
        """The reference with all the tensors of `steps`, which takes another run when it did not keep them."""
        kept = {key.step for key in reference.tensors if key.kind not in SUMMARY_KINDS and not is_share(key)}
        if set(steps) <= kept and not _lacks_input_gradients(reference):
            return reference
        again = Request(self._sides[0], self._unused("late"), lifted, steps[-1], {"steps": tuple(steps)})
        return self._runner.run(again)[0]

    def _isolate(self, reference: Dump, steps: list[int], label: str) -> DumpPair:
        """The lifted reference and the other side isolated against it. The same steps are never run twice."""
        if (key := tuple(steps)) not in self._isolations:
            try:
                reference = self._captured(reference, steps, lifted=True)
                request = self._request(self._sides[1], self._unused(label), reference, steps)
                (other,) = self._runner.run(dataclasses.replace(request, lifted=True))
                self._isolations[key] = only_steps(reference, steps), only_steps(other, steps)
            except AlignError as error:
                self._isolations[key] = error
        if isinstance(pair := self._isolations[key], AlignError):
            raise pair
        return pair


def _lacks_input_gradients(dump: Dump) -> bool:
    return dump.info.get("input_grads") == "unshared"
