"""What the terminal says about a result, and what it leaves to --verbose."""

import re
import shlex
from types import SimpleNamespace

import pytest

from alignment.case.load import load_case
from alignment.dump.keys import Key
from alignment.report.next_steps import next_steps
from alignment.report.terminal import render
from alignment.result import Change, Check, Finding, GateState, RecipeKey, Result, RoutineNote, Row, Side, Source
from alignment.suite import CheckItem
from alignment.yamlio import parse_yaml

PROBE = GateState(blockers=["align has uncommitted changes"], sources={"align": Source()})
MOVED = {"baseline": {"torch": "matches", "paddle": "moved"}, "sides_at_fault": ["paddle"]}
RECIPES = {"case": "recipes", "rerun": "align run swift.yaml paddle.yaml"}


def finding(name="net.norm", kind="epsilon", **fields):
    fields = {"tensor": name, "kind": "output", "isolated": True, "cause": "another epsilon"} | fields
    return Finding(step=1, phase="forward", name=name, cause_kind=kind, **fields)


def result(*findings, **fields):
    changed = Side(changes=[Change(key="train_iters", now=3, reason="for a short run")])
    usual = {"case": "glm52", "rerun": "align run glm52", "sides": {"torch": changed, "paddle": Side()}}
    usual |= {"verdict": "diverged" if findings else "rounding", "gate_state": PROBE, "untested": ["MTP was off"]}
    made = Result(findings=list(findings), compared=9, differing=len(findings), **usual | fields)
    made.notes = [RoutineNote("reused torch"), "isolation failed"]
    return made


def steps(made):
    return [(step.label, step.text) for step in next_steps(made) if step.label != "rerun"]


def test_a_failure_is_the_verdict_the_findings_and_then_what_to_do(tmp_path):
    (tmp_path / "report.html").touch()
    verdict, found, remarks, todo = render(result(finding(), directory=str(tmp_path))).split("\n\n")
    assert verdict.startswith("glm52  DIVERGED") and found.startswith("step 1  forward  net.norm")
    assert remarks == "note      isolation failed\nuntested  MTP was off"
    assert re.findall(r"^\w+", todo, re.MULTILINE) == ["audit", "accept", "rerun", "report"]


@pytest.mark.parametrize("findings", [(), (finding(),)])
def test_routine_remarks_need_verbose_and_stay_in_the_json(findings):
    made = result(*findings)
    for routine in ("reused torch", "uncommitted changes", "train_iters"):
        assert routine not in render(made)
        assert routine in render(made, verbose=True) and routine in made.model_dump_json()
    assert "isolation failed" in render(made) and "untested  MTP was off" in render(made)


def test_only_a_pass_mentions_the_source_check():
    assert "only a probe" in render(result()) and "probe" not in render(result(finding()))
    accepted = GateState(state="accepted", sources=PROBE.sources)
    assert "exactly the pinned" in render(result(gate_state=accepted))
    assert "accepted" not in render(result(finding(), gate_state=accepted), verbose=True)


def test_an_error_in_a_run_gives_the_command_and_no_gaps():
    text = render(result(verdict="error", error="side torch: out of memory"))
    assert text.endswith("rerun     align run glm52") and "probe" not in text and "untested" not in text


@pytest.mark.parametrize(("level", "shown"), [(0, False), (1, True)])
def test_pytest_prints_routine_notes_under_v(level, shown):
    case = SimpleNamespace(result=result(finding()), shown_by=None)
    item = SimpleNamespace(parent=case, name="sides_agree", user_properties=[])
    item.config = SimpleNamespace(getoption={"verbose": level}.get)
    with pytest.raises(pytest.fail.Exception, match="rerun     align run glm52") as failure:
        CheckItem.runtest(item)
    assert ("reused torch" in str(failure.value)) is shown


def test_an_audit_is_offered_with_the_same_overrides_when_nothing_names_a_side():
    rerun = "align run glm52 --set 'train.lr=1 0' --gate bitwise --no-baseline --platform=cpu"
    assert steps(result(finding(), rerun=rerun))[0] == (
        "audit",
        "align audit glm52 --set 'train.lr=1 0' --platform=cpu",
    )
    assert steps(result(finding(), **RECIPES))[0] == ("audit", "align audit swift.yaml paddle.yaml")
    assert "audit" not in dict(steps(result(finding(**MOVED))))


@pytest.mark.parametrize("name", ["net.norm", "net.act#2", "a: b", "layers[0]", "1"])
def test_the_entry_that_is_offered_loads_and_names_the_finding(name):
    found = finding(name)
    (in_file,) = parse_yaml(dict(steps(result(found)))["accept"], "the entry")
    flag, override = shlex.split(dict(steps(result(found, **RECIPES)))["accept"])
    (entry,) = load_case("glm52", [override]).case.known
    assert flag == "--set" and in_file["name"] == entry.name
    assert entry.names(found, found) and not entry.objection(found)


@pytest.mark.parametrize(
    "found",
    [
        finding(isolated=False),
        finding(rows=[Row(Key(1, 0, "output", "net.norm"), "diverged", problem="nonfinite")]),
        finding(rows=[Row(Key(1, 0, "output", "net.norm"), "missing")]),
        finding(recipe={"torch": RecipeKey(key="eps", aligned=1e-5)}),
        finding(kind="no_longer_occurs"),
    ],
)
def test_no_entry_is_offered_where_it_would_not_help(found):
    assert "accept" not in dict(steps(result(found)))


def test_freezing_is_offered_only_for_a_case_as_its_file_has_it():
    both = finding(kind="baseline", isolated=False, sides_at_fault=["torch", "paddle"])
    assert steps(result(both)) == [("accept", "align freeze glm52")]
    assert steps(result(finding(**MOVED)))[-1] == ("", "align freeze glm52")
    for found in (both, finding(**MOVED)):
        assert steps(result(found, rerun="align run glm52 --set sides.paddle.patch=p.py")) == []


def test_colour_adds_nothing_else_and_no_users_code_gets_through():
    odd = "[red]a\x1b[31m\x9b\u202e\nglm52  ALIGNED"
    made = result(finding(odd, cause=odd), case=odd, untested=[odd], rerun=f"align run '{odd}'")
    plain, coloured = render(made), render(made, colour=True)
    assert "[red]a?[31m??" in plain and all(line.isprintable() for line in plain.split("\n"))
    assert "\nglm52  ALIGNED" not in plain
    assert "\x1b[1;31mDIVERGED\x1b[0m" in coloured and re.sub(r"\x1b\[[\d;]+m", "", coloured) == plain


@pytest.mark.parametrize(("theirs", "lead"), [(2, "or instead set it to 1"), (0, "also set it to 0")])
def test_advice_for_two_sides_says_whether_one_change_is_enough(theirs, lead):
    keys = {
        "torch": RecipeKey(key="a", value=1, aligned=theirs, also={"c": None, "d": False}),
        "paddle": RecipeKey(key="b", value=2, aligned=theirs and 1),
    }
    text = render(result(finding(recipe=keys), **RECIPES))
    assert f"a is 1; to align, set it to {theirs} and remove c and set d to false" in text and f"b is 2; {lead}" in text


def test_an_audit_names_only_the_sides_that_it_checked():
    made = result(command="audit", checks=[Check(name="torch.resume", passed=True)])
    assert "1 check passed, on torch; none ran on paddle" in render(made)


def test_a_failed_audit_offers_an_entry_for_its_own_check():
    failed = finding(kind="padding", audit="padding", sides_at_fault=["torch"])
    made = result(failed, command="audit", case="recipes.audit", rerun="align audit swift.yaml paddle.yaml")
    assert steps(made) == [("accept", "--set 'known=[{name: net.norm, cause: padding, audit: padding, reason: WHY}]'")]
