"""The verdict, as a function of rows and a policy alone."""

import copy
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.compare.policy import BitWaiver, KnownDivergence, Policy, Waiver
from alignment.compare.verdict import Comparison, decide
from alignment.dump.keys import Key
from alignment.errors import AlignError
from alignment.report.terminal import render
from alignment.result import Finding, Result, Row
from alignment.validation import validate

LOSS = Key(1, None, "loss", "loss")
OTHERS = [Row(Key(1, 0, "output", f"m{n}"), "bitwise") for n in range(4)]


def wrong(name, error=1e-3, kind="output", step=1, **fields):
    return Row(Key(step, 0, kind, name), "diverged", error, error, 1e-10, **fields)


def waiver(name, bound):
    return Waiver(name=name, bound=bound, reason="summed in another order")


def origin(*rows, cause="factor"):
    finding = Finding.of(rows[0], "a cause", cause)
    finding.rows, finding.isolated = rows, True
    return finding


@pytest.mark.parametrize(
    ("statuses", "verdict", "status"),
    [
        ([], "error", 2),
        (["bitwise"], "bitwise", 0),
        (["bitwise", "rounding"], "rounding", 0),
        (["bitwise", "missing"], "error", 2),
        (["rounding", "undecided"], "error", 2),
        (["missing", "diverged"], "diverged", 1),
    ],
)
def test_verdicts(statuses, verdict, status):
    result = decide(Comparison([Row(LOSS, each) for each in statuses]), Policy())
    assert (result.verdict, result.exit_status) == (verdict, status)


def test_a_tensor_that_a_planned_run_lacks_is_a_difference():
    result = decide(Comparison([*OTHERS, Row(LOSS, "missing", detail="only on a")], planned=True), Policy())
    assert (result.exit_status, result.findings[0].cause_kind) == (1, "absent")


def test_a_doubt_stops_a_pass_and_is_kept_beside_a_divergence():
    assert decide(Comparison(OTHERS, doubts=["a file was not read"]), Policy()).error == "a file was not read"
    result = decide(Comparison([wrong("m")], doubts=["a file was not read"]), Policy())
    assert (result.verdict, result.notes) == ("diverged", ["a file was not read"])


def test_a_finding_from_another_proof_fails_sides_that_agree():
    moved = Finding(step=1, phase="forward", name="m0", cause="both sides moved", cause_kind="baseline")
    assert decide(Comparison(OTHERS, beside=[moved]), Policy()).exit_status == 1


@pytest.mark.parametrize(
    ("row", "status"),
    [
        (Row(LOSS, "diverged", 1e-7, 1e-7, 1e-10), "waived"),
        (Row(LOSS, "diverged", 1e-7, 1e-5, 1e-10), "diverged"),
        (Row(LOSS, "diverged", math.nan, math.nan, 1e-10, problem="nonfinite"), "diverged"),
        (Row(LOSS, "diverged", problem="dtype"), "diverged"),
        (Row(LOSS, "missing"), "missing"),
        (Row(LOSS._replace(name="mtp_loss"), "diverged", 1e-7, 1e-7, 1e-10), "diverged"),
    ],
)
def test_a_waiver_covers_only_its_tensor_up_to_its_bound(row, status):
    result = decide(Comparison([row, *OTHERS]), Policy(waivers=[waiver("loss", 1e-6)]))
    assert (result.rows[0].status, result.passed) == (status, status == "waived")


def test_a_waiver_that_is_no_longer_needed_fails():
    rows = [Row(LOSS, "rounding", 1e-15, 1e-15, 1e-10)]
    result = decide(Comparison(rows), Policy(waivers=[waiver("loss", 1e-6)]))
    assert [finding.cause_kind for finding in result.findings] == ["no_longer_occurs"]


def test_the_result_counts_the_accepted_tensors_and_names_the_worst(tmp_path):
    rows = [wrong("a.x", 1e-4), wrong("a.y", 3e-3, "grad"), wrong("a.x", 1e-5, step=2), *OTHERS]
    result = decide(Comparison(rows), Policy(waivers=[waiver("a.*", 1e-2)]))
    assert "ALIGNED  7 tensors agree within rounding, except 3 accepted tensors" in render(result)
    assert "the worst is a.y, grad, by 3e-03" in render(result)
    result.save(tmp_path)
    stored = Result.load(tmp_path)
    assert (stored.accepted_tensors, stored.worst_accepted.name, stored.worst_accepted.error) == (3, "a.y", 3e-3)
    failed = decide(Comparison([*rows, wrong("b")]), Policy(waivers=[waiver("a.*", 1e-2)]))
    assert failed.exit_status == 1 and "accepted  3 accepted tensors" in render(failed)


@pytest.mark.parametrize("bound", [1, 499, 1e30])
def test_a_waiver_that_would_pass_zeros_is_refused(bound):
    with pytest.raises(AlignError, match="would pass a tensor of zeros"):
        validate(Waiver, {"name": "*", "bound": bound, "reason": "why"}, "case.yaml")


@pytest.mark.parametrize(
    ("entries", "status"),
    [
        ({"waivers": [waiver("*", 0.5)]}, 2),
        ({"waivers": [waiver("m[01]", 0.5), waiver("m[23]", 0.5)]}, 2),
        ({"waivers": [waiver("*", 0.02)]}, 0),
        ({"known": [KnownDivergence(name="*", reason="why")]}, 2),
        ({"known": [KnownDivergence(name="m*", bound=1e30, reason="why")]}, 2),
        ({"known": [KnownDivergence(name="*", bound=1e-2, reason="why")]}, 0),
        ({"known": [KnownDivergence(name="*", cause="factor", reason="why")]}, 0),
    ],
)
def test_loose_entries_that_cover_most_tensors_are_refused(entries, status):
    rows = [wrong(f"m{n}") for n in range(4)]
    findings = [origin(row) for row in rows] if "known" in entries else []
    result = decide(Comparison(rows, rows, findings), Policy(**entries))
    assert result.exit_status == status
    assert status == 0 or "cover 4 of the 4 names" in result.error


def test_waiving_every_bit_is_refused():
    rows = [Row(LOSS, "rounding", 1e-7, 1e-7, 5e-5), *OTHERS]
    results = [
        decide(Comparison(rows), Policy("bitwise", [BitWaiver(name=name, reason="why")])) for name in ("loss", "*")
    ]
    assert [result.exit_status for result in results] == [0, 2] and "--gate rounding" in results[1].error


def test_rounded_numbers_never_pass_the_bitwise_gate():
    rows = [Row(LOSS, "rounding", 1e-7, 1e-7, 5e-5), *OTHERS]
    policy = Policy("bitwise", [BitWaiver(name="loss", reason="why")])
    assert decide(Comparison(rows, evidence="rounded"), policy).exit_status == 1


@pytest.mark.parametrize(
    ("row", "isolated", "passed"),
    [
        (wrong("later", step=3), True, True),
        (wrong("later", step=3), False, False),
        (wrong("earlier", step=1), True, False),
        (wrong("later", math.nan, step=3, problem="nonfinite"), True, False),
        (wrong("later", step=3, problem="shape"), True, False),
        (Row(Key(3, 0, "output", "later"), "missing"), True, False),
        (Row(Key(3, None, "grad", "later"), "missing"), True, False),
    ],
)
def test_only_what_can_follow_from_an_isolated_difference_is_excused(row, isolated, passed):
    source = wrong("a", step=2)
    comparison = Comparison([source, row, *OTHERS], [source] * isolated, planned=True)
    assert decide(comparison, Policy(waivers=[waiver("a", 1e-2)])).passed == passed


def test_waived_bits_excuse_no_later_divergence():
    bits = Row(Key(1, 0, "output", "a"), "rounding", 1e-15, 1e-15, 1e-10)
    comparison = Comparison([bits, wrong("later", step=2), *OTHERS], [bits])
    assert decide(comparison, Policy("bitwise", [waiver("a", 1e-12)])).verdict == "diverged"


ROWS = st.lists(
    st.builds(
        Row,
        st.builds(
            Key, st.integers(1, 3), st.just(0), st.sampled_from(["output", "grad", "loss"]), st.sampled_from("abcd")
        ),
        st.sampled_from(["bitwise", "rounding", "diverged", "missing", "undecided"]),
        st.sampled_from([0.0, 1e-7, 1e-3, 5.0, math.nan]),
    ),
    max_size=8,
)


@given(ROWS, st.sampled_from(["rounding", "bitwise"]), st.booleans(), st.sampled_from([None, 1e-6, 0.5]))
def test_without_isolation_every_row_of_a_pass_agrees_or_is_waived_within_its_bound(rows, gate, planned, bound):
    policy, before = Policy(gate, [waiver("a", bound)] if bound else []), copy.deepcopy(rows)
    result = decide(Comparison(rows, planned=planned), policy)
    agreeing = ("bitwise",) if gate == "bitwise" else ("bitwise", "rounding")

    def is_fine(row):
        waived = bound and row.key.name == "a" and row.status in ("rounding", "diverged") and row.error <= bound
        return row.status in agreeing or waived

    assert not result.passed or (rows and all(map(is_fine, rows)))
    assert repr(rows) == repr(before)
    assert result.model_dump_json() == decide(Comparison(rows, planned=planned), policy).model_dump_json()


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("keep", [0, 2, 3])
def test_a_result_whose_rows_were_cut_short_is_refused(tmp_path, cli, keep, released):
    result = decide(Comparison(OTHERS), Policy())
    result.save(tmp_path / "run")
    if released:  # the first release recorded no checksum
        (tmp_path / "run/result.json").write_text(result.model_dump_json(exclude={"rows_sha256"}))
    assert cli("report", tmp_path / "run", "--out", tmp_path / "report").status == 0
    rows = tmp_path / "run/tensors.jsonl"
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:keep]))
    for path in (tmp_path / "run", tmp_path):
        assert cli("report", path, "--out", tmp_path / ".report").status == 2
    assert "tensors.jsonl: cut short" in cli("report", tmp_path / "run", "--out", tmp_path / ".report").err
