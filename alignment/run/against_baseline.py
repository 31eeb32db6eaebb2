"""Holding each side against the case's baseline, so that a failure says which side moved."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from alignment.baseline.drift import Drift, measure_drift
from alignment.baseline.file import Baseline, read_baseline
from alignment.baseline.fingerprint import Slot, group_of
from alignment.baseline.store import Store, machine_key
from alignment.case.identity import changing_overrides, identity
from alignment.case.load import case_argument, load_case
from alignment.case.plan import Plan, make_plan
from alignment.compare.judge import LIFTED_LIMIT, judge
from alignment.dump.keys import PHASE_OF_KIND
from alignment.dump.model import Dump
from alignment.dump.reader import open_dump
from alignment.errors import AlignError
from alignment.result import Check, Finding, Row

BASELINE = "matches_baseline"


@dataclass
class Standing:
    """How the sides stand against the baseline. `error` says why there is none to go by, and how to get one."""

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
        finding.sides_at_fault = moved or (here if len(here) == 1 else finding.sides_at_fault)

    def findings(self, rows: list[Row], explained: bool) -> list[Finding]:
        """The first drift that comparing the sides cannot see, because both made it or the case accepts it."""
        firsts = [(slot, drift) for drift in self.drifts.values() for slot in list(drift.moved)[:1]]
        if not firsts:
            return self.native_findings
        order = {slot: place for drift in self.drifts.values() for place, slot in enumerate(drift.lines)}
        slot, drift = min(firsts, key=lambda first: order[first[0]])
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


def _slot_finding(slot: Slot, cause: str, kind: str, sides: list[str]) -> Finding:
    name = slot.name.removesuffix(".*").replace("*", "model")
    finding = Finding(step=slot.step, phase=PHASE_OF_KIND[slot.kind], name=name, cause=cause, cause_kind=kind)
    finding.tensor, finding.kind, finding.sides_at_fault = slot.name, slot.kind, sides
    return finding


def stand_against_baseline(plan: Plan, lifted: dict[str, Dump], native: dict[str, Dump] | None) -> Standing:
    if reason := _why_another_case(plan):
        return Standing(notes=[f"{reason} makes this another case: the sides were compared only with each other"])
    store, standing = Store.beside(plan.loaded.path), Standing()
    try:
        baseline = _current(plan, store.lifted)
        for name, dump in lifted.items():
            lines = baseline.lines_for(name)
            if lines is None:
                raise AlignError(f"the baseline {store.lifted} is stale: it has no side {name}")
            drift = standing.drifts[name] = measure_drift(lines, dump, plan.wanted(name))
            if (folder := store.tensors(baseline.checksum, name)).exists():
                _hold_against_tensors(open_dump(folder), dump, drift)
                standing.notes.append(f"{name} was also held against the baseline's full tensors")
            if drift.unchecked or drift.unknown:
                standing.notes.append(
                    f"{name}: {drift.unchecked:,} lines of the baseline were not captured, "
                    f"and {drift.unknown:,} captured tensors are not in it"
                )
    except AlignError as error:
        return Standing(error=f"{error}\nTo freeze it: {_freeze_command(plan)}")
    for name, dump in (native or {}).items():
        _hold_against_native(plan, store, name, dump, standing)
    return standing


def _freeze_command(plan: Plan, *flags: str) -> str:
    return shlex.join(["align", "freeze", case_argument(plan.loaded.path), *flags])


def _why_another_case(plan: Plan) -> str | None:
    if changing := changing_overrides(plan):
        return f"setting {changing[0].partition('=')[0]}"
    if not plan.loaded.overrides:
        return None
    unchanged = load_case(plan.loaded.path, backend=plan.loaded.backend)
    if plan.case.train.steps > unchanged.case.train.steps:
        return "running more steps"
    return "a layout that needs other padding" if plan.pad_multiple != make_plan(unchanged).pad_multiple else None


def _current(plan: Plan, path: Path) -> Baseline:
    if not path.exists():
        raise AlignError(f"the baseline {path} is missing")
    baseline = read_baseline(path)
    changed = [name for name, value in identity(plan).items() if baseline.identity.get(name) != value]
    changed += ["number of steps"] * (plan.case.train.steps > baseline.steps)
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


def _hold_against_native(plan: Plan, store: Store, name: str, dump: Dump, standing: Standing) -> None:
    path = store.native(name, dump)
    if not path.exists():
        standing.notes.append(f"no native baseline applies to {name} on {machine_key(dump)}, so its bits were not held")
        return
    try:
        baseline = _current(plan, path)
    except AlignError as error:
        standing.error = f"{error}\nTo freeze it: {_freeze_command(plan, '--native')}"
        return
    drift = measure_drift(baseline.lines_for(name) or {}, dump, plan.wanted(name), native=True)
    for slot in list(drift.moved)[:1]:
        cause = f"{name}'s bits differ from its native baseline for {machine_key(dump)}"
        standing.native_findings.append(_slot_finding(slot, cause, "native_baseline", [name]))
    if not drift.moved:
        standing.notes.append(f"{name} matches its native baseline for {machine_key(dump)} bit for bit")
