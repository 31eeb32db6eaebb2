"""A finding's lines in the terminal and the page, and a finding whose tracing fails."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from alignment.dump.keys import Key
from alignment.dump.operations import write_trace
from alignment.errors import AlignError
from alignment.report.run_page import write_run_report
from alignment.report.terminal import render
from alignment.result import Finding, Result
from alignment.run.descent import Conditions, trace_origins
from alignment.run.runner import Request


def with_silu(ops, x, w):
    gate = ops.matmul(x, w)
    return ops.silu(gate)


def with_gelu(ops, x, w):
    gate = ops.matmul(x, w)
    return ops.gelu(gate)


def with_relu(ops, x, w):
    return ops.relu(ops.matmul(x, w))


def test_the_terminal_prints_both_lines_and_the_page_marks_the_last_shared_value(compare, tmp_path):
    result = Result(verdict="diverged", findings=[compare(with_silu, with_gelu, isolated=True)])
    printed = render(result)
    line = with_gelu.__code__.co_firstlineno + 2
    assert f"test_showing.py:{line}  (gelu)\n            return ops.gelu(gate)" in printed
    assert "return ops.silu(gate)" in printed

    write_run_report(result, tmp_path, tmp_path / "page.html")
    marked = [each for each in (tmp_path / "page.html").read_text().split("\n") if "last shared value: matmul" in each]
    assert len(marked) == 2 and all("gate = ops.matmul(x, w)" in each for each in marked)


def in_layers(count):
    names = [f"layers.{number}.mlp" for number in range(count)]
    fields = {"step": 1, "micro": 0, "phase": "forward", "kind": "output", "cause": "as before", "isolated": True}
    return [Finding(name=name, tensor=name, **fields) for name in names]


def trace(findings, run):
    dump = SimpleNamespace(path=Path("nowhere"), tensors={}, info={})
    conditions = Conditions(dump, {"left": dump, "right": dump}, [1, 2], "lifted")
    trace_origins(SimpleNamespace(run=run), findings, conditions, Request)


def test_a_failure_leaves_the_findings_standing_and_is_said_once():
    def crash(*_):
        raise AlignError("side right: out of memory\n  some frame\n  log: right.traced/logs")

    trace(findings := in_layers(3), crash)
    assert all((each.cause, each.source) == ("as before", {}) for each in findings)
    printed = render(Result(verdict="diverged", findings=findings))
    assert printed.count("tracing failed: side right: out of memory; log: right.traced/logs") == 1


@pytest.mark.parametrize("last", [with_gelu, with_relu])
def test_a_repeating_fault_is_traced_in_its_first_and_last_layer_which_have_to_agree(
    trace_of, matrices, tmp_path, last
):
    def run(*requests):
        for request, programs in zip(requests, ([with_silu] * 2, [with_gelu, last]), strict=True):
            keys = [Key(*each[:4]) for each in request.job["trace"]]
            assert ([key.name for key in keys], request.steps) == (["layers.0.mlp", "layers.4.mlp"], [1])
            for rank, (key, program) in enumerate(zip(keys, programs, strict=True)):
                made = trace_of(program, *matrices)
                made.ends = dict.fromkeys([key], *made.ends.values())
                write_trace(tmp_path / request.side, rank, made)
        return [SimpleNamespace(path=tmp_path / request.side) for request in requests]

    trace(findings := in_layers(5), run)
    middle = findings[2]
    if last is with_gelu:
        assert (middle.cause, middle.source_note) == ("silu on left, gelu on right", "traced in layers.0.mlp")
        assert middle.source == findings[0].source != {}
    else:
        assert (middle.cause, middle.source) == ("as before", {}) and "was not traced" in middle.source_note


def test_pairing_that_runs_out_of_time_leaves_the_finding_standing(trace_of, matrices, tmp_path, monkeypatch):
    def run(*requests):
        for request, program in zip(requests, (with_silu, with_gelu), strict=True):
            made = trace_of(program, *matrices)
            made.ends = dict.fromkeys([Key(*request.job["trace"][0][:4])], *made.ends.values())
            write_trace(tmp_path / request.side, 0, made)
        return [SimpleNamespace(path=tmp_path / request.side) for request in requests]

    monkeypatch.setattr("alignment.run.descent._SECONDS_TO_PAIR", -1)
    trace(findings := in_layers(1), run)
    assert (findings[0].cause, findings[0].source) == ("as before", {}) and "time allowed" in findings[0].source_note
