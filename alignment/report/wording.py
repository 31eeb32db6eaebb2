"""The words and figures that every format of a report shares."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from alignment.errors import ExitStatus
from alignment.result import Check, Finding, Result

Outcome = Literal["passed", "failed", "error"]

RUNNING = "Still running"
STILL_RUNNING = "the run is still going, so it has no result yet; run `align report` again when it has ended"


def outcome(result: Result) -> Outcome:
    """The colour of a result. The verdict alone does not say: `rounding` fails the bitwise gate."""
    if result.exit_status == ExitStatus.DIVERGED:
        return "failed"
    return "passed" if result.passed and result.compared > 0 else "error"


def figure(value: float | None) -> str:
    """An error or a limit, to two digits."""
    if value is None:
        return "not measured"
    if math.isnan(value):
        return "NaN"
    return f"{value:.1e}".replace(".0e", "e") if value else "0"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def layout_words(parallel: Mapping[str, int | bool]) -> str:
    """Such as `tp2 sp`; empty for one process."""
    return " ".join(
        key if size is True else f"{key}{size}" for key, size in parallel.items() if size is True or size > 1
    )


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def plain(value: Any) -> str:
    """A provenance value, which may be any JSON."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={plain(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(plain, value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def accepted(result: Result) -> str:
    """How many tensors the waivers and known divergences cover, and the worst of them."""
    if not (worst := result.worst_accepted):  # an earlier release did not count them
        return count(len(result.accepted), "accepted difference")
    size = f"by {figure(worst.error)}" if math.isfinite(worst.error) else "absent or misshapen"
    text = f"{count(result.accepted_tensors, 'accepted tensor')} (the worst is {worst.name}, {worst.kind}, {size})"
    return text + (f"; {result.differing:,} differ at or after them" if result.passed and result.differing else "")


def verdict_word(result: Result) -> str:
    match outcome(result):
        case "error":
            return RUNNING if result.error == STILL_RUNNING else "Error"
        case _ if result.command == "audit":
            return "Passed" if result.passed else "Failed"
        case "failed":
            return "Not bitwise" if result.verdict == "rounding" and result.gate == "bitwise" else "Diverged"
        case "passed":
            return "Bitwise equal" if result.verdict == "bitwise" else "Aligned"


def in_recipes(result: Result) -> list[Finding]:
    """The findings that are about what the trainers were given, and have no module."""
    return [each for each in result.findings if not each.tensor and re.match(r"data$|recipe\.", each.name)]


def checks_to_name(result: Result) -> list[Check]:
    """Without the check whose failure is the result's error, which would be said twice."""
    return [check for check in result.checks if check.detail != result.error]


def audit_summary(result: Result) -> str:
    failed, checks = [check.name for check in result.checks if not check.passed], count(len(result.checks), "check")
    if sides := " and ".join(dict.fromkeys(name.partition(".")[0] for name in failed)):
        return f"{len(failed)} of {checks} failed, on {sides}"
    unused = "; a `known` entry of the case matches nothing" * bool(result.findings)
    checked = dict.fromkeys(check.name.rpartition(".")[0] for check in result.checks)
    unchecked = "".join(f"; none ran on {side}" for side in result.sides if side not in checked)
    return f"{checks} passed, on {' and '.join(checked)}{unchecked}{unused}"


def headline(result: Result) -> str:
    """One sentence to stand beside the verdict."""
    if result.error == STILL_RUNNING:
        return "It has no result yet."
    if outcome(result) == "error":
        return "The audit could not be completed." if result.command == "audit" else "The sides could not be compared."
    if result.command == "audit":
        but = f", except for {accepted(result)}" if result.passed and result.accepted else ""
        return f"Each side was checked against itself: {audit_summary(result)}{but}."
    compared = count(result.compared, "tensor" if result.evidence in ("tensors", "sketches", "digests") else "value")
    if result.passed:
        but = f", except {accepted(result)}" if result.accepted else ""
        if result.verdict == "bitwise":
            return f"{compared} compared: every bit is equal{but}."
        largest = "" if result.max_error is None else f" The largest error is {figure(result.max_error)}."
        return f"{compared} compared: equal to within rounding{but}.{largest}"
    if result.verdict == "rounding" and result.gate == "bitwise":
        return f"{compared} compared: equal to within rounding, but the gate asks for equal bits."
    given = in_recipes(result)
    faults = [finding for finding in result.findings if finding.is_fault and finding not in given]
    if given and not faults:
        return "The recipes differ; on the same batches the sides agree."
    noun = "origin" if all(finding.isolated for finding in faults) else "finding"
    found = f"{count(len(faults), noun)}; " if faults else ""
    found = f"{count(len(given), 'difference')} in the recipes, " * bool(given) + found
    if not result.differing:
        return f"{found}{compared} compared, and none differs between the sides."
    return f"{found}{result.differing:,} of {compared} differ{'s' if result.differing == 1 else ''}."


def alike(findings: Sequence[Finding]) -> list[list[tuple[int, Finding]]]:
    """Findings with their numbers, grouped so that one fault in many layers reads as one."""
    groups: dict[tuple[str, ...], list[tuple[int, Finding]]] = {}
    for number, finding in enumerate(findings, 1):
        pattern = (finding.phase, re.sub(r"\d+", "N", finding.name), finding.cause_kind, *blamed(finding))
        pattern += (finding.cause,) if finding.text else ()
        pattern += (finding.audit,) if finding.audit else ()
        groups.setdefault(pattern, []).append((number, finding))
    return list(groups.values())


def measurement(finding: Finding) -> str:
    """How large a finding is, or nothing when it is not a matter of distance."""
    sizes = [
        f"{label} {figure(value)}"
        for label, value in (("relative L2", finding.rel_l2), ("relative max", finding.rel_max))
        if value is not None
    ]
    if not sizes:
        return ""
    source = " from identical inputs" if finding.isolated else ""
    limit = "" if finding.limit is None else f" (limit {figure(finding.limit)})"
    worst = f"; worst at {finding.worst_index}" if finding.worst_index else ""
    return f"{', '.join(sizes)}{source}{limit}{worst}"


def unequal_bits(finding: Finding) -> str:
    if not (bits := finding.bits):
        return ""
    nearer = f"; {bits.nearer_truth} is nearer the float64 result" if bits.nearer_truth else ""
    return f"{bits.elements:,} of {count(bits.of, 'element')} unequal, by at most {bits.max_ulps:,.6g} ULP{nearer}"


def standing(finding: Finding, side: str) -> str:
    """What the evidence says about one side of a finding."""
    state = finding.baseline.get(side, "")
    if state == "matches":
        state = "matches the baseline"
    if side in finding.sides_at_fault and state != "moved":
        return f"{state}, at fault".removeprefix(", ")
    return state


def sides_of(finding: Finding) -> list[str]:
    return list(
        dict.fromkeys([*finding.native, *finding.baseline, *finding.sides_at_fault, *finding.source, *finding.classes])
    )


def blamed(finding: Finding) -> list[str]:
    return finding.sides_at_fault or [side for side, state in finding.baseline.items() if state == "moved"]


def location(file: str, line: int, *, after: str = "") -> str:
    """`file:line`, with an installed package's file named from the package on. `after` has just been named."""
    if file == after:
        return f"line {line}"
    path = Path(file.rpartition("/site-packages/")[2])
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}:{line}" if line else str(shown)


def clip(text: str, limit: int) -> str:
    """Both ends are kept: a crash names its side first and its exception last."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"
