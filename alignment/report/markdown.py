"""report.md, in GitHub's dialect and short enough for a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from alignment.report import recipes
from alignment.report import wording as say
from alignment.report.changes import Change
from alignment.report.history import Entry
from alignment.report.overview import Overview
from alignment.report.trends import STATES, Regression, Trends
from alignment.result import Finding, Result

MAX_BYTES = 900_000  # GitHub drops a job summary above 1 MiB
MAX_FINDINGS = 20
MAX_NIGHTS = 14
MAX_FIXED = 5
MARKS = {"passed": "✅", "failed": "❌", "error": "⚠️", "missing": "❓", "absent": ""}

# Inline syntax, what opens a block at the start of a line, and what GitHub turns into a link or an emoji.
_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&#$@]|^[-+=]|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def text(value: str) -> str:
    """`value` on one line, with nothing in it that Markdown would act on."""
    escaped = _SYNTAX.sub(r"\\\g<0>", " ".join(say.clip(value, 1000).split()))
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", escaped)  # or it would number a list


def code(value: str | None) -> str:
    """A code span has no escapes, so a value that would need one is set as plain text."""
    if not value:
        return "unset" if value is None else "empty"
    return text(value) if re.search(r"[`|\\\n\r]|^\s|\s$", value) else f"`{say.clip(value, 1000)}`"


def _fenced(value: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    return f"{fence}text\n{say.clip(value, 4000)}\n{fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _bullets(title: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield f"### {title}"
        yield "\n".join(f"- {item}" for item in items)


def _source(finding: Finding, side: str) -> Iterator[str]:
    for place in finding.source.get(side, ()):
        yield f"{code(f'{place.file}:{place.line}')} ({text(place.op)})" + f": {code(place.code)}" * bool(place.code)
    if side not in finding.source and (found := finding.classes.get(side)):
        yield f"class {code(found.name)} in {code(found.file)}"


def _finding(finding: Finding) -> str:
    lines = [f"- **{code(finding.name)}** (step {finding.step}, {finding.phase}): {text(finding.cause)}"]
    for side in say.sides_of(finding):
        native = code(finding.native[side]) if finding.native.get(side) else ""
        lines.append(f"  - {text(side)}: {native} {text(say.standing(finding, side))}".rstrip())
        lines += [f"    - {line}" for line in _source(finding, side)]
    lines += [f"  - {label}: {code(line)}" for label, line in recipes.details(finding)]
    details = {"error": say.measurement(finding), "bits": say.unequal_bits(finding), "accepted": finding.accepted}
    details |= {"starts with": finding.bits.first_operation if finding.bits else "", "source": finding.source_note}
    return "\n".join(lines + [f"  - {label}: {text(value)}" for label, value in details.items() if value])


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    if findings:
        more = [f"- and {len(findings) - MAX_FINDINGS:,} more"] if len(findings) > MAX_FINDINGS else []
        yield "\n".join([*map(_finding, findings[:MAX_FINDINGS]), *more])


def _run(result: Result) -> Iterator[str]:
    yield f"## {MARKS[say.outcome(result)]} {say.verdict_word(result)}: {text(result.case)}"
    yield text(say.headline(result))
    if result.error:
        yield _fenced(result.error)
    yield from _findings(result.findings)
    if result.accepted:
        yield "### Accepted differences"
        yield text(f"{say.accepted(result)}.")
        yield from _findings(result.accepted)
    checks = [f"{MARKS['passed' if c.passed else 'failed']} {text(c.detail or c.name)}" for c in result.checks]
    yield from _bullets("Checks", checks)
    yield from _bullets("Not tested", [text(item) for item in result.untested])
    yield from _bullets("Changed in the recipes' copies", [text(line) for line in recipes.changes(result)])
    yield from _bullets("Not compared", [text(item) for item in result.not_compared])
    read = [f"{text(name)}: {code(file)}" for name, side in result.sides.items() for file in side.files[:MAX_FINDINGS]]
    yield from _bullets("Files read", read)
    yield from _bullets("Notes", [text(item) for item in result.notes])
    gate = result.gate_state
    yield f"### Provenance: {gate.state}"
    if gate.blockers:
        yield "\n".join(f"- {text(blocker)}" for blocker in gate.blockers)
    if gate.sources:
        fields = ("version", "requested_commit", "checked_out_commit", "wheel_sha256", "pairing")
        rows = (
            [text(name), *(code(value) if (value := getattr(source, field)) else "" for field in fields)]
            for name, source in gate.sources.items()
        )
        yield _table(["source", *(field.replace("_", " ") for field in fields)], rows)
    if result.rerun:
        yield _fenced(result.rerun)


def _failure(run: Entry) -> Iterator[str]:
    yield _fenced(run.summary) if run.outcome == "error" else text(run.summary)
    yield from _findings(run.findings)


def _changes(since: str, changes: Sequence[Change]) -> str:
    if not changes:
        return f"Nothing that both runs recorded has changed since {text(since)}."
    rows = ([change.kind, code(change.name), code(change.before), code(change.after)] for change in changes)
    return _table([f"changed since {text(since)}", "name", "before", "after"], rows)


def _regression(item: Regression) -> Iterator[str]:
    end = f"fixed on {text(item.fixed)}" if item.fixed else f"open for {say.count(item.nights, 'night')}"
    yield f"### {text(item.case)}: broke on {text(item.night)}, {end}"
    yield from _failure(item.first)
    yield _changes(item.last_green, item.changes) if item.last_green else "It has no earlier green night."
    if item.evolved:
        yield "Its latest failure is a different one:"
        yield from _failure(item.latest)
    if item.first.rerun:
        yield _fenced(item.first.rerun)


def _history(trends: Trends) -> Iterator[str]:
    states = ((state, trends.in_state(state)) for state in STATES if state not in ("passing", "retired"))
    news = [f"- **{state}**: {', '.join(code(case.case) for case in cases)}" for state, cases in states if cases]
    if news:
        yield "\n".join(news)
    rows = ([code(case.case), *(MARKS[cell.outcome] for cell in case.cells[-MAX_NIGHTS:])] for case in trends.cases)
    yield _table(["case", *map(text, trends.nights[-MAX_NIGHTS:])], rows)
    yield "✅ passed, ❌ diverged, ⚠️ could not be compared, ❓ missing"
    still_open = sum(item.fixed is None for item in trends.regressions)
    for item in trends.regressions[: still_open + MAX_FIXED]:
        yield from _regression(item)
    for drift in trends.drift:
        yield f"### {text(drift.case)} passes, but {drift.what}"
        yield _changes(drift.since, drift.changes)


def _overview(overview: Overview) -> Iterator[str]:
    yield f"## {MARKS[overview.outcome]} {overview.verdict}: {text(overview.subject)}"
    yield overview.headline
    if overview.history:
        yield from _history(overview.history)
    if not overview.runs:
        return
    yield "### Runs of the last night" if overview.history else "### Runs"
    rows = (
        [code(run.case), f"{MARKS[run.outcome]} {text(run.verdict)}", *run.figures, text(run.gate_state)]
        for run in overview.worst_first
    )
    yield _table(["case", "verdict", "compared", "largest error", "seconds", "state"], rows)
    for run in () if overview.history else overview.worst_first:
        if run.outcome != "passed":
            yield f"### {text(run.case)}"
            yield from _failure(run)
            yield from [_fenced(run.rerun)] if run.rerun else []
    yield from _bullets("Not tested", [f"{text(gap)} ({text(cases)})" for gap, cases in overview.untested.items()])


def render_markdown(overview: Overview) -> str:
    blocks, size = [], 0
    for block in _run(overview.result) if overview.result else _overview(overview):
        size += len(block.encode(errors="backslashreplace")) + 2
        if size > MAX_BYTES:
            blocks.append("The rest is in report.html.")
            break
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"
