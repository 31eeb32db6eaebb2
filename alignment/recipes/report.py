"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass, field

from alignment.dump.keys import Phase
from alignment.recipes.recipe import Value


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
    ignored: list[str] = field(default_factory=list)  # keys about logging, saving and evaluating
