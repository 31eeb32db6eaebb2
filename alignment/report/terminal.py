"""A result as plain text, for the terminal and for pytest."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from alignment.report import recipes
from alignment.report.wording import accepted, alike, count, in_recipes, location
from alignment.result import REPORT_FILE, Finding, Result

_IN_FULL = 8
_MOST_LINES = 60
_NAMED = 4
_BASELINE_WORDS = {"matches": "matches the baseline", "moved": "moved", "moved earlier": "moved before this point"}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def render(result: Result) -> str:
    blocks = [[_headline(result)]]
    if result.error:
        blocks.append(result.error.split("\n"))
    blocks += _finding_blocks(result.findings)
    total = [f"accepted  {accepted(result)}"] if result.accepted and not result.passed else []
    blocks.append([*total, *(f"accepted  {f.name}: {f.accepted} ({f.cause})" for f in result.accepted)])
    blocks.append(list(_footer(result)))
    return _CONTROL.sub("?", "\n\n".join("\n".join(block) for block in blocks if block))


def _headline(result: Result) -> str:
    compared = count(result.compared, "tensor")
    origins = [finding for finding in result.findings if finding.isolated and finding.is_fault]
    given = in_recipes(result)
    if result.verdict == "error":
        word, summary = "ERROR", "could not compare"
    elif given and all(finding in given for finding in result.findings if finding.is_fault):
        word, summary = "DIVERGED", "the recipes differ; on the same batches the sides agree"
    elif result.verdict == "diverged" and origins:
        word = "DIVERGED"
        summary = f"{count(len(given), 'difference')} in the recipes, " * bool(given)
        summary += f"{count(len(origins), 'origin')}; {result.differing:,} of {compared} differ at or after "
        summary += "it" if len(origins) == 1 else "them"
    elif result.verdict == "diverged":
        word = "DIVERGED"
        summary = (
            f"{result.differing:,} of {compared} differ" if result.differing else "the sides agree with each other"
        )
    elif result.verdict == "bitwise":
        word, summary = "ALIGNED", f"{compared} equal bit for bit"
    else:
        word = "ALIGNED" if result.passed else "NOT BITWISE"
        summary = f"{compared} agree within rounding"
        if result.accepted and result.passed:
            summary += f", except {accepted(result)}"
        elif result.max_error and not result.accepted:
            summary += f"; largest error {result.max_error:.1e}"
    return "  ".join(part for part in (result.case, word, summary) if part)


def _finding_blocks(findings: Sequence[Finding]) -> Iterator[list[str]]:
    """The same fault in many layers is shown once, and what may only be a consequence gets a line."""
    faults = [finding for finding in findings if finding.is_fault]
    certain = [f for place, f in enumerate(faults) if f.isolated or not f.tensor or place == 0]
    shown = [[finding for _, finding in group] for group in alike(certain)[:_IN_FULL]]
    for first, *others in shown:
        yield [*_details(first), *(f"  also    {other.name}{_size(other)}" for other in others)]
    detailed = {id(finding) for group in shown for finding in group}
    traced = [finding for finding in findings if finding.bits and finding.bits.kind]
    yield from _bit_blocks(traced)
    detailed |= set(map(id, traced))
    brief = [finding for finding in findings if id(finding) not in detailed]
    lines = [_one_line(finding) for finding in brief[:_MOST_LINES]]
    yield lines + ([f"and {len(brief) - len(lines):,} more; --json lists them"] if len(brief) > len(lines) else [])


def _bit_blocks(findings: Sequence[Finding]) -> Iterator[list[str]]:
    """Modules whose bits part in the same way are shown once. Those that a user can mend come first."""
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for kind in ("code", "kernel"):
        for finding in findings:
            if finding.bits and finding.bits.kind == kind:
                lines = [
                    location(places[0].file, places[0].line) for places in finding.source.values() if kind == "code"
                ]
                groups.setdefault((kind, finding.bits.first_operation, *lines), []).append(finding)
    for (kind, text, *_), (first, *others) in groups.items():
        names = list(dict.fromkeys(re.sub(r"\.\d+\b", ".*", other.name) for other in others))
        listed = ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)
        also = [f"  also    {count(len(others), 'more module')}: {listed}"] * bool(others)
        source = _source(first, max([6, *map(len, first.source)]), with_others=False)
        yield [_one_line(first), f"  {kind:6}  {text}", *source, *also]


def _size(finding: Finding) -> str:
    return "" if finding.rel_l2 is None else f" ({max(finding.rel_l2, finding.rel_max or 0):.1e})"


def _one_line(finding: Finding) -> str:
    nearer = f"; {finding.bits.nearer_truth} is nearer the truth" if finding.bits and finding.bits.nearer_truth else ""
    return f"step {finding.step}  {finding.phase:8}  {finding.name}  {finding.cause}{nearer}"


def _details(finding: Finding) -> Iterator[str]:
    yield f"step {finding.step}  {finding.phase}  {finding.name}"
    label = max([6, *map(len, finding.native)])
    width = max([0, *map(len, finding.native.values())])
    for side, native in finding.native.items():
        status = _BASELINE_WORDS.get(finding.baseline.get(side, ""), "")
        # A side that loses precision is at fault although its lifted run matches the baseline.
        if side in finding.sides_at_fault and finding.baseline.get(side, "matches") == "matches":
            status = "at fault"
        yield f"  {side:{label}}  {native:{width}}  {status}".rstrip()
    if finding.tensor and (finding.tensor != finding.name or finding.kind != "output"):
        micro = "" if finding.micro is None else f", microbatch {finding.micro}"
        yield f"  {'seen in':{label}} {finding.tensor} ({finding.kind}{micro})"
    if finding.rel_l2 is not None:
        error = f"{max(finding.rel_l2, finding.rel_max or 0):.1e}" + " from identical inputs" * finding.isolated
        limit = f" (limit {finding.limit:.2g})" if finding.limit else ""
        worst = f"; worst at {finding.worst_index}" if finding.worst_index else ""
        yield f"  {'error':{label}}  {error}{limit}{worst}"
    yield f"  {'cause':{label}}  {finding.cause}"
    yield from _source(finding, label)


def _source(finding: Finding, label: int, *, with_others: bool = True) -> Iterator[str]:
    """Each side's best line, and where its others are. Without a line, the module's class."""
    for side in dict.fromkeys([*finding.classes, *finding.source]):
        if places := finding.source.get(side):
            yield f"  {side:{label}}  {location(places[0].file, places[0].line)}  ({places[0].op})"
            yield from [f"  {'':{label}}    {places[0].code}"] * bool(places[0].code)
            if others := [location(each.file, each.line, after=places[0].file) for each in places[1:] if with_others]:
                yield f"  {'':{label}}  then {', '.join(others)}"
        else:
            found = finding.classes[side]
            yield f"  {side:{label}}  {location(found.file, found.line)}  (class {found.name})"
    yield from (f"  {name:{label}}  {line}" for name, line in recipes.details(finding))


def _footer(result: Result) -> Iterator[str]:
    for check in result.checks:
        if check.detail:
            yield f"{'ok' if check.passed else 'failed':8}  {check.detail}"
    for name, side in result.sides.items():
        if side.files:
            more = f" and {len(side.files) - _NAMED:,} more" if len(side.files) > _NAMED else ""
            yield f"read      {name}: {', '.join(side.files[:_NAMED])}{more}"
    yield from (f"changed   {line}" for line in recipes.changes(result))
    said = "\n".join([result.error or "", *result.notes, *result.untested])
    yield from (f"left out  {part}" for part in result.not_compared if part not in said)
    untraced = (each.source_note for each in result.findings if each.source_note and not each.source)
    yield from (f"note      no line of code: {note}" for note in dict.fromkeys(untraced))
    yield from (f"note      {note}" for note in result.notes)
    yield from (f"untested  {warning}" for warning in result.untested)
    if result.rerun:
        state = result.gate_state
        yield f"state     {state.state}" + (f": {'; '.join(state.blockers)}" if state.blockers else "")
        if not result.passed:
            yield f"rerun     {result.rerun}"
    report = Path(result.directory, REPORT_FILE)
    if result.directory and report.exists():
        yield f"report    {report.relative_to(Path.cwd()) if report.is_relative_to(Path.cwd()) else report}"
