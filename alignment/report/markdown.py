"""report.md, in GitHub's dialect and short enough for a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from alignment.report import recipes, terms
from alignment.report import wording as say
from alignment.report.changes import Change
from alignment.report.failures import Failure
from alignment.report.history import Entry
from alignment.report.next_steps import next_steps
from alignment.report.overview import Overview
from alignment.report.trends import NEWS, Regression, Trends
from alignment.result import Finding, Result

MAX_BYTES = 900_000  # GitHub drops a job summary above 1 MiB
MAX_FINDINGS = 20
MAX_NIGHTS = 14
MAX_FIXED = 5
MAX_FAILURES = 5  # of one regression
MAX_LOGS = 4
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


def _fenced(value: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    return f"{fence}{language}\n{value}\n{fence}"


def _rerun(run: Result | Entry) -> Iterator[str]:
    if run.rerun:
        yield "To run it again" + (f", in {code(run.cwd)}" if run.cwd else "") + f":\n\n{_fenced(run.rerun, 'sh')}"


def _files(run: Entry) -> Iterator[str]:
    if run.outcome == "error" and run.directory:
        logs = f" Its logs: {', '.join(map(code, run.logs[:MAX_LOGS]))}." * bool(run.logs)
        yield f"The run is in {code(run.directory)}.{logs}"


def _terms(meanings: Mapping[str, str]) -> Iterator[str]:
    if meanings:
        yield " ".join(f"*{term}*: {meaning}." for term, meaning in meanings.items())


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


def _finding(finding: Finding, *, new: bool) -> str:
    lines = [f"- {'New: ' * new}**{code(finding.name)}** (step {finding.step}, {finding.phase}): {text(finding.cause)}"]
    for side in say.sides_of(finding):
        native = code(finding.native[side]) if finding.native.get(side) else ""
        lines.append(f"  - {text(side)}: {native} {text(say.standing(finding, side))}".rstrip())
        lines += [f"    - {line}" for line in _source(finding, side)]
    lines += [f"  - {label}: {code(line)}" for label, line in recipes.details(finding)]
    details = {
        "check": finding.audit,
        "error": say.measurement(finding),
        "bits": say.unequal_bits(finding),
        "accepted": finding.accepted,
    }
    details |= {"starts with": finding.bits.first_operation if finding.bits else "", "source": finding.source_note}
    return "\n".join(lines + [f"  - {label}: {text(value)}" for label, value in details.items() if value])


def _findings(findings: Sequence[Finding], new: Sequence[int] = (), left_out: int = 0) -> Iterator[str]:
    """`new` holds the places of those that an earlier failure did not have. They come first."""
    places = sorted(range(len(findings)), key=lambda place: place not in new)[:MAX_FINDINGS]
    lines = [_finding(findings[place], new=place in new) for place in places]
    if more := len(findings) + left_out - len(places):
        lines.append(f"- and {more:,} more")
    if lines:
        yield "\n".join(lines)


def _next_steps(result: Result, run: Entry) -> Iterator[str]:
    blocks = [*_files(run), *_rerun(result)]
    for step in next_steps(result):
        if step.text != result.rerun:
            blocks += [f"{text(say.sentence(step.purpose))}:", _fenced(step.text)]
    yield from ["### What to do next"] * bool(blocks and not result.passed) + blocks


def _run(result: Result, run: Entry) -> Iterator[str]:
    yield f"## {MARKS[say.outcome(result)]} {say.verdict_word(result)}: {text(result.case)}"
    yield text(say.headline(result))
    yield from _terms({text(term): meaning for term, meaning in terms.conditions(result) if meaning})
    if result.error:
        yield _fenced(say.clip(result.error, 4000))
    yield from _findings(result.findings)
    yield from _terms(terms.in_findings(result.findings))
    yield from _next_steps(result, run)
    if result.accepted:
        yield "### Accepted differences"
        yield text(f"The case allows these to differ: {say.accepted(result)}.")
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
    yield f"### Source check: {gate.state}"
    yield terms.source_check(gate)
    if gate.blockers:
        yield "\n".join(f"- {text(blocker)}" for blocker in gate.blockers)
    if gate.sources:
        rows = (
            [text(name), text(source.version or ""), ", ".join(f"{k} {code(v)}" for k, v in terms.source_facts(source))]
            for name, source in gate.sources.items()
        )
        yield _table(["source", "version", "where it came from"], rows)


def _failing_run(run: Entry, new: Sequence[int] = ()) -> Iterator[str]:
    """What one run found, and then the command of that very run."""
    yield _fenced(run.summary) if run.outcome == "error" else text(run.summary)
    yield from _findings(run.findings, new, run.findings_left_out)
    yield from _files(run)
    yield from _rerun(run)


def _changes(since: str, changes: Sequence[Change]) -> str:
    if not changes:
        return f"Nothing that both runs recorded has changed since {text(since)}."
    rows = ([change.kind, code(change.name), code(change.before), code(change.after)] for change in changes)
    return _table([f"changed since {text(since)}", "name", "before", "after"], rows)


def _failure(failure: Failure) -> Iterator[str]:
    yield from _failing_run(failure.run, failure.new_findings)
    yield _changes(failure.since, failure.changes) if failure.since else "It did not pass on any earlier night."


def _regression(item: Regression) -> Iterator[str]:
    end = f"fixed on {text(item.fixed)}" if item.fixed else f"open for {say.count(item.nights, 'night')}"
    yield f"### {text(item.case)}: broke on {text(item.night)}, {end}"
    latest, *earlier = reversed(item.failures)
    if earlier:
        yield f"#### Its latest failure is a different one, {text(latest.nights)}"
    yield from _failure(latest)
    for failure in earlier[: MAX_FAILURES - 1]:
        yield f"#### An earlier failure, {text(failure.nights)}"
        yield from _failure(failure)
    if older := earlier[MAX_FAILURES - 1 :]:
        yield f"report.html has {say.count(len(older), 'older failure')}."


def _history(trends: Trends) -> Iterator[str]:
    names = {word: ", ".join(code(case.case) for case in cases) for word, cases in trends.news.items()}
    if names:
        yield "\n".join(f"- **{word}** ({NEWS[word]}): {cases}" for word, cases in names.items())
    rows = ([code(case.case), *(MARKS[cell.outcome] for cell in case.cells[-MAX_NIGHTS:])] for case in trends.cases)
    yield _table(["case", *map(text, trends.nights[-MAX_NIGHTS:])], rows)
    yield "✅ passed, ❌ failed, ⚠️ error, so no verdict, ❓ did not run"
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
    for run in overview.other_failures:
        yield f"### {text(overview.title(run))}"
        yield from _failing_run(run)
    yield from _terms(terms.in_findings([finding for run in overview.runs for finding in run.findings]))
    if not overview.runs:
        return
    yield "### Runs of the last night" if overview.history else "### Runs"
    rows = (
        [code(overview.title(run)), f"{MARKS[run.outcome]} {text(run.verdict)}", *run.figures, text(run.gate_state)]
        for run in overview.worst_first
    )
    yield _table(["case", "verdict", "compared", "largest error", "seconds", "source check"], rows)
    yield from _terms(terms.SOURCE_STATES)
    yield from _bullets("Not tested", [f"{text(gap)} ({text(cases)})" for gap, cases in overview.untested.items()])


def render_markdown(overview: Overview) -> str:
    blocks, size = [], 0
    for block in _run(overview.result, overview.runs[0]) if overview.result else _overview(overview):
        size += len(block.encode(errors="backslashreplace")) + 2
        if size > MAX_BYTES:
            blocks.append("The rest is in report.html.")
            break
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"
