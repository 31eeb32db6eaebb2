"""Comparing each side with the case's baseline, so that a failure says which side moved."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from alignment.baseline.drift import Drift, measure_drift
from alignment.baseline.file import Baseline, Lines, read_baseline
from alignment.baseline.fingerprint import Slot, group_of
from alignment.baseline.store import Store, machine_key
from alignment.case.identity import Written, as_written, identity
from alignment.case.load import case_argument
from alignment.case.plan import Plan
from alignment.compare.findings import blame
from alignment.compare.judge import judge
from alignment.compare.limits import LIFTED_LIMIT
from alignment.compare.parameters import ONE_RANKS
from alignment.dump.keys import PHASE_OF_KIND, PHASES, SUMMARY_KINDS
from alignment.dump.model import Dump
from alignment.dump.reader import open_dump
from alignment.errors import AlignError
from alignment.result import Check, Finding, RoutineNote, Row

BASELINE = "matches_baseline"


@dataclass
class Standing:
    """How the sides compare with the baseline. `error` says why there is no usable one, and how to get one."""

    drifts: dict[str, Drift] = field(default_factory=dict)
    native_findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def check(self) -> Check | None:
        if self.error:
            return Check(name=BASELINE, passed=False, detail=self.error)
        if not self.drifts:
            return None
        moved = [side for side, drift in self.drifts.items() if drift.moved]
        moved = moved or [side for finding in self.native_findings for side in finding.sides_at_fault]
        detail = f"{' and '.join(moved)} moved from the baseline" if moved else "both sides match the baseline"
        if not moved and any(drift.unchecked for drift in self.drifts.values()):
            detail += ", in the part of it that was captured"
        return Check(name=BASELINE, passed=not moved, detail=detail)

    def attribute(self, finding: Finding) -> None:
        """A side has moved here if its drift starts here, or if it is the only side that has moved at all."""
        slot = Slot(finding.step, finding.kind, finding.tensor)
        movers = [side for side, drift in self.drifts.items() if drift.moved]
        here = [side for side in movers if self.drifts[side].has_moved(slot)]
        for side, drift in self.drifts.items():
            starts_here = side in movers and next(iter(drift.moved)) in (slot, slot._replace(name=group_of(slot.name)))
            if starts_here or movers == [side]:
                finding.baseline[side] = "moved"
            else:
                finding.baseline[side] = "moved earlier" if side in here else "matches"
        moved = [side for side, status in finding.baseline.items() if status == "moved"]
        blame(finding, moved or (here if len(here) == 1 else finding.sides_at_fault))

    def findings(self, rows: list[Row], explained: bool) -> list[Finding]:
        """The first drift that comparing the sides cannot see, because both made it or the case accepts it."""
        firsts = [(slot, drift) for drift in self.drifts.values() for slot in list(drift.moved)[:1]]
        if not firsts:
            return self.native_findings
        slot, drift = min(firsts, key=lambda first: _place(first[0], self.drifts.values()))
        apart = {Slot(row.key.step, row.key.kind, row.key.name) for row in rows if row.status == "diverged"}
        apart |= {each._replace(name=group_of(each.name)) for each in apart}
        sides = [side for side, each in self.drifts.items() if slot in each.moved]
        if explained and (len(sides) == 1 or slot in apart):
            return []
        who = "both sides" if len(sides) > 1 else sides[0]
        cause = f"{who} moved from the baseline here first; if that is meant, freeze the case again"
        finding = _slot_finding(slot, cause, "baseline", sides)
        finding.baseline = {side: "moved" if side in sides else "matches" for side in self.drifts}
        if math.isfinite(drift.moved[slot]):
            finding.rel_l2, finding.limit = drift.moved[slot], LIFTED_LIMIT
        return [finding]


def _place(slot: Slot, drifts: Iterable[Drift]) -> tuple[int, int, float]:
    """The sides need not have the same lines, so within a phase the place is a share of them."""
    shares = [drift.lines.index(slot) / len(drift.lines) for drift in drifts if slot in drift.lines]
    return slot.step, PHASES.index(PHASE_OF_KIND[slot.kind]), sum(shares) / len(shares)


def _slot_finding(slot: Slot, cause: str, kind: str, sides: list[str]) -> Finding:
    name = slot.name.removesuffix(".*").replace("*", "model")
    finding = Finding(step=slot.step, phase=PHASE_OF_KIND[slot.kind], name=name, cause=cause, cause_kind=kind)
    finding.tensor, finding.kind, finding.sides_at_fault = slot.name, slot.kind, sides
    return finding


def stand_against_baseline(plan: Plan, lifted: dict[str, Dump], native: dict[str, Dump] | None) -> Standing:
    store, standing, written = Store.beside(plan.loaded.path), Standing(), as_written(plan)
    if written.changed:
        if not _is_baseline_of(store.lifted, actual := identity(plan)):
            reason = f"--set changes the {' and '.join(written.changed)}, which makes this another case"
            return Standing(notes=[f"{reason}: the sides were compared only with each other"])
        written = Written(actual, written.steps, [])  # the file has changed, and `--set` undoes that
    try:
        baseline = _current(plan, written, store.lifted)
        if plan.case.train.steps > baseline.steps:
            standing.notes.append(
                f"the baseline ends at step {baseline.steps}, so later steps were not compared with it"
            )
        for name, dump in lifted.items():
            lines = baseline.lines_for(name)
            if lines is None:
                raise AlignError(f"the baseline {store.lifted} is stale: it has no side {name}")
            _require_same_form(lines, dump, store.lifted)
            drift = standing.drifts[name] = measure_drift(lines, dump, plan.sides[name].selection.wants)
            if (folder := store.tensors(baseline.checksum, name)).exists():
                _hold_against_tensors(open_dump(folder), dump, drift)
                standing.notes.append(RoutineNote(f"{name} was also compared with the baseline's full tensors"))
            standing.notes += _gaps(name, drift)
    except AlignError as error:
        return Standing(error=f"{error}\nTo freeze it: {_freeze_command(plan)}")
    if unknown := max(drift.unknown for drift in standing.drifts.values()):
        standing.notes.append(f"{unknown:,} captured tensors are not in the baseline; `align freeze` would add them")
    for name, dump in (native or {}).items():
        _hold_against_native(plan, written, name, dump, standing)
    return standing


def _freeze_command(plan: Plan, *flags: str) -> str:
    return shlex.join(["align", "freeze", case_argument(plan.loaded.path), *flags])


def _gaps(name: str, drift: Drift) -> Iterator[str]:
    if drift.unchecked:
        total = drift.unchecked + len(drift.lines)
        only_scalars = all(slot.kind in (*SUMMARY_KINDS, "batch") for slot in drift.lines)
        rest = ": it was checked only in its batches, losses and optimizer scalars" if only_scalars else ""
        yield f"{name}: {drift.unchecked:,} of {total:,} lines of the baseline were not captured, so not checked{rest}"


def _require_same_form(lines: Lines, dump: Dump, path: Path) -> None:
    if any(ONE_RANKS.match(slot.name) for slot in lines) and not any(ONE_RANKS.match(key.name) for key in dump.tensors):
        raise AlignError(
            f"the baseline {path} is stale: it has each rank's shards separately, and captures now merge them"
        )


def _is_baseline_of(path: Path, what: dict[str, str]) -> bool:
    try:
        return what.items() <= read_baseline(path).identity.items()
    except AlignError:
        return False


def _current(plan: Plan, written: Written, path: Path) -> Baseline:
    if not path.exists():
        raise AlignError(f"the baseline {path} is missing")
    baseline = read_baseline(path)
    changed = [name for name, value in written.identity.items() if baseline.identity.get(name) != value]
    changed += ["number of steps"] * (min(plan.case.train.steps, written.steps) > baseline.steps)
    if changed:
        raise AlignError(f"the baseline {path} is stale: the case's {' and '.join(changed)} changed")
    return baseline


def _hold_against_tensors(frozen: Dump, dump: Dump, drift: Drift) -> None:
    exact: dict[Slot, float] = {}
    for row in judge(frozen, dump):
        if row.status == "diverged":
            exact.setdefault(Slot(row.key.step, row.key.kind, row.key.name), row.error)
    drift.lines = [*dict.fromkeys(Slot(key.step, key.kind, key.name) for key in frozen.tensors), *drift.lines]
    drift.moved = exact | {slot: gap for slot, gap in drift.moved.items() if slot not in exact}


def _hold_against_native(plan: Plan, written: Written, name: str, dump: Dump, standing: Standing) -> None:
    path = Store.beside(plan.loaded.path).native(name, dump)
    if not path.exists():
        standing.notes.append(
            f"{name} has no native baseline for {machine_key(dump)}, so it was not checked bit for bit"
        )
        return
    try:
        lines = _current(plan, written, path).lines_for(name) or {}
        _require_same_form(lines, dump, path)
    except AlignError as error:
        standing.error = f"{error}\nTo freeze it: {_freeze_command(plan, '--native')}"
        return
    drift = measure_drift(lines, dump, plan.sides[name].selection.wants, native=True)
    for slot in list(drift.moved)[:1]:
        cause = f"{name}'s bits differ from its native baseline for {machine_key(dump)}"
        standing.native_findings.append(_slot_finding(slot, cause, "native_baseline", [name]))
    if not drift.moved:
        part = ", in the part of it that was captured" if drift.unchecked else ""
        standing.notes.append(f"{name} matches its native baseline for {machine_key(dump)} bit for bit{part}")
