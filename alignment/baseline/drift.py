"""How far one side has moved from its baseline."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from alignment.baseline.file import Lines
from alignment.baseline.fingerprint import Slot, digests, distance, fingerprint, group_of, slots
from alignment.compare.limits import LIFTED_LIMIT
from alignment.dump.keys import SUMMARY_KINDS
from alignment.dump.model import Dump

Wanted = Callable[[int, str, str], bool]


@dataclass
class Drift:
    moved: dict[Slot, float] = field(default_factory=dict)  # in execution order, with the estimated distance
    lines: list[Slot] = field(default_factory=list)  # all that were checked, in execution order
    unchecked: int = 0  # lines for tensors that this run was not asked to capture
    unknown: int = 0  # tensors that the baseline has in no step

    def has_moved(self, slot: Slot) -> bool:
        return slot in self.moved or slot._replace(name=group_of(slot.name)) in self.moved


def lines_of(dump: Dump, *, native: bool = False) -> Lines:
    summarise = digests if native else fingerprint
    return {slot: summarise(slot, tensors) for slot, tensors in slots(dump).items()}


def measure_drift(frozen: Lines, dump: Dump, wanted: Wanted, *, native: bool = False) -> Drift:
    """Compare a dump with the baseline's lines for the steps that it ran.

    A tensor that is `wanted` and absent counts as moved.
    """
    named = [slot for slot in frozen if slot.kind not in SUMMARY_KINDS and not slot.name.endswith("*")]
    # Groups take only the tensors that the baseline knows, so that a tap added later does not disturb them.
    current = slots(dump, named)
    members: dict[tuple[str, str], list[str]] = {}
    for slot in named:
        members.setdefault((slot.kind, group_of(slot.name)), []).append(slot.name)
    drift, last = Drift(), dump.steps[-1]
    for slot, fields in frozen.items():
        if slot.step > last:
            continue
        if not all(wanted(slot.step, slot.kind, name) for name in members.get(slot[1:], [slot.name])):
            drift.unchecked += 1
            continue
        drift.lines.append(slot)
        if slot not in current:
            gap = math.inf
        elif native:
            gap = 0.0 if digests(slot, current[slot]) == fields else math.inf
        else:
            gap = distance(slot, fields, fingerprint(slot, current[slot]))
        if gap > LIFTED_LIMIT:
            drift.moved[slot] = gap
    drift.unknown = len({slot[1:] for slot in current if not slot.name.endswith("*")} - {slot[1:] for slot in frozen})
    return drift
