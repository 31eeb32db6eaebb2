"""An audit compares no two sides, so a report keeps it apart from the runs of its case."""

from pathlib import Path

import pytest

from alignment.result import Check


@pytest.fixture
def audit(make_result):
    """An audit of two checks, of which the one named fails."""

    def audit(failing=None, verdict="rounding"):
        checks = [Check(name=f"torch.{name}", passed=name != failing) for name in ("padding", "layout")]
        fields = {"command": "audit", "rerun": "align audit tiny", "checks": checks}
        result = make_result("diverged" if failing else verdict, "tiny.audit", **fields)
        for finding in result.findings:
            finding.audit, finding.sides_at_fault, finding.baseline = failing, ["torch"], {}
        return result

    return audit


def test_the_page_of_an_audit_names_the_check_and_does_not_compare_the_sides(audit, save, report, read_page):
    report(save(audit("padding")))
    text = read_page(Path("report/report.html")).text
    assert "Failed tiny.audit Each side was checked against itself: 1 of 2 checks failed, on torch." in text
    assert "checkpadding" in text and "align audit tiny" in text
    assert "difference of the losses" not in text and "torch against paddle" not in text


@pytest.mark.parametrize(
    ("fields", "run", "first_lines"),
    [
        ({}, None, "Passed: 1 run\n\n1 passed an audit."),
        ({"failing": "layout"}, "rounding", "Failed: 2 runs\n\n1 failed an audit, 1 passed."),
        ({"verdict": "error"}, "rounding", "Incomplete: 2 runs\n\n1 could not be audited, 1 passed."),
        ({}, "diverged", "Diverged: 2 runs\n\n1 diverged, 1 passed an audit."),
    ],
)
def test_only_a_comparison_of_two_sides_is_called_aligned_or_diverged(
    audit, make_result, save, report, fields, run, first_lines
):
    if run:
        save(make_result(run))
    save(audit(**fields))
    report("runs")
    assert first_lines in Path("report/report.md").read_text()


def test_an_audit_has_its_own_row_in_a_history_and_another_check_is_another_failure(audit, make_result, night):
    night(make_result(), audit("padding"))
    history = night(audit("layout"))["history"]
    assert [(case["case"], case["state"], case["fails_differently"]) for case in history["cases"]] == [
        ("tiny.audit", "still failing", True),
        ("tiny", "missing", False),
    ]
