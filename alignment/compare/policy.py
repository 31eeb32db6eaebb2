"""What it takes to pass: the gate, and the differences that are accepted by name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import PositiveFloat, StringConstraints, field_validator

from alignment.compare.limits import LIMITS
from alignment.dump.keys import Phase
from alignment.result import Audit, Finding, Gate, Row
from alignment.validation import Strict

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

# Entries that together cover most tensors may be no looser than the loosest fixed limit.
_LOOSEST_BROAD_BOUND = max(LIMITS.values())
_DISTANCE_PROBLEMS = ("", "precision", "drift")


class Waiver(Strict):
    name: str
    bound: PositiveFloat
    reason: Text

    @field_validator("bound")
    @classmethod
    def _leaves_a_comparison(cls, bound: float) -> float:
        if bound >= 1:
            raise ValueError(
                f"a bound of {bound:g} would pass a tensor of zeros, so it must be below 1; "
                "to accept a larger difference, list the module where it starts under `known`"
            )
        return bound

    def covers(self, row: Row, gate: Gate) -> bool:
        """A waiver covers only a distance, never a fault in shape, dtype or top-k choice, or a NaN."""
        fails = row.status == "diverged" or (row.status == "rounding" and gate == "bitwise")
        within = row.problem in _DISTANCE_PROBLEMS and row.error <= self.bound
        return fails and within and fnmatchcase(row.key.name, self.name)

    def is_needed_for(self, row: Row, gate: Gate) -> bool:
        """Whether the waiver applies.

        One whose bound is below the row's limit waives unequal bits, not a divergence.
        """
        about_bits = row.status == "rounding" and (gate == "bitwise" or self.bound <= row.limit)
        return (about_bits or row.status in ("diverged", "waived")) and fnmatchcase(row.key.name, self.name)


class BitWaiver(Waiver):
    """Under the bitwise gate, lets tensors differ as far as their own limit allows."""

    bound: float = 0.0

    def covers(self, row: Row, gate: Gate) -> bool:
        return row.status == "rounding" and gate == "bitwise" and fnmatchcase(row.key.name, self.name)


class KnownDivergence(Strict):
    name: str
    phase: Phase | None = None  # None: the phase in which the module's difference starts
    cause: Text | None = None
    text: Text | None = None  # a part of the cause's sentence
    bound: PositiveFloat | None = None
    audit: Audit | None = None  # the entry is for this check of `align audit` alone
    reason: Text

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.name)

    def names(self, origin: Finding, part: Finding) -> bool:
        return (self.matches(origin.name) or self.matches(part.name)) and part.phase == (self.phase or origin.phase)

    def objection(self, part: Finding) -> str | None:
        """Why this entry does not cover a finding that it names."""
        if self.cause and part.cause_kind != self.cause:
            return f"its cause is `{part.cause_kind}`, and the entry says `{self.cause}`"
        if self.text and self.text not in part.cause:
            return f"its cause does not say `{self.text}`"
        if self.bound and not (size := largest_error(part.rows)) <= self.bound:
            return f"its error is {size:.1e}, and the entry's bound is {self.bound:g}"
        return None


def size_of(row: Row) -> float:
    """The row's error; infinite where there is none to measure."""
    unmeasured = row.status in ("missing", "undecided") or row.problem == "shape" or math.isnan(row.error)
    return math.inf if unmeasured else row.error


def largest_error(rows: Iterable[Row]) -> float:
    return max(map(size_of, rows), default=math.inf)


@dataclass(frozen=True)
class Policy:
    gate: Gate = "rounding"
    waivers: Sequence[Waiver] = ()
    known: Sequence[KnownDivergence] = ()

    def apply(self, rows: Sequence[Row]) -> list[Row]:
        """The rows, with those that a waiver covers marked. Applying it twice changes nothing."""
        if self.gate == "bitwise":  # which unequal digests fail, however small the difference behind them
            rows = [row._replace(status="diverged") if row.problem == "digest" else row for row in rows]
        return [self._waived(row) for row in rows] if self.waivers else list(rows)

    def _waived(self, row: Row) -> Row:
        waiver = next((waiver for waiver in self.waivers if waiver.covers(row, self.gate)), None)
        return row._replace(status="waived", detail=waiver.reason) if waiver else row

    def refusals(self, rows: Sequence[Row], accepted: Sequence[Row]) -> Iterator[str]:
        """Why the entries accept so much that a pass would mean nothing, if they do."""
        if not (self.waivers or self.known) or not (names := {row.key.name for row in rows}):
            return
        loose = [each.name for each in self.waivers if each.bound > _LOOSEST_BROAD_BOUND]
        large = any(size_of(row) > _LOOSEST_BROAD_BOUND for row in accepted)
        for each in self.known:
            if (large or each.cause in (None, "unknown")) and (each.bound or math.inf) > _LOOSEST_BROAD_BOUND:
                loose.append(each.name)
        if len(covered := _matching(names, loose)) > max(1, len(names) / 2):
            yield (
                f"the case's entries ({', '.join(loose)}) cover {len(covered):,} of the {len(names):,} names "
                f"compared, so a pass would mean nothing. Name fewer, or give each a bound of at most "
                f"{_LOOSEST_BROAD_BOUND:g}"
            )
        waived = [each.name for each in self.waivers]
        if self.gate == "bitwise" and _matching(names, waived) == names:
            yield (
                f"the waivers ({', '.join(waived)}) cover every tensor, so no bit would be checked. "
                "Name fewer, or use --gate rounding"
            )


def _matching(names: set[str], patterns: Sequence[str]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}
