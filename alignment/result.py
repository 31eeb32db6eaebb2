"""The result record. The terminal, JSON, JUnit and HTML are all rendered from it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainSerializer, computed_field

from alignment.dump.keys import Key, Phase
from alignment.errors import AlignError, ExitStatus
from alignment.files import parse_json, read_json_object, read_text, write_atomic
from alignment.validation import validate

VERSION = 1
RESULT_FILE = "result.json"
ROWS_FILE = "tensors.jsonl"
REPORT_FILE = "report.html"
RUN_MARK = ".align-run"  # in a run directory from its start, so also in one that never got a result

Gate = Literal["rounding", "bitwise"]
Verdict = Literal["bitwise", "rounding", "diverged", "error"]
Strength = Literal["tensors", "digests", "numbers", "rounded"]  # of evidence, the strongest first
# `undecided`: digests differ and there are no values to judge. `missing`: on one side only.
Status = Literal["bitwise", "rounding", "diverged", "waived", "undecided", "missing"]


def _json_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


# JSON has no NaN, and null would read as "not measured", so non-finite numbers are written as "nan" and "inf".
Number = Annotated[float, PlainSerializer(_json_number, when_used="json")]


@dataclass(slots=True)
class Row:
    """One tensor's comparison. There may be millions, so this is no pydantic model."""

    key: Key
    status: Status
    rel_l2: float = 0.0  # |a - b| / |reference|
    rel_max: float = 0.0  # max|a - b| / max|reference|
    limit: float = 0.0
    worst_index: tuple[int, ...] | None = None
    # Why it fails, where a distance does not say: shape, length, dtype, nonfinite, copies, choice, precision.
    problem: str = ""
    detail: str = ""

    @property
    def error(self) -> float:
        return math.nan if math.isnan(self.rel_l2) or math.isnan(self.rel_max) else max(self.rel_l2, self.rel_max)


class Bits(BaseModel):
    """How a module's own bits differ, given identical inputs."""

    elements: int
    of: int
    max_ulps: Number
    nearer_truth: str | None = None  # a side's name


class HeatMap(BaseModel):
    """The largest |a - b| / max|reference| in each cell of a coarse grid over a tensor."""

    rows: str  # what the axes are: "token" and "channel" for an activation
    columns: str
    extent: tuple[int, int]  # the sizes that the grid covers
    cells: list[list[Number]]


class Finding(BaseModel):
    step: int
    phase: Phase
    name: str  # the module or parameter at fault
    cause: str
    cause_kind: str = "unknown"  # one word for scripts; docs/causes.md lists them
    tensor: str = ""  # the first tensor that shows it, with its kind and microbatch
    kind: str = ""
    micro: int | None = None
    native: dict[str, str] = {}  # side -> the framework's own name
    baseline: dict[str, str] = {}  # side -> "matches", "moved" or "moved earlier"
    sides_at_fault: list[str] = []
    rel_l2: Number | None = None
    rel_max: Number | None = None
    limit: Number | None = None
    worst_index: list[int] | None = None
    isolated: bool = False  # measured from identical inputs
    tensors: int = 1  # how many differing tensors it accounts for
    bits: Bits | None = None
    heat_map: HeatMap | None = None
    accepted: str | None = None  # the reason that the case gives for it

    @property
    def is_fault(self) -> bool:
        """False for unequal bits, which only the bitwise gate asks about."""
        return self.cause_kind != "rounding"


class Side(BaseModel):
    backend: str = ""
    device: str = ""
    parallel: dict[str, int | bool] = {}
    dump: str = ""
    files: list[str] = []  # those that were read, where the input is another tool's
    trace: str | None = None  # the pipeline timeline, in Chrome's trace format
    reused: bool = False
    losses: dict[int, Number] = {}  # by step
    info: dict[str, Any] = {}  # the dump's provenance: `packages`, `patches`, `determinism`, ...
    environment: dict[str, str] = {}  # the variables that align set or that matter, secrets removed


class Source(BaseModel):
    """One part of the stack. These are four separate facts, and any may be unknown."""

    version: str | None = None
    requested_commit: str | None = None
    checked_out_commit: str | None = None
    wheel_sha256: str | None = None
    imported_from: str | None = None
    pairing: Literal["proven", "unproven"] = "unproven"


class GateState(BaseModel):
    state: Literal["accepted", "probe"] = "probe"
    blockers: list[str] = []
    sources: dict[str, Source] = {}


class Check(BaseModel):
    """A proof beside the comparison, such as that a run repeats bit for bit."""

    name: str
    passed: bool
    detail: str = ""


class Result(BaseModel):
    format: Literal["align-result"] = "align-result"
    version: int = VERSION
    case: str = ""
    verdict: Verdict
    gate: Gate = "rounding"
    error: str | None = None
    compared: int = 0
    differing: int = 0  # tensors beyond their limit, with everything downstream of an origin
    max_error: Number | None = None
    findings: list[Finding] = []
    accepted: list[Finding] = []  # divergences that the case waives or declares
    checks: list[Check] = []
    notes: list[str] = []  # how to read the result: what was emulated, reused, or held against no baseline
    untested: list[str] = []  # why a pass may be hollow
    not_compared: list[str] = []  # each part of the input that was left out, and why
    evidence: Strength = "tensors"  # the weakest that the verdict rests on
    precision: str = ""
    sides: dict[str, Side] = {}  # the reference first
    gate_state: GateState = GateState()
    started: str = ""  # ISO 8601, UTC
    seconds: float = 0.0
    rerun: str = ""
    directory: str = ""
    rows: list[Row] = Field(default_factory=list, exclude=True, repr=False)  # in execution order

    @property
    def exit_status(self) -> ExitStatus:
        if self.verdict == "error":
            return ExitStatus.ERROR
        # Under the bitwise gate, `rounding` passes only when the case accounts for every unequal bit.
        waived = bool(self.accepted) and not self.findings and self.evidence != "rounded"
        met = self.verdict == "bitwise" or (self.verdict == "rounding" and (self.gate == "rounding" or waived))
        sound = not self.findings and all(check.passed for check in self.checks)
        return ExitStatus.ALIGNED if met and sound else ExitStatus.DIVERGED

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.exit_status == ExitStatus.ALIGNED

    def save(self, directory: Path) -> None:
        write_atomic(directory / ROWS_FILE, "".join(_row_lines(self.rows)))
        write_atomic(directory / RESULT_FILE, self.model_dump_json(indent=1))

    @classmethod
    def load(cls, directory: Path, *, rows: bool = True) -> Result:
        path = directory / RESULT_FILE
        data = read_json_object(path)
        if data.get("format") != "align-result" or data.get("version") != VERSION:
            raise AlignError(f"{path}: not a result of format version {VERSION}")
        result = validate(cls, data, path)
        if rows:
            path = directory / ROWS_FILE
            result.rows = [_parse_row(line, path) for line in read_text(path, 1 << 32).split("\n") if line]
        return result


def _row_lines(rows: Iterable[Row]) -> Iterable[str]:
    for row in rows:
        numbers = {name: _json_number(getattr(row, name)) for name in ("rel_l2", "rel_max", "limit")}
        optional = {name: value for name in ("worst_index", "problem", "detail") if (value := getattr(row, name))}
        yield json.dumps({**row.key._asdict(), "status": row.status, **numbers, **optional}) + "\n"


def _parse_row(line: str, path: Path) -> Row:
    item = parse_json(line, path)
    try:
        key = Key(*(item[name] for name in Key._fields))
        rel_l2, rel_max, limit = (float(item[name]) for name in ("rel_l2", "rel_max", "limit"))
        worst = tuple(item["worst_index"]) if "worst_index" in item else None
        return Row(key, item["status"], rel_l2, rel_max, limit, worst, item.get("problem", ""), item.get("detail", ""))
    except (KeyError, TypeError, ValueError):
        raise AlignError(f"{path}: malformed row {line[:80]!r}") from None
