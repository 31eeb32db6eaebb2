"""The result record. The terminal, JSON, JUnit and HTML are all rendered from it."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, PlainSerializer, SkipValidation, computed_field

from alignment.dump.keys import Key, Phase
from alignment.errors import AlignError, ExitStatus
from alignment.files import parse_json, read_json_object, read_text, write_atomic
from alignment.validation import validate

VERSION = 1
RESULT_FILE = "result.json"
ROWS_FILE = "tensors.jsonl"
REPORT_FILE = "report.html"
RUN_MARK = ".align-run"  # in a run directory from its start, so also in one that never got a result

Command = Literal["run", "audit"]
Audit = Literal["gradients", "later_tokens", "other_rows", "padding", "microbatches", "layout", "recompute", "resume"]
Gate = Literal["rounding", "bitwise"]
Verdict = Literal["bitwise", "rounding", "diverged", "error"]
Strength = Literal["tensors", "sketches", "digests", "numbers", "rounded"]  # of evidence, the strongest first
# `undecided`: digests differ and there are no values to judge. `missing`: on one side only.
Status = Literal["bitwise", "rounding", "diverged", "waived", "undecided", "missing"]


def _json_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


# JSON has no NaN, and null would read as "not measured", so non-finite numbers are written as "nan" and "inf".
Number = Annotated[float, PlainSerializer(_json_number, when_used="json")]


class Row(NamedTuple):
    """One tensor's comparison. There may be millions, so this is no pydantic model."""

    key: Key
    status: Status
    rel_l2: float = 0.0  # |a - b| / |reference|
    rel_max: float = 0.0  # max|a - b| / max|reference|
    limit: float = 0.0
    worst_index: tuple[int, ...] | None = None
    # Why it fails, where a distance does not say: shape, length, dtype, nonfinite, copies, choice, precision, drift.
    # Why it is missing, where the dumps prove that: unpaired, frozen.
    problem: str = ""
    detail: str = ""
    # What the errors measure, if not the whole tensor: the `change` that a step made, the tensor without its -inf
    # `mask`, the `rest` without its large values, or a gradient that is `zero` but for rounding.
    rule: str = ""
    below: float = 0.0  # the magnitude from which values were set aside; 0 where none were

    @property
    def differs(self) -> bool:
        """Whether the sides are proven to differ here. Any other missing tensor may just not have been captured."""
        return self.status == "diverged" or (self.status == "missing" and bool(self.problem))

    @property
    def error(self) -> float:
        return math.nan if math.isnan(self.rel_l2) or math.isnan(self.rel_max) else max(self.rel_l2, self.rel_max)


class Bits(BaseModel):
    """How a module's own bits differ, given identical inputs."""

    elements: int
    of: int
    max_ulps: Number
    nearer_truth: str | None = None  # a side's name
    kind: Literal["code", "kernel"] | None = None  # of the first operation whose bits differ; only `code` can be mended
    first_operation: str = ""  # the same in words


class Place(BaseModel):
    """A line of a side's code, and the operation that it ran."""

    file: str
    line: int
    op: str
    code: str


class Excerpt(BaseModel):
    file: str
    first_line: int
    lines: list[str]


class ModuleClass(BaseModel):
    name: str
    file: str
    line: int  # of its `forward`; 0 if that is not Python


class HeatMap(BaseModel):
    """The largest |a - b| / max|reference| in each cell of a coarse grid over a tensor."""

    rows: str  # what the axes are: "token" and "channel" for an activation
    columns: str
    extent: tuple[int, int]  # the sizes that the grid covers
    cells: list[list[Number]]


class RecipeKey(BaseModel):
    """The key of one side's recipe that a finding follows from."""

    key: str
    value: Any = None
    default: bool = False  # the recipe leaves it out
    aligned: Any = None  # the value that would remove the difference; None where changing this side would not
    also: dict[str, Any] = {}  # other keys that have to change with it; None removes one


class Change(BaseModel):
    """A key that was changed in the copy of a side's recipe."""

    key: str
    was: Any = None
    now: Any = None
    reason: str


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
    text: dict[str, str] = {}  # side -> its tokens around the place where the data differs
    recipe: dict[str, RecipeKey] = {}  # by side
    # Each of the next four is by side.
    classes: dict[str, ModuleClass] = {}
    source: dict[str, list[Place]] = {}  # where the sides part: up to three places, best first
    last_shared: dict[str, Place] = {}  # the last value that both have. One from a tap has only `op`, the tap's name
    excerpts: dict[str, list[Excerpt]] = {}  # the code around those places
    source_note: str = ""  # why `source` is empty, or in which other module it was traced
    audit: Audit | None = None  # the check of `align audit` that found it, on the one side in `sides_at_fault`
    accepted: str | None = None  # the reason that the case gives for it
    # For the verdict, and not stored: the rows that it accounts for, and a finding for each group of like rows.
    rows: SkipValidation[Sequence[Row]] = Field(default=(), exclude=True, repr=False)
    parts: list[Finding] = Field(default=[], exclude=True, repr=False)
    # The cause as a sentence about one side, by that side's name. It replaces `cause` once that side is found at fault.
    cause_by_side: dict[str, str] = Field(default={}, exclude=True, repr=False)

    @classmethod
    def of(cls, row: Row, cause: str, cause_kind: str) -> Finding:
        """A finding about one tensor."""
        step, micro, kind, name = row.key
        finding = cls(step=step, phase=row.key.phase, name=name, cause=cause, cause_kind=cause_kind, rows=[row])
        finding.tensor, finding.kind, finding.micro = name, kind, micro
        if row.status != "missing" and row.error != 0:
            finding.rel_l2, finding.rel_max, finding.limit = row.rel_l2, row.rel_max, row.limit
            finding.worst_index = list(row.worst_index) if row.worst_index else None
        return finding

    @property
    def is_fault(self) -> bool:
        """False for unequal bits, which only the bitwise gate asks about."""
        return self.cause_kind != "rounding"


class WorstAccepted(BaseModel):
    step: int
    micro: int | None
    kind: str
    name: str
    error: Number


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
    recipe: str = ""  # the file, where the side is a trainer's own recipe
    changes: list[Change] = []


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


class RoutineNote(str):
    """A note that only says how the run went. The terminal prints it with --verbose; it is stored like any other."""

    __slots__ = ()


class Check(BaseModel):
    """A proof beside the comparison, such as that a run repeats bit for bit."""

    name: str
    passed: bool
    detail: str = ""


class Result(BaseModel):
    format: Literal["align-result"] = "align-result"
    version: int = VERSION
    command: Command = "run"  # `audit` where each side was compared with itself, and not with the other
    case: str = ""
    verdict: Verdict
    gate: Gate = "rounding"
    error: str | None = None
    compared: int = 0
    differing: int = 0  # tensors beyond their limit, with everything downstream of an origin
    max_error: Number | None = None
    findings: list[Finding] = []
    accepted: list[Finding] = []  # divergences that the case waives or declares
    accepted_tensors: int = 0  # how many tensors those cover, without the later ones that inherit a difference
    worst_accepted: WorstAccepted | None = None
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
    cwd: str = ""  # the folder that the paths in `rerun` start from
    directory: str = ""
    rows_sha256: str = ""  # of the file of rows that was saved with it
    rows: SkipValidation[list[Row]] = Field(default_factory=list, exclude=True, repr=False)  # in execution order
    # A tensor's name -> the frameworks' own names for it, where those are different. They are stored with the rows.
    native_names: dict[str, list[str]] = Field(default_factory=dict, exclude=True, repr=False)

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
        text = "".join(_row_lines(self.rows, self.native_names))
        self.rows_sha256 = _checksum(text)
        write_atomic(directory / ROWS_FILE, text)
        write_atomic(directory / RESULT_FILE, self.model_dump_json(indent=1))

    @classmethod
    def load(cls, directory: Path, *, rows: bool = True) -> Result:
        path = directory / RESULT_FILE
        data = read_json_object(path)
        if data.get("format") != "align-result" or data.get("version") != VERSION:
            raise AlignError(f"{path}: not a result of format version {VERSION}")
        result = validate(cls, data, path)
        if rows:
            result._load_rows(directory / ROWS_FILE)
        return result

    def _load_rows(self, path: Path) -> None:
        text = read_text(path, 1 << 32).replace("\r\n", "\n")
        self.rows = [_parse_row(line, path, self.native_names) for line in text.split("\n") if line]
        if self.rows_sha256:
            whole = self.rows_sha256 == _checksum(text)
        else:  # an earlier release wrote it, and recorded only how many rows were compared
            counts = (
                sum(row.status not in left for row in self.rows) for left in (["missing"], ["missing", "undecided"])
            )
            whole = self.compared in counts
        if not whole:
            raise AlignError(f"{path}: cut short, or from another run: it is not the file that {RESULT_FILE} describes")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()


def _row_lines(rows: Iterable[Row], native_names: dict[str, list[str]]) -> Iterable[str]:
    for row in rows:
        numbers = {name: _json_number(getattr(row, name)) for name in ("rel_l2", "rel_max", "limit")}
        optional = {
            name: value for name in ("worst_index", "problem", "detail", "rule") if (value := getattr(row, name))
        }
        if names := native_names.get(row.key.name):
            optional["native"] = names
        yield json.dumps({**row.key._asdict(), "status": row.status, **numbers, **optional}) + "\n"


def _parse_row(line: str, path: Path, native_names: dict[str, list[str]]) -> Row:
    """It adds the line's own names to `native_names`."""
    item = parse_json(line, path)
    try:
        key = Key(*(item[name] for name in Key._fields))
        rel_l2, rel_max, limit = (float(item[name]) for name in ("rel_l2", "rel_max", "limit"))
        worst = tuple(item["worst_index"]) if "worst_index" in item else None
        problem, detail, rule = (item.get(name, "") for name in ("problem", "detail", "rule"))
        if "native" in item:
            native_names[key.name] = list(map(str, item["native"]))
        return Row(key, item["status"], rel_l2, rel_max, limit, worst, problem, detail, rule)
    except (KeyError, TypeError, ValueError):
        raise AlignError(f"{path}: malformed row {line[:80]!r}") from None
