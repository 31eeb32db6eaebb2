"""One audit of a case, from its plan to its saved result."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path

from alignment.audit import gradients, invariance
from alignment.audit.subject import STEPS, Checked, Subject
from alignment.audit.variations import VARIATIONS, NotApplicableError, Variation
from alignment.case.batches import write_drawn_batches
from alignment.case.load import LoadedCase
from alignment.case.plan import Plan, make_plan
from alignment.case.schema import Capture
from alignment.compare.acceptance import no_longer_occurs
from alignment.compare.policy import KnownDivergence, Policy
from alignment.compare.verdict import Comparison, decide
from alignment.errors import AlignError
from alignment.locations import AUDIT_SUFFIX
from alignment.result import Audit, Check, Finding, Result, RoutineNote
from alignment.run.case_run import RunOptions, recorded, side_record
from alignment.run.claims import require_claims
from alignment.run.progress import Progress
from alignment.run.runner import Runner

CHECKS: tuple[Audit, ...] = typing.get_args(Audit)


def audit_case(
    loaded: LoadedCase, options: RunOptions, *, sides: Sequence[str] = (), checks: Sequence[Audit] = ()
) -> Result:
    """It has a directory of its own, so that it never stands in for a run of the case."""
    if unknown := [name for name in sides if name not in loaded.case.sides]:
        raise AlignError(
            f"--side {unknown[0]}: the case has no such side; its sides are {', '.join(loaded.case.sides)}"
        )
    with recorded(loaded, options, "audit", loaded.name + AUDIT_SUFFIX) as result:
        result.precision, plan = "lifted", _plan(loaded, sides)
        runner = Runner(plan, Path(result.directory), options.launch, Progress(result.case), fresh=options.fresh)
        audit = _Audit(runner, result, [name for name in CHECKS if name in (checks or CHECKS)])
        audit.run()
        if len(plan.sides) == len(loaded.case.sides):
            result.findings += map(no_longer_occurs, audit.unused_entries())
        result.untested += [f"side {name} was not audited" for name in loaded.case.sides if name not in plan.sides]
        audit.conclude(required=bool(checks))
    return result


def _plan(loaded: LoadedCase, sides: Sequence[str]) -> Plan:
    """The case as it is, but lifted, unbroken, short and with every tensor captured."""
    case = loaded.case
    train = dataclasses.replace(case.train, steps=STEPS, resume_after=None)
    unbroken = {
        name: side.model_copy(update={"train": {k: v for k, v in side.train.items() if k != "resume_after"}})
        for name, side in case.sides.items()
    }
    changes = {
        "train": train,
        "sides": unbroken,
        "capture": Capture(),
        "precision": "lifted",
        "prove_determinism": False,
    }
    plan = make_plan(dataclasses.replace(loaded, case=case.model_copy(update=changes)))
    return dataclasses.replace(
        plan, sides={name: side for name, side in plan.sides.items() if name in (sides or [name])}
    )


class _Audit:
    def __init__(self, runner: Runner, result: Result, checks: Sequence[Audit]) -> None:
        self._runner, self._result, self._checks = runner, result, checks
        self._errors: list[str] = []
        self._skipped: dict[tuple[str, Audit], str] = {}
        self._used: set[KnownDivergence] = set()

    def run(self) -> None:
        self._draw_batches()
        for name in self._runner.plan.sides:
            subject = Subject(self._runner, name)
            self._result.sides[name] = side_record(self._runner, name, [])
            try:
                require_claims(subject.plan, "lifted", subject.plain)
                self._result.sides[name] = side_record(self._runner, name, [subject.plain])
                self._audit(subject)
            except AlignError as error:
                self._errors.append(str(error))

    def _draw_batches(self) -> None:
        plan = self._runner.plan
        if recipes := [name for name in plan.sides if name in plan.loaded.recipes]:
            (drawn,), train = self._runner.draw("data", {recipes[0]: {}}), plan.case.train
            shape = train.steps, train.microbatches, train.micro_batch_size
            write_drawn_batches(drawn.rows, shape, Subject(self._runner, recipes[0]).usual.batches)
        elif plan.loaded.recipes:
            raise AlignError("this side trains on the other side's batches, so audit both")

    def _audit(self, subject: Subject) -> None:
        variations: dict[Audit, Variation] = {}
        for name in (name for name in self._checks if name in VARIATIONS):
            with self._attempt(subject, name):
                variations[name] = VARIATIONS[name](subject)
        with contextlib.suppress(AlignError):  # all at once is quicker; a check whose run fails will meet that again
            subject.free([run for name, each in variations.items() for run in each.runs(name)])
        for name in (name for name in self._checks if name in variations or name == gradients.NAME):
            known = [entry for entry in self._runner.plan.case.known if entry.audit in (None, name)]
            policy = Policy("rounding", known=known)
            with self._attempt(subject, name):
                if name == gradients.NAME:
                    self._add(subject, name, gradients.check(subject), policy)
                else:
                    self._add(subject, name, invariance.check(subject, name, variations[name], policy), policy)

    @contextlib.contextmanager
    def _attempt(self, subject: Subject, name: Audit) -> Iterator[None]:
        try:
            yield
        except NotApplicableError as reason:
            self._skipped[subject.name, name] = str(reason)
        except AlignError as error:
            self._errors.append(f"the check {name} could not run on {subject.name}: {error}")

    def _add(self, subject: Subject, name: Audit, checked: Checked, policy: Policy) -> None:
        """An entry that names nothing here may be for another check, or for `align run`."""
        result = self._result
        parts = [(origin, part) for origin in checked.findings for part in origin.parts or [origin]]
        known = [entry for entry in policy.known if any(entry.names(*each) for each in parts)]
        self._used.update(known)
        comparison, policy = (
            Comparison(checked.rows, checked.isolated, checked.findings, planned=True),
            Policy(known=known),
        )
        # A cause from the traced operations is known only afterwards, and an entry may ask for it.
        if checked.trace and (failing := [f for f in decide(comparison, policy).findings if self._is_new(subject, f)]):
            checked.trace(failing)
        decided = decide(comparison, policy)
        for finding in (*decided.findings, *decided.accepted):
            finding.audit, finding.sides_at_fault = name, [subject.name]
            finding.native = {subject.name: next(iter(finding.native.values()), finding.name)}
        detail = f"{subject.name}, {name}: {checked.detail}"
        result.checks.append(Check(name=f"{subject.name}.{name}", passed=decided.passed, detail=detail))
        result.findings += [finding for finding in decided.findings if self._is_new(subject, finding)]
        result.accepted += decided.accepted
        result.accepted_tensors += decided.accepted_tensors
        result.rows += [
            row._replace(detail=f"{subject.name}, {name}" + f": {row.detail}" * bool(row.detail))
            for row in decided.rows
        ]
        result.compared, result.differing = result.compared + decided.compared, result.differing + decided.differing
        result.notes += [note for note in decided.notes if note not in result.notes]
        result.untested += [f"{subject.name}: {text}" for text in (*checked.untested, *decided.untested)]
        self._errors += [decided.error] if decided.error else []

    def _is_new(self, subject: Subject, finding: Finding) -> bool:
        """One fault may fail several checks, and is given under the first."""
        place = finding.name, finding.phase, [subject.name]
        return all((each.name, each.phase, each.sides_at_fault) != place for each in self._result.findings)

    def unused_entries(self) -> list[KnownDivergence]:
        """Those for the audit alone that named nothing, although their check ran."""
        ran = {check.name.rpartition(".")[2] for check in self._result.checks}
        unused = [entry for entry in self._runner.plan.case.known if entry.audit in ran and entry not in self._used]
        return [] if self._errors else unused

    def _why_skipped(self, checks: Sequence[Audit]) -> Iterator[str]:
        alike: dict[tuple[str, str], list[Audit]] = {}
        for (side, name), why in self._skipped.items():
            if name in checks:
                alike.setdefault((side, why), []).append(name)
        for (side, why), names in alike.items():
            yield f"the check{'s' * (len(names) > 1)} {', '.join(names)} did not run on {side}: {why}"

    def conclude(self, *, required: bool) -> None:
        """With `required`, the checks were asked for by name, so each has to have run on some side."""
        result = self._result
        nowhere = [name for name in self._checks if all((side, name) in self._skipped for side in result.sides)]
        failed = nowhere if required or not result.checks else []
        result.untested += self._why_skipped([name for name in self._checks if name not in failed])
        self._errors += self._why_skipped(failed)
        errors = [row.error for row in result.rows if row.status != "missing"]
        result.max_error = math.nan if any(map(math.isnan, errors)) else max(errors, default=None)
        result.notes.append(RoutineNote("each side was compared only with itself, in float64"))
        if result.findings:
            result.verdict = "diverged"
            result.untested += self._errors
        elif self._errors:
            raise AlignError("\n".join(self._errors))
        else:
            result.verdict = "rounding"
