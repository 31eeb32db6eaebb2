"""A result as text, for the terminal and for pytest: the verdict, the findings, remarks, then what to do next."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from alignment.report import recipes
from alignment.report.next_steps import Step, next_steps
from alignment.report.styling import Line, Styled, join_blocks, labelled
from alignment.report.wording import accepted, alike, audit_summary, checks_to_name, count, in_recipes, location
from alignment.result import REPORT_FILE, Finding, Result, RoutineNote

_IN_FULL = 8
_MOST_LINES = 60
_NAMED = 4
_PROBE = "the verdict stands, but this run is only a probe: its case or its sources are not the pinned ones"
_BASELINE_WORDS = {"matches": "matches the baseline", "moved": "moved", "moved earlier": "moved before this point"}


def render(result: Result, *, verbose: bool = False, colour: bool = False) -> str:
    """`verbose` adds the routine notes, the changed keys of recipes, and why a run is only a probe."""
    head: list[list[Line]] = [[_headline(result)], list(result.error.split("\n")) if result.error else []]
    tail = [_accepted(result), _remarks(result, verbose), _next(result)]
    return join_blocks([*head, *_finding_blocks(result.findings), *tail], colour=colour)


def _accepted(result: Result) -> Iterator[Line]:
    if result.accepted and not result.passed:
        yield labelled("accepted", accepted(result))
    yield from (labelled("accepted", f"{each.name}: {each.accepted} ({each.cause})") for each in result.accepted)


def _headline(result: Result) -> Line:
    compared = count(result.compared, "tensor")
    origins = [finding for finding in result.findings if finding.isolated and finding.is_fault]
    given = in_recipes(result)
    if result.verdict == "error":
        word, summary = "ERROR", "could not compare"
    elif result.command == "audit":
        word, summary = "PASSED" if result.passed else "FAILED", audit_summary(result)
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
    return Styled("good" if result.passed else "bad", word, f"  {summary}", f"{result.case}  " if result.case else "")


def _finding_blocks(findings: Sequence[Finding]) -> Iterator[list[Line]]:
    """The same fault in many layers is shown once. A finding that may be only a consequence gets one line."""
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
    more = [f"and {len(brief) - _MOST_LINES:,} more; --json lists them"] * (len(brief) > _MOST_LINES)
    yield [*map(_one_line, brief[:_MOST_LINES]), *more]


def _bit_blocks(findings: Sequence[Finding]) -> Iterator[list[Line]]:
    """Modules whose bits differ in the same way are shown once. Those that a user can fix come first."""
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


def _details(finding: Finding) -> Iterator[Line]:
    yield Styled("strong", f"step {finding.step}  {finding.phase}  {finding.name}")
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
    if finding.audit:
        yield f"  {'check':{label}}  {finding.audit}"
    yield Styled("warning", finding.cause, before=f"  {'cause':{label}}  ")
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


def _remarks(result: Result, verbose: bool) -> Iterator[Line]:
    """What the verdict rests on, and what it does not cover."""
    for check in checks_to_name(result):
        if check.detail:
            yield labelled("ok", check.detail, "good") if check.passed else labelled("failed", check.detail, "bad")
    for name, side in result.sides.items():
        if side.files:
            more = f" and {len(side.files) - _NAMED:,} more" if len(side.files) > _NAMED else ""
            yield labelled("read", f"{name}: {', '.join(side.files[:_NAMED])}{more}")
    if verbose:
        yield from (labelled("changed", line) for line in recipes.changes(result))
    notes = [note for note in result.notes if verbose or not isinstance(note, RoutineNote)]
    untested = result.untested if verbose or result.verdict != "error" else []
    said = "\n".join([result.error or "", *notes, *untested])
    yield from (labelled("left out", part, "warning") for part in result.not_compared if part not in said)
    untraced = (each.source_note for each in result.findings if each.source_note and not each.source)
    yield from (labelled("note", f"no line of code: {note}") for note in dict.fromkeys(untraced))
    yield from (labelled("note", note) for note in notes)
    yield from (labelled("untested", warning, "warning") for warning in untested)
    if result.gate_state.sources and result.sides:
        yield from _sources(result, verbose)


def _sources(result: Result, verbose: bool) -> Iterator[Line]:
    """The source check is about which code ran, not how it compared. Without `verbose`, only a pass mentions it."""
    state = result.gate_state
    if state.state == "accepted":
        if verbose or result.passed:
            yield labelled("sources", "exactly the pinned and released sources ran")
    elif verbose:
        yield labelled("sources", f"{_PROBE}:")
        yield from (f"{'':8}  - {blocker}" for blocker in state.blockers)
    elif result.passed:
        yield labelled("sources", f"{_PROBE} (-v says why)")


def _next(result: Result) -> Iterator[Line]:
    steps = next_steps(result)
    report = Path(result.directory, REPORT_FILE)
    if result.directory and (result.sides or result.findings) and report.exists():
        steps.append(Step("report", "", location(str(report), 0)))
    for step in steps:
        if step.purpose:
            yield labelled(step.label, f"{step.purpose}:", "strong")
        yield f"{'':8}    {step.text}" if step.purpose else labelled(step.label, step.text, "strong")
