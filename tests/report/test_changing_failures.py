"""A history shows each different failure of a case, the latest first."""

import json
import shutil
from pathlib import Path

import pytest

from alignment.report.history import Entry
from alignment.report.runs import Run
from alignment.result import Place, Side


def both_formats(read_page):
    return read_page(Path("report/report.html")).text, Path("report/report.md").read_text()


def stretches(data):
    return [(each["first_night"], each["last_night"]) for each in data["history"]["regressions"][0]["failures"]]


@pytest.fixture
def failing(make_result):
    """A crash with this message, or a divergence whose finding has these fields."""

    def failing(how, **fields):
        if isinstance(how, str):
            return make_result("error", error=how, **fields)
        result = make_result("diverged", **fields)
        result.findings[0] = result.findings[0].model_copy(update=how)
        return result

    return failing


def at(code, line=1):
    return {"source": {"paddle": [Place(file="mlp.py", line=line, op="mul", code=code)]}}


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("side paddle: out of memory", "side paddle: no module named fleet", "no module named fleet"),
        ("rank 0 exited with status 137", "rank 0 exited with status 139", "status 139"),
        ("out of memory", {}, "norm epsilon differs"),
        ({}, {"name": "second.module"}, "second.module"),
        ({}, {"cause": "gelu for silu"}, "gelu for silu"),
        ({"cause": "is 2 times torch"}, {"cause": "is 3 times torch"}, "3 times"),
        ({}, {"phase": "backward"}, "backward"),
        ({}, {"baseline": {"torch": "moved", "paddle": "matches"}}, "moved"),
        (at("x * scale"), at("x * gain"), "x * gain"),
    ],
)
def test_a_different_failure_comes_first_with_its_own_command(failing, night, read_page, first, second, words):
    night(failing(first, rerun="align run tiny --set old=1"))
    data = night(failing(second, rerun="align run tiny --set new=1"), alone=True)
    assert stretches(data) == [("n1", "n1"), ("n2", "n2")]
    assert data["history"]["cases"][0]["fails_differently"]
    for text in both_formats(read_page):
        assert "different failure" in text
        expected = ["a different one, on n2", words, "--set new=1", "An earlier failure, on n1", "--set old=1"]
        places = [text.index(each, text.index(expected[0])) for each in expected]
        assert places == sorted(places)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("01:02:03.4 pid 17 died at 0x7f01\n log: /a/1/x.log", "11:12:13.5 pid 9 died at 0x7fff\n log: /b/2/x.log"),
        ({"cause": "unknown; 6.317469513 on left"}, {"cause": "unknown; 6.317469588 on left", "rel_l2": 4.1e-6}),
        (at("x * scale"), at("x * scale", line=20)),
    ],
)
def test_the_same_failure_is_shown_once_with_its_latest_command(failing, night, read_page, first, second):
    night(failing(first, rerun="align run tiny --platform=old"))
    data = night(failing(second, rerun="align run tiny --platform=new"), alone=True)
    assert stretches(data) == [("n1", "n2")]
    for text in both_formats(read_page):
        assert "--platform=new" in text and "--platform=old" not in text and "different" not in text


def test_a_failure_between_two_like_ones_is_shown_with_what_changed_before_it(failing, night, read_page):
    for how, version in (({}, "3.1"), ({"cause": "gelu for silu"}, "3.2"), ({}, "3.3"), ({}, "3.3")):
        data = night(failing(how, paddle=version))
    assert stretches(data) == [("n1", "n1"), ("n2", "n2"), ("n3", "n4")]
    assert not data["history"]["cases"][0]["fails_differently"]
    changes = [each["changes"] for each in data["history"]["regressions"][0]["failures"]]
    assert [[change["after"] for change in each] for each in changes] == [[], ["3.2"], ["3.3"]]
    assert all("gelu for silu" in text for text in both_formats(read_page))


def test_a_new_finding_behind_many_old_ones_is_put_first(failing, night, read_page):
    findings = [failing({"name": f"module{number}."}).findings[0] for number in range(25)]
    night(failing({}, findings=findings[:-1]))
    night(failing({}, findings=findings))
    page, markdown = both_formats(read_page)
    assert page.index("newstep 1") < page.index("module24.") < page.index("module0.")
    assert markdown.index("New: **`module24.`") < markdown.index("module0.")


def test_a_night_of_the_first_release_kept_ten_findings_and_is_the_same_failure(failing, night):
    findings = [failing({"name": f"module{number}"}).findings[0] for number in range(12)]
    night(failing({}, findings=findings))
    stored = json.loads((path := Path("history/night-00001.json")).read_text())
    del stored["runs"][0]["finding_count"], stored["runs"][0]["findings"][10:]
    path.write_text(json.dumps(stored))
    assert stretches(night(failing({}, findings=findings))) == [("n1", "n2")]


def test_a_second_failing_run_of_a_night_is_shown_too(failing, night, read_page):
    night(failing({}), failing({"cause": "gelu for silu"}, rerun="align run tiny --set x=1"), failing("no memory"))
    night(failing({}), failing({"cause": "relu for silu"}, rerun="align run tiny --set x=1"))
    assert all("relu for silu" in text and "norm epsilon" in text for text in both_formats(read_page))


@pytest.mark.parametrize(("more", "changed"), [({"cp": 1, "sharded_optimizer": False}, False), ({"cp": 2}, True)])
def test_a_kind_of_parallelism_that_an_older_night_does_not_list_was_not_in_use(make_result, night, more, changed):
    night(make_result(sides={"torch": Side(parallel={"tp": 2, "sp": False})}))
    data = night(make_result("diverged", sides={"torch": Side(parallel={"tp": 2, "sp": False} | more)}))
    assert [each["name"] for each in data["history"]["regressions"][0]["changes"]] == ["torch/parallel"] * changed


@pytest.mark.parametrize(
    ("gone", "whole"), [((), True), (("report",), True), (("runs",), True), (("runs", "report"), False)]
)
def test_every_cell_links_to_its_run_when_a_history_is_rendered_again(
    make_result, night, report, read_page, gone, whole
):
    for verdict in ("rounding", "diverged", "error"):
        night(make_result(verdict))
    for folder in gone:
        shutil.rmtree(folder)
    report("history")
    pages = [
        read_page(Path("report", cell["href"])) for cell in read_page(Path("report/report.html")).find("a", "cell")
    ]
    assert [page.tone for page in pages] == ["passed", "failed", "error"]
    assert "norm epsilon differs" in pages[1].text and ("Error by module" in pages[1].text) == whole
    assert all(page.find("a")[0]["href"] == "../report.html" for page in pages)


def test_an_id_that_is_a_path_is_refused(make_result):
    with pytest.raises(ValueError, match="id"):
        Entry.of(Run(Path(), make_result(), "../elsewhere"))
