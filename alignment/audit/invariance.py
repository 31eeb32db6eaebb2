"""A varied run against the plain one. A difference is isolated, explained and traced as one between two sides is."""

from __future__ import annotations

import dataclasses
import functools
import re

import numpy as np

from alignment.audit import lines
from alignment.audit.expected import Lookahead, expected
from alignment.audit.subject import Checked, Subject
from alignment.audit.variations import NotApplicableError, Variation
from alignment.compare.findings import failing, first_divergence, origins
from alignment.compare.judge import judge
from alignment.compare.modules import add_classes
from alignment.compare.policy import Policy
from alignment.compare.shares import reweighing
from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.errors import AlignError
from alignment.result import Finding, Row
from alignment.spec.model import ModelConfig, mtp_loss_name

_RUNS = "the plain run", "the changed run"  # as causes name them


def check(subject: Subject, name: str, variation: Variation, policy: Policy) -> Checked:
    plain, varied = subject.free(variation.runs(name))
    _require_variation(plain, varied, variation)
    expect = functools.partial(expected, plain, variation=variation, lookahead=_lookahead(subject.plan.model))

    def judged(run: Dump) -> tuple[Dump, Dump, list[Row]]:
        should = expect(run, judged=True)
        is_layout = variation.plain.parallel != variation.varied.parallel
        wanted, found = _named(should, _RUNS[0], should, is_layout), _named(run, _RUNS[1], should, is_layout)
        rows = [row for row in judge(wanted, found) if variation.rows is None or row.key.phase != "load"]
        return wanted, found, policy.apply(rows)

    wanted, found, rows = judged(varied)
    pair = wanted, found
    if not any(row.key.micro is not None and row.key.phase == "forward" for row in rows):
        raise NotApplicableError("no activation has its rows and tokens on its first two axes")
    checked = Checked(rows, detail=variation.detail)
    if not failing(rows):
        return checked
    try:
        given = plain.path
        if variation.rows is not None:
            given = subject.write(name, plain, expect(varied, judged=False).tensors.values())
        request = functools.partial(subject.request, setup=variation.varied, given=given, reweigh=reweighing(*pair))
        should, isolated, checked.isolated = judged(subject.run(request(f"{name}.isolated"))[0])
        checked.findings = origins(should, isolated, checked.isolated, _RUNS, policy.known)
    except AlignError as error:
        checked.untested.append(f"isolation failed, so later findings may be consequences of the first: {error}")
    is_isolated = bool(checked.findings)
    if not (is_isolated or any(row.status == "waived" for row in checked.isolated)):
        checked.findings = first_divergence(*pair, rows, _RUNS)[:1]
    everything = [each for finding in checked.findings for each in (finding, *finding.parts)]
    add_classes(everything, {subject.name: varied})
    for finding in everything:
        _state_cause(finding, variation)
    if is_isolated:
        checked.trace = functools.partial(lines.of_variation, subject, name, variation, (plain, varied), request)
    return checked


def _require_variation(plain: Dump, varied: Dump, variation: Variation) -> None:
    """A run that was not really varied would agree, and prove nothing."""
    if variation.sign and not varied.info.get(variation.sign):
        raise NotApplicableError("its trainer ignored the setting")
    if variation.rows is None:
        return
    for micro, wanted in enumerate(variation.rows.input_ids):
        tensor = varied.tensors.get(Key(1, micro, "batch", "input_ids"))
        found = tensor.read() if tensor else np.zeros(0)
        width = min(found.shape[-1], wanted.shape[-1])
        if found.ndim != 2 or not np.array_equal(found[:, :width], wanted[:, :width]):
            raise NotApplicableError("it does not train on the case's batches, so they cannot be changed")
    shapes = [dump.tensors[key].shape for dump in (plain, varied) if (key := Key(1, 0, "batch", "input_ids"))]
    if not variation.has_other_tokens and shapes[0] == shapes[1]:
        raise NotApplicableError("its model is given no more padding than before")


def _lookahead(model: ModelConfig | None) -> Lookahead:
    """An MTP layer is given the next token, and each further one a token more."""
    layers, depths = (model.layers or 0, model.mtp_layers) if model else (0, 0)

    @functools.cache
    def tokens(name: str) -> int:
        for depth in range(depths):
            if re.match(rf"(model\.layers\.{layers + depth}|{mtp_loss_name(depth)})(\.|$)", name):
                return depth + 1
        return 0

    return tokens


def _named(dump: Dump, side: str, keys: Dump, with_copies: bool) -> Dump:
    """Ranks that disagree with each other do so in every run, and only the check of the layout is to say that."""
    tensors = {key: tensor for key, tensor in dump.tensors.items() if key in keys.tensors}
    if not with_copies:
        tensors = {key: dataclasses.replace(tensor, copies=[]) for key, tensor in tensors.items()}
    return dataclasses.replace(dump, tensors=tensors, info=dump.info | {"side": side})


def _state_cause(finding: Finding, variation: Variation) -> None:
    """Hypotheses are about two runs on the same batch. After any other change, the change itself is the cause."""
    if variation.rows is None and finding.cause_kind != "unknown":
        finding.cause = f"{variation.cause}: {finding.cause}"
    else:
        finding.cause, finding.cause_kind = variation.cause, variation.kind
    finding.cause_by_side = {}
