"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass, field

from alignment.dump.keys import Phase
from alignment.recipes.recipe import Value

_SET_ASIDE = "; set aside with --ignore"


@dataclass(frozen=True)
class Difference:
    step: int  # where `align diff` would first see it
    phase: Phase
    name: str
    cause: str  # what it will do
    values: dict[str, Value]  # by who reads the setting


@dataclass
class Report:
    world_size: int
    equal: dict[str, object] = field(default_factory=dict)
    findings: list[Difference] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # equal settings that the stacks still treat differently
    not_compared: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # keys that have no effect on the numbers
    open: list[str] = field(default_factory=list)  # the names in `not_compared` that could have changed the answer
    set_aside: list[str] = field(default_factory=list)  # the names given with --ignore

    def add(self, finding: Difference) -> None:
        if finding.name in self.set_aside:
            values = " and ".join(f"{value.value} on {side}" for side, value in finding.values.items())
            self.not_compared.append(f"{finding.name} is {values}{_SET_ASIDE}")
        else:
            self.findings.append(finding)

    def leave_open(self, name: str, line: str, *other_names: str) -> None:
        if {name, *other_names} & set(self.set_aside):
            line += _SET_ASIDE
        elif name not in self.open:
            self.open.append(name)
        self.not_compared.append(line)
