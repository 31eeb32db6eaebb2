"""The baseline file: tab-separated text with a checksum. See docs/baselines.md.

Version 1 has a header with the case's identity and the gate state and versions that it was written in, then lines of
`step kind name values`, then the checksum.

- Each loss term, gradient norm, clip factor and learning rate has its full values at every step, by microbatch.
- Each tensor of the first captured step has its norm, and three seeded random projections as fractions of it. These
  estimate the squared L2 distance, typically within a factor of two.
- In later captured steps, each layer (`model.layers.3.*`) and kind has the same over all its tensors.
- A native baseline has a digest in place of the norm and projections. Its file is named for the side, device,
  instruction set and thread count, such as `glm52_fp32.torch.cpu-x86_64-avx512-1t.tsv`.

Sides whose taps differ get lines of their own. A baseline that has a command's ranks apart, under `rankN.`, is stale
once they are merged.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment.baseline.fingerprint import Fields, Slot
from alignment.errors import AlignError
from alignment.files import parse_json, read_text, write_atomic

FORMAT = "align-baseline"
VERSION = 1

Lines = dict[Slot, Fields]


@dataclass
class Baseline:
    identity: dict[str, str]  # what it is a baseline of; any change makes it stale
    steps: int
    sides: dict[str, Lines]  # sides that agree share one set of lines
    frozen_in: dict[str, Any] = field(default_factory=dict)  # the gate state and versions, for people

    def lines_for(self, side: str) -> Lines | None:
        """Lines that the sides share also serve a side that has been renamed."""
        first, *others = self.sides.values()
        return self.sides.get(side, first if all(lines is first for lines in others) else None)

    @property
    def checksum(self) -> str:
        return _checksum(list(self._text()))

    def write(self, path: Path) -> None:
        write_atomic(path, "\n".join([*self._text(), f"end\t{self.checksum}", ""]))

    def _text(self) -> Iterator[str]:
        yield f"{FORMAT}\t{VERSION}"
        yield f"steps\t{self.steps}"
        for section in ("identity", "frozen_in"):
            yield from (f"{section}\t{name}\t{json.dumps(value)}" for name, value in getattr(self, section).items())
        for lines in {id(lines): lines for lines in self.sides.values()}.values():
            yield "\t".join(["sides", *(side for side, own in self.sides.items() if own is lines)])
            for (step, kind, name), fields in lines.items():
                yield "\t".join([str(step), kind, json.dumps(name)[1:-1], *fields])


def _checksum(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def read_baseline(path: Path) -> Baseline:
    head, *body = [line.rstrip() for line in read_text(path).strip().split("\n")]
    if head.partition("\t")[0] != FORMAT:
        raise AlignError(f"{path}: not a baseline")
    if head != f"{FORMAT}\t{VERSION}":
        raise AlignError(f"{path}: format version {head[len(FORMAT) :].strip()}; this release reads {VERSION}")
    if body[-1:] != [f"end\t{_checksum([head, *body[:-1]])}"]:
        raise AlignError(f"{path}: truncated or edited: it does not match its checksum")
    baseline = Baseline({}, 0, {})
    lines: Lines = {}
    for number, line in enumerate(body[:-1], 2):
        word, *rest = line.split("\t")
        try:
            if word == "steps":
                baseline.steps = int(rest[0])
            elif word in ("identity", "frozen_in"):
                getattr(baseline, word)[rest[0]] = parse_json(rest[1], f"{path}, line {number}")
            elif word == "sides":
                lines = {}
                baseline.sides |= dict.fromkeys(rest, lines)
            else:
                lines[Slot(int(word), rest[0], json.loads(f'"{rest[1]}"'))] = tuple(rest[2:])
        except (IndexError, ValueError):
            raise AlignError(f"{path}, line {number}: malformed") from None
    if not baseline.sides or not all(baseline.sides.values()):
        raise AlignError(f"{path}: holds no fingerprints")
    return baseline
