"""The result of comparing two dumps, where there is no case to say what they should hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from alignment.compare import sketches
from alignment.compare.coverage import parameter_gaps, row_gaps, scalar_notes, stand_ins, training_gaps
from alignment.compare.judge import judge, side_names
from alignment.compare.limits import limit_between, precision_of, shared_precision
from alignment.compare.long_series import shorten
from alignment.compare.parameters import proven_absent
from alignment.compare.policy import BitWaiver, Policy
from alignment.compare.scalar_drift import judge_allowing_drift
from alignment.compare.step_size import hidden_settings
from alignment.compare.values import Sides
from alignment.compare.verdict import Comparison, decide
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.errors import did_you_mean
from alignment.files import encodable
from alignment.pairing.dumps import pair_dumps
from alignment.result import Finding, Gate, Result, Row, Side, Strength
from alignment.validation import validate


def diff_dumps(
    a: Dump, b: Dump, gate: Gate = "rounding", limit: float | None = None, waivers: Mapping[str, str] | None = None
) -> Result:
    """Judge `b` against the reference `a`.

    `limit` replaces the default limit of every floating-point dtype. `waivers` maps patterns of names to the reason
    why those tensors need only agree within the limit under the bitwise gate.
    """
    asked = None if limit is None else lambda *_: limit
    a, b = pair_dumps(a, b)
    shortened = shorten(a, b, asked or limit_between(a, b))
    a, b, names = shortened.a, shortened.b, side_names(a, b)
    entries = [BitWaiver(name=name, reason=reason) for name, reason in (waivers or {}).items()]
    policy = Policy(gate, entries if gate == "bitwise" else ())
    rows = policy.apply(judge(a, b, asked) if asked else judge_allowing_drift(a, b))
    doubts = [encodable(doubt) for doubt in _doubts(a, b, rows, names, limit)]
    diverged = any(row.differs for row in rows)
    explain = diverged or (gate == "bitwise" and not doubts)
    comparison = Comparison(
        rows,
        findings=_findings(a, b, rows, diverged=diverged) if explain else (),
        beside=() if diverged else list(hidden_settings(a, b, names)),
        doubts=doubts,
        evidence=_evidence(a, b),
    )
    result = decide(comparison, policy)
    result.precision = shared_precision(a, b)
    result.sides = {name: _side(dump) for name, dump in zip(names, (a, b), strict=True)}
    result.native_names = native_names(a, b)
    result.not_compared = [encodable(part.text) for dump in (a, b) for part in dump.left_out]
    result.notes = list(dict.fromkeys(map(encodable, [*result.notes, *_notes(a, b, rows, limit)])))
    result.notes += scalar_notes(dict(zip(map(encodable, names), (a, b), strict=True)))
    gaps = [*training_gaps(a), *parameter_gaps(a, b), *row_gaps(rows), *_limit_gaps(a, result)] if result.passed else []
    result.untested = [encodable(gap) for gap in (*stand_ins(result.sides), *gaps)]
    shortened.complete(result, [entry.name for entry in policy.waivers])
    return result


def native_names(*dumps: Dump) -> dict[str, list[str]]:
    """The frameworks' own names for each tensor, where they are not the name that it is compared under."""
    names: dict[str, list[str]] = {}
    for dump in dumps:
        for key, tensor in dump.tensors.items():
            if tensor.native not in ("", key.name, *names.get(key.name, ())):
                names.setdefault(key.name, []).append(tensor.native)
    return names


def _findings(a: Dump, b: Dump, rows: Sequence[Row], *, diverged: bool) -> list[Finding]:
    from alignment.compare import findings, modules  # slow to import, and a pass does not need them

    faults = findings.origins if b.info.get("isolated") else findings.first_divergence
    found = (faults if diverged else findings.unequal_bits)(a, b, rows, names := side_names(a, b))
    modules.add_classes(found, dict(zip(names, (a, b), strict=True)))
    return found


def _limit_gaps(a: Dump, result: Result) -> Iterator[str]:
    if result.evidence == "sketches" and (limits := [row.limit for row in result.rows if row.rule == "change"]):
        yield f"sketches pass an update that differs by up to {max(limits):.1e} of the step, in no particular direction"
    if result.verdict == "rounding" and a.format == "dump" and result.precision not in ("", "lifted"):
        yield (
            f"a fault that is smaller than the fixed limits of {result.precision} passes, such as a wrong norm "
            "epsilon; capture both sides in float32 with --lift to find those"
        )


def _doubts(a: Dump, b: Dump, rows: Sequence[Row], names: Sides, limit: float | None) -> Iterator[str]:
    """Each reason why agreement among the compared tensors would not be a pass."""
    yield from (part.text for dump in (a, b) for part in dump.left_out if part.matters)
    shared = [tensor for key, tensor in a.tensors.items() if key in b.tensors]
    if not shared:
        yield f"{a.path} and {b.path} have no tensor in common: {_holds(a, names[0])}; {_holds(b, names[1])}"
        return
    judged = {row.key for row in rows if row.status != "missing"}  # a loaded tensor may be, against the saved one
    missing = (a.tensors.keys() ^ b.tensors.keys()) - judged
    for dump, rest, name in ((a, b, names[0]), (b, a, names[1])):
        proven = proven_absent(dump, rest)
        if alone := [key for key in dump.tensors if key in missing and key not in proven]:
            yield f"only {name} ({dump.path}) has {_describe_missing(alone, dump, rest)}"
        if lost := [key for key in dump.saved if key not in dump.tensors and key not in rest.tensors]:
            yield f"{name} ({dump.path}) saved {lost[0]}, and did not record it after loading"
    if undecided := [row for row in rows if row.status == "undecided"]:
        first = undecided[0]
        advice = "Digests prove equal bits, but cannot tell rounding from a fault: capture the values"
        if any(dump.tensors[first.key].is_sketched for dump in (a, b)):
            advice = "Capture the values of those tensors: use --include in place of --sketch"
        yield (
            f"{len(undecided):,} of {len(rows):,} tensors cannot be judged, the first being {first.key}: "
            f"{first.detail}. {advice}"
        )
    if not any(tensor.size for tensor in shared):
        yield f"every tensor that {a.path} and {b.path} share is empty"
    if limit is None and precision_of(a) and precision_of(b) and precision_of(a) != precision_of(b):
        yield (
            f"the precision is {precision_of(a)} on {names[0]} and {precision_of(b)} on {names[1]}; "
            "to compare across precisions, choose a limit (--limit)"
        )


def _holds(dump: Dump, name: str) -> str:
    return f"{name} starts with {next(iter(dump.tensors))}" if dump.tensors else f"{name} holds nothing"


def _describe_missing(alone: list[Key], dump: Dump, rest: Dump) -> str:
    steps = sorted({key.step for key in alone} - set(rest.steps))
    if steps and all(key.step >= steps[0] for key in alone):
        return f"step {steps[0]}" + (f" and {len(steps) - 1:,} more, up to {steps[-1]}" if len(steps) > 1 else "")
    partners = {key.name for key in rest.tensors if key not in dump.tensors} - {alone[0].name}
    more = f" and {len(alone) - 1:,} more" if len(alone) > 1 else ""
    return f"{alone[0]}{more}{did_you_mean(alone[0].name, sorted(partners)[:2000])}"


def _notes(a: Dump, b: Dump, rows: Sequence[Row], limit: float | None) -> Iterator[str]:
    if limit is not None:
        yield f"the limit is {limit:g}, as asked, for every floating-point dtype"
    if any(tensor.is_sketched for dump in (a, b) for tensor in dump.tensors.values()):
        yield sketches.NOTE
    if b.info.get("isolated"):
        yield f"{b.path} was isolated, so each module is judged from the reference's inputs"
    shared = (row.key for row in rows if row.key in a.tensors and row.key in b.tensors and row.problem != "dtype")
    if mixed := [key for key in shared if a.tensors[key].dtype != b.tensors[key].dtype]:
        first = f"{mixed[0]}, {a.tensors[mixed[0]].dtype} against {b.tensors[mixed[0]].dtype}"
        yield f"dtypes differ in {len(mixed):,} of {len(rows):,} tensors, which were compared by value: first {first}"
    if shared_precision(a, b) == "bfloat16" and any(row.status == "diverged" for row in rows):
        yield "correct bfloat16 runs can exceed these fixed limits; `align run` measures their noise instead"
    for dump in (a, b):
        notes = dump.info.get("notes")
        yield from map(str, notes if isinstance(notes, list) else ())


def _evidence(a: Dump, b: Dump) -> Strength:
    found = [dump.info.get("evidence") for dump in (a, b)]
    found += {_evidence_in(tensor) for dump in (a, b) for tensor in dump.tensors.values()}
    return next((kind for kind in reversed(get_args(Strength)) if kind in found), "tensors")


def _evidence_in(tensor: Tensor) -> Strength:
    if tensor.has_values:
        return "rounded" if tensor.resolution else "tensors"
    return "rounded" if tensor.resolution else "sketches" if tensor.is_sketched else "digests"


def _side(dump: Dump) -> Side:
    about = {name: dump.info[name] for name in ("backend", "device", "parallel") if dump.info.get(name)}
    about |= {"dump": encodable(dump.path), "losses": dump.losses, "info": dump.info}
    about["files"] = [encodable(file) for file in dump.files]
    return validate(Side, about, dump.path, "info.")
