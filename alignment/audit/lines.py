"""The lines of code at which the audit's findings end."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from alignment.audit.expected import plain_key
from alignment.audit.subject import Subject
from alignment.audit.variations import Variation
from alignment.compare.modules import clearest_key
from alignment.descent.alone import own_gradient_code, spread_of_change
from alignment.descent.findings import descend
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.dump.operations import Trace, forward_of, read_trace
from alignment.result import Finding
from alignment.run.descent import follow_origins, tracing
from alignment.run.runner import Request

_OTHER = "other"  # the run whose lines are not shown


def of_gradients(subject: Subject, findings: Sequence[Finding]) -> None:
    def trace(traced: Sequence[Finding]) -> dict[str, Trace]:
        fields = tracing(traced, subject.plain)
        (dump,) = subject.run(subject.request("traced", subject.usual.training(steps=1), subject.plain.path, **fields))
        return {subject.name: read_trace(dump.path)}

    def follow(finding: Finding, traces: Mapping[str, Trace], deadline: float) -> None:
        own_gradient_code(finding, clearest_key(finding), subject.name, traces[subject.name], deadline)

    follow_origins(findings, trace, follow)


def of_variation(
    subject: Subject,
    name: str,
    variation: Variation,
    dumps: tuple[Dump, Dump],
    isolated: Callable[..., Request],
    findings: Sequence[Finding],
) -> None:
    """`dumps` are the plain run and the varied one. `isolated(label, **fields)` asks for the latter again."""
    plain, varied = dumps
    moved = functools.partial(plain_key, variation=variation)

    def trace(traced: Sequence[Finding]) -> dict[str, Trace]:
        setup = variation.plain.training(steps=variation.varied.recipe.steps)
        fields = tracing(traced, plain)
        fields["trace"] = tuple((*moved(Key(*each[:4])), *each[4:]) for each in fields["trace"])
        requests = subject.request(f"{name}.plain.traced", setup, plain.path, **fields)
        ours, theirs = subject.run(requests, isolated(f"{name}.traced", **tracing(traced, varied)))
        return {"plain": read_trace(ours.path), "varied": read_trace(theirs.path)}

    def follow(finding: Finding, traces: Mapping[str, Trace], deadline: float) -> None:
        key, before = clearest_key(finding), traces["plain"]
        ends = {each: before.ends.get(moved(each), []) for each in (key, forward_of(key))}
        before, after = dataclasses.replace(before, ends=ends), traces["varied"]
        if variation.has_other_tokens:
            spread_of_change(finding, key, subject.name, before, after, deadline)
            return
        # The run with fewer tokens in a microbatch has all its right values in the other, but not the other way round.
        shown, other = (before, after) if variation.kept is not None else (after, before)
        descend(finding, key, {_OTHER: other, subject.name: shown}, "lifted", deadline)
        for by_side in (finding.source, finding.last_shared, finding.excerpts):
            by_side.pop(_OTHER, None)

    follow_origins(findings, trace, follow)
