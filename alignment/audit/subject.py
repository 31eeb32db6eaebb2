"""The runs of the side that is audited."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment.dump.model import Dump, Tensor
from alignment.dump.writer import DumpWriter, Label
from alignment.folders.directory import INPUTS
from alignment.result import Finding, Row
from alignment.run.runner import Request, Runner
from alignment.spec.job import Parallel, Recipe

STEPS = 2  # the second shows the state that the first leaves behind


@dataclass(frozen=True)
class Setup:
    """All in which two runs of one side may differ."""

    recipe: Recipe
    parallel: Parallel
    batches: Path
    keys: tuple[tuple[str, Any], ...] = ()  # that are changed in a trainer's own recipe
    removed: tuple[str, ...] = ()  # from it

    def training(self, **changes: Any) -> Setup:
        return dataclasses.replace(self, recipe=dataclasses.replace(self.recipe, **changes))


@dataclass
class Checked:
    """What one check found on one side."""

    rows: list[Row] = field(default_factory=list)
    isolated: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    detail: str = ""  # what was compared with what
    untested: list[str] = field(default_factory=list)
    trace: Callable[[Sequence[Finding]], None] | None = None  # gives some of the findings their lines of code


class Subject:
    def __init__(self, runner: Runner, name: str) -> None:
        self.runner, self.name, self.plan = runner, name, runner.plan.sides[name]
        self.inputs = runner.directory / INPUTS
        self.usual = Setup(self.plan.recipe, self.plan.parallel, self.inputs / "batches.npz")
        self._free: dict[Setup, Dump] = {}
        self._labels: set[str] = set()

    def request(self, label: str, setup: Setup, given: Path | None = None, **fields: Any) -> Request:
        """`given` is the dump whose tensors an isolated run takes."""
        steps = setup.recipe.steps
        job = {"recipe": setup.recipe, "parallel": setup.parallel, "batches": str(setup.batches)}
        job |= {"steps": tuple(range(1, steps + 1)), "state_steps": (STEPS,), "isolate": given and str(given), **fields}
        if setup.keys or setup.removed:
            keys = self.runner.plan.loaded.recipes[self.name].keys | dict(setup.keys)
            job["options"] = {key: value for key, value in keys.items() if key not in setup.removed}
        return Request(self.name, self._unused(label), lifted=True, steps=steps, job=job)

    def _unused(self, label: str) -> str:
        numbered = (label, *(f"{label}{number}" for number in range(2, len(self._labels) + 2)))
        self._labels.add(label := next(each for each in numbered if each not in self._labels))
        return label

    def run(self, *requests: Request) -> list[Dump]:
        return self.runner.train(*requests)

    def free(self, wanted: Sequence[tuple[str, Setup]]) -> list[Dump]:
        """Runs that are not isolated, each with a label. None is made twice."""
        new = {each: label for label, each in reversed(wanted) if each not in self._free}
        dumps = self.run(*(self.request(label, each) for each, label in new.items()))
        self._free |= zip(new, dumps, strict=True)
        return [self._free[each] for _, each in wanted]

    @property
    def plain(self) -> Dump:
        return self.free([("", self.usual)])[0]

    def write(self, label: str, like: Dump, tensors: Iterable[Tensor]) -> Path:
        """A dump for an isolated run to take its tensors from."""
        writer = DumpWriter(self.runner.directory / f"{self.name}.{self._unused(f'{label}.given')}" / "dump")
        for each in tensors:
            writer.add(Label(each.key, each.dtype, each.native, None, each.sequence_axes, each.owner), each.read())
        writer.finish(like.info | {"own_names": True}, like.settings, parameters=like.parameters)
        return writer.directory
