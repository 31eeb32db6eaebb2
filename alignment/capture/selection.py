"""Which tensors a run keeps."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from alignment.dump.keys import PARAMETER_KINDS, SUMMARY_KINDS


@dataclass(frozen=True)
class Tap:
    """A place where both sides compute the same quantity, and what is recorded there."""

    name: str
    kinds: tuple[str, ...]
    owner: str | None = None  # set when the tap marks a stretch of this module's code and is no module itself
    consumer: str | None = None  # the code that its output feeds, when that is not the parent module

    def owner_of(self, kind: str) -> str | None:
        return self.consumer if kind == "output_grad" and self.consumer else self.owner


@dataclass(frozen=True)
class Selection:
    steps: tuple[int, ...] | None = None  # None: every step
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    taps: tuple[Tap, ...] | None = field(default=None, repr=False)  # None: whatever is offered
    digests_only: bool = False

    @functools.cached_property
    def tap_by_name(self) -> dict[str, Tap]:
        return {tap.name: tap for tap in self.taps or ()}

    def has_step(self, step: int) -> bool:
        return self.steps is None or step in self.steps

    def has_name(self, name: str) -> bool:
        return any(fnmatchcase(name, p) for p in self.include) and not any(fnmatchcase(name, p) for p in self.exclude)

    def wants(self, step: int, kind: str, name: str) -> bool:
        if kind in SUMMARY_KINDS:
            return True
        if not self.has_step(step):
            return False
        if kind == "batch":
            return True
        if kind == "weight" and step > 1 and self.has_step(step - 1):
            return False  # the step before has recorded it as `updated`
        if self.taps is not None and kind not in PARAMETER_KINDS:
            tap = self.tap_by_name.get(name)
            if tap is None or kind not in tap.kinds:
                return False
        return self.has_name(name)
