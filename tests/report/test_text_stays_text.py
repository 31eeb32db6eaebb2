import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from alignment.report.markdown import code, text
from alignment.result import Check, Excerpt, GateState, ModuleClass, Place, Side, Source

ODD = "=1+1</script><script>x()</script><!-- \"' <img src=x> [link](x) **bold** `tick` a|b\n# title ``` &amp;"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture
def odd_result(make_result):
    def make(verdict, value=ODD):
        result = make_result(verdict, ODD, module=ODD, notes=[ODD], untested=[ODD], precision=ODD, rerun=ODD)
        result.checks = [Check(name=ODD, passed=True, detail=ODD)]
        result.gate_state = GateState(blockers=[ODD], sources={ODD: Source(version=value, wheel_sha256=ODD)})
        result.sides[ODD] = Side(backend=ODD, losses={1: 1.0}, info={ODD: [ODD]}, environment={ODD: value}, trace=ODD)
        result.cwd, result.native_names = ODD, {ODD: [ODD]}
        result.error = result.error and ODD
        for finding in result.findings:
            finding.cause = finding.tensor = finding.kind = finding.heat_map.rows = finding.native[ODD] = ODD
            finding.source = {ODD: [place := Place(file=ODD, line=2, op=ODD, code=ODD)]}
            finding.last_shared, finding.source_note = {ODD: place}, ODD
            finding.excerpts = {ODD: [Excerpt(file=ODD, first_line=1, lines=[ODD, ODD])]}
            finding.classes = {ODD: ModuleClass(name=ODD, file=ODD, line=1)}
        return result

    return make


@pytest.mark.parametrize("verdict", ["diverged", "error"])
@pytest.mark.parametrize("kind", ["run", "folder", "history"])
def test_odd_names_stay_text_in_every_format(odd_result, save, report, read_page, kind, verdict):
    if kind == "history":
        report(save(odd_result("rounding", "before"), "odd"), "--history", "history", "--label", ODD)
    directory = save(odd_result(verdict), "odd")
    report(*{"run": [directory], "folder": ["runs"], "history": ["runs", "--history", "history"]}[kind])

    for path in Path("report").rglob("*.html"):
        page = read_page(path)
        assert " ".join(ODD.split()) in page.text
        assert not page.find("img")
        assert len(page.find("script")) in (1, 3)
        assert len(page.scripts) == 1 or ODD in page.table["texts"]

    html = MARKDOWN.render(Path("report/report.md").read_text())
    assert "[link](x) **bold** `tick` a|b" in html
    assert not any(tag in html for tag in ("<script", "<img", "<a ", "<!--", "<h1", "<strong>bold"))

    with Path("report/report.csv").open(newline="") as file:
        header, *lines = csv.reader(file)
    cells = [cell for line in lines for cell in line]
    assert all(len(line) == len(header) for line in lines)
    assert not any(cell.startswith("=") for cell in cells)
    assert f"'{ODD}" in cells or (kind, verdict) == ("run", "error")


@pytest.mark.parametrize("name", ["=A1", "+A1", "-A1", "@SUM(A1)", "\t=A1", " =A1"])
def test_no_csv_cell_starts_like_a_formula(make_result, save, report, name):
    report(save(make_result(module=name)))
    with Path("report/report.csv").open(newline="") as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["name"], float(last["rel_l2"])) == (f"'{name}", 1e-15)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ab1 .)\n\\`*_[]()<>|~&#!-+=:;@$/", min_size=1).filter(str.strip), st.sampled_from([text, code]))
def test_markdown_renders_any_text_as_itself(value, escape):
    for frame in ("{}", "- {}", "| {} | b |\n| - | - |"):
        tokens = MARKDOWN.parse(frame.format(escape(value)))
        assert [token.type for token in tokens] == [token.type for token in MARKDOWN.parse(frame.format("a"))]
        parts = next(token for token in tokens if token.type == "inline").children
        assert {part.type for part in parts} <= {"text", "code_inline"}
        assert "".join(part.content for part in parts).split() == value.split()
