import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.compare.diff import diff_dumps
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.report import plots, run_page, terminal
from alignment.report.heat import draw_heat
from alignment.result import Bits, Check, GateState, HeatMap, Result, Row, Side, Source


@pytest.fixture
def render(tmp_path, read_page):
    def render(result):
        run_page.write_run_report(result, tmp_path, tmp_path / "page.html")
        return read_page(tmp_path / "page.html")

    return render


def test_a_failure_opens_with_its_verdict_and_finding(make_result, render):
    result = make_result("diverged", untested=["the indexer kept every token"])
    result.findings[0].bits = Bits(elements=3, of=2048, max_ulps=2, nearer_truth="torch")
    page = render(result)
    expected = [
        "Diverged tiny 1 origin; 1 of 3 tensors differs.",
        "paddle moved",
        "norm epsilon differs",
        "decoder.layers.1.q_norm matches the baseline",
        "4e-06 from identical inputs (limit 1e-10)",
        "3 of 2,048 elements unequal, by at most 2 ULP; torch is nearer",
        "token (2)",
        "origin: a module whose results differ",
        "moved: this side no longer matches the baseline",
        "What to do next To run it again: align run tinyCopy",
        "the indexer kept every token",
        "Error by module",
        "Absolute difference of the losses",
        "Source check probe",
        "a" * 40,
    ]
    places = [page.text.index(text) for text in expected]
    assert places == sorted(places)
    assert page.tone == "failed"
    assert page.find("a", "flag") == [{"class": "flag", "href": "#finding-1"}]


@pytest.mark.parametrize(
    ("fields", "tone", "words"),
    [
        ({"verdict": "rounding"}, "passed", "Aligned"),
        ({"verdict": "bitwise", "gate": "bitwise"}, "passed", "Bitwise equal"),
        ({"verdict": "rounding", "gate": "bitwise"}, "failed", "Not bitwise"),
        ({"verdict": "bitwise", "compared": 0}, "error", "could not be compared"),
        ({"verdict": "error"}, "error", "paddle crashed"),
        ({"verdict": "diverged", "findings": [], "checks": [Check(name="x", passed=False)]}, "failed", "Check failed"),
    ],
)
def test_only_a_pass_is_green(make_result, render, fields, tone, words):
    page = render(make_result(**fields))
    assert page.tone == tone
    assert words in page.text


def test_the_command_follows_the_first_finding_and_can_be_reached_by_keyboard(make_result, render):
    findings = [make_result("diverged", module=name).findings[0] for name in ("norm", "gate", "head")]
    page = render(make_result("diverged", findings=findings, cwd="/work"))
    assert page.text.index("To run it again, in /work") < page.text.index("The other findings")
    assert page.find("pre", "rerun")[0]["tabindex"] == "0"
    assert [link["href"] for link in page.find("a")[:3]] == ["#next-steps", "#finding-1", "#finding-2"]


def test_an_error_that_is_also_a_failed_check_is_said_once(make_result, save, report, read_page):
    check = Check(name="matches_baseline", passed=False, detail="no baseline")
    result = make_result("error", error=check.detail, checks=[check])
    assert report(save(result))["runs"][0]["summary"] == "no baseline"
    assert "Check failed" not in read_page(Path("report/report.html")).text
    assert terminal.render(result).count("no baseline") == 1


def test_terms_are_explained_where_they_stand(make_result, render):
    accepted = [make_result("diverged").findings[0].model_copy(update={"accepted": "on purpose"})]
    text = render(make_result(precision="lifted", accepted=accepted, gate_state=GateState(blockers=["dirty"]))).text
    assert "lifted (float32 code run in float64)" in text
    assert "probe (it is not proven that" in text
    assert "Accepted differences the case allows them" in text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (Source(version="1.0", imported_from="site"), None),
        (Source(wheel_sha256="f0"), None),
        (Source(requested_commit="a1", wheel_sha256="f0"), "(not known to be built from that commit)"),
        (Source(requested_commit="a1", wheel_sha256="f0", pairing="proven"), "(built from that commit)"),
    ],
)
def test_a_source_is_in_doubt_only_if_it_has_both_a_commit_and_a_wheel(make_result, render, source, words):
    text = render(make_result(gate_state=GateState(state="accepted", sources={"torch/torch": source}))).text
    assert "Exactly the pinned and released sources ran" in text and "unproven" not in text
    assert words in text if words else "built from" not in text


def test_a_finding_may_be_about_other_runs_than_the_two_sides(make_result, render):
    result = make_result("diverged")
    result.findings[0].native, result.findings[0].baseline = {"torch": "norm_a", "torch.padded": "norm_b"}, {}
    assert "torch norm_a torch.padded norm_b" in render(result).text


@pytest.mark.parametrize("error", [1.4501e-6, 1.44999e-6, 0.125, 9.96e-7])
def test_the_table_rounds_as_the_finding_does(make_result, render, error):
    result = make_result("diverged", rows=[Row(Key(1, 0, "output", "norm"), "diverged", error, error, 1e-10)])
    result.findings[0].rel_l2 = error
    page = render(result)
    assert f"relative L2 {page.table['texts'][page.table['rows'][0][6]]} from identical inputs" in page.text


def test_the_table_has_the_frameworks_own_name_of_every_tensor(cli, tmp_path, read_page):
    key = Key(1, 0, "output", "model.norm")
    a, b = (Dump(tmp_path, {key: Tensor.of(key, np.ones(3), native=name)}) for name in ("decoder.final", key.name))
    diff_dumps(a, b).save(tmp_path / "run")
    assert cli("report", tmp_path / "run", "--out", tmp_path).status == 0
    table = read_page(tmp_path / "report.html").table
    assert [table["texts"][place] for place in table["rows"][0][3:5]] == ["model.norm", "decoder.final"]


def test_no_chart_is_scaled_with_its_text(make_result, render):
    charts = render(make_result("diverged")).find("svg", "plot")
    assert charts and not any("viewbox" in chart for chart in charts)


def test_one_fault_in_many_layers_is_folded_and_each_keeps_its_heat_map(make_result, render):
    names = ["layers.0.norm", "layers.0.gate", "layers.1.norm", "layers.2.norm"]
    findings = [make_result("diverged", module=name).findings[0] for name in names]
    page = render(make_result("diverged", findings=findings))
    assert [card["id"] for card in page.find("article")] == [f"finding-{number}" for number in (1, 3, 4, 2)]
    assert "4 origins" in page.text
    assert "2 more like it" in page.text
    assert len(page.find("figure", "heat")) == 4


def test_a_result_with_nothing_in_it_draws_nothing(render):
    page = render(Result(verdict="error", error="no such dump"))
    assert "no such dump" in page.text
    assert not page.find("svg")
    assert not page.find("table")


def test_the_page_refers_to_nothing_outside_itself(make_result, render):
    page = render(make_result("diverged"))
    targets = [at[name] for _, at in page.elements for name in ("href", "src") if name in at]
    assert targets
    assert all(target.startswith(("#", "data:")) for target in targets)
    assert any(at.get("content", "").startswith("default-src 'none'") for at in page.find("meta"))


def test_errors_lie_on_the_right_side_of_their_bound(make_result):
    result = make_result("diverged")
    result.rows += [
        Row(Key(1, 0, "output", "nan"), "diverged", math.nan, math.nan, 1e-10),
        Row(Key(1, 0, "output", "shape"), "diverged", limit=1e-10, problem="shape"),
        Row(Key(2, 0, "output", "embed"), "diverged", 1.0, 1.0, 1e-10),
    ]
    plot = plots.module_errors(result)
    equal, rounding, diverged, nan, shape = (dot.y for dot in plot.dots)
    bound = float(plot.lines[0].path.split()[-1])
    lanes = {tick.label: tick.at for tick in plot.y_ticks}
    assert lanes["0"] == equal > rounding > bound > diverged > nan == shape == lanes["NaN, inf"]
    assert [band.label for band in plot.bands] == ["load", "forward"]


def test_nothing_red_comes_before_the_origin(make_result):
    result = make_result("diverged")
    result.rows.insert(1, Row(Key(1, 0, "input", "block"), "bitwise"))
    result.rows.append(Row(Key(1, 0, "output", "block"), "diverged", 1.0, 1.0, 1e-10))
    plot = plots.module_errors(result)
    assert min(dot.x for dot in plot.dots if dot.style == "diverged") == plot.flags[0].x


def test_a_nan_loss_has_a_lane_of_its_own_and_breaks_the_curve():
    plot = plots.loss_curves(Result(verdict="diverged", sides={"a": Side(losses={1: 2, 2: math.nan, 3: 1})}))
    first, nan, _ = plot.dots
    assert (nan.y, "NaN, inf") in plot.y_ticks
    assert nan.y < first.y
    assert len(plot.lines) == 2


def test_one_bad_tensor_among_many_survives_thinning(make_result, render, monkeypatch):
    rows = [Row(Key(1, 0, "output", f"m{n}"), "rounding", 1e-3, 1e-3, 1e-2) for n in range(5000)]
    rows[4321] = Row(Key(1, 0, "output", "culprit"), "diverged", 1e-9, 1e-9, 1e-10)
    monkeypatch.setattr(run_page, "MAX_TABLE_ROWS", 100)
    page = render(make_result("diverged", rows=rows))
    assert len(page.find("circle", "diverged")) == 1
    assert len(page.find("circle", "rounding")) <= plots.MAX_DOTS
    assert page.table["texts"][page.table["rows"][-1][3]] == "culprit"
    assert "100 rows of 5,000 rows" in page.text


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.floats(), st.floats(), st.floats(min_value=0)), min_size=1, max_size=25))
def test_any_numbers_stay_inside_the_drawing(numbers):
    rows = [Row(Key(n, 0, "output", f"m{n}"), "rounding", abs(a), abs(b), c) for n, (a, b, c) in enumerate(numbers, 1)]
    sides = {name: Side(losses={n: pair[k] for n, pair in enumerate(numbers, 1)}) for k, name in enumerate("ab")}
    result = Result(verdict="rounding", rows=rows, sides=sides)
    for draw in (plots.module_errors, plots.step_errors, plots.loss_curves, plots.loss_difference):
        if plot := draw(result):
            assert all(0 <= dot.x <= plots.WIDTH and 0 <= dot.y <= plot.height for dot in plot.dots)
            assert all(0 <= tick.at <= plot.height for tick in plot.y_ticks)
            assert not any("n" in line.path for line in plot.lines)


def test_heat_map_shades_zero_small_large_and_nan_apart():
    cells = [[0, 1e-9, 1e-3], [1e-3, 1e-3, math.nan]]
    heat = draw_heat(HeatMap(rows="token", columns="channel", extent=(2, 3), cells=cells))
    assert {area.style: area.path for area in heat.areas} == {
        "heat0": "M0 0h1v1h-1z",
        "heat1": "M1 0h1v1h-1z",
        "heat8": "M2 0h1v1h-1zM0 1h2v1h-2z",
        "heat-nan": "M2 1h1v1h-1z",
    }


def test_timeline_shows_the_last_step_with_a_lane_for_each_rank(make_result, render, tmp_path):
    events = [
        {
            "ph": "X",
            "name": name,
            "pid": rank,
            "ts": step * 9e3 + at,
            "dur": 1e3,
            "args": {"step": step, "microbatch": 0},
        }
        for step in (1, 2)
        for name, rank, at in (("forward", 0, 0), ("forward", 1, 1e3), ("backward", 1, 2e3))
    ]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [{"ph": "M"}, *events]}))
    page = render(make_result(sides={"torch": Side(trace="trace.json")}))
    bars = page.find("rect", "bar")
    assert [bar["class"] for bar in bars] == ["bar forward", "bar forward", "bar backward"]
    first, second = ({name: float(bar[name].removesuffix("%")) for name in ("x", "width")} for bar in bars[:2])
    assert second["x"] == pytest.approx(first["x"] + first["width"])
    assert "torch step 2" in page.text
    assert "rank 1" in page.text


@pytest.mark.parametrize("content", [None, "{", "[]", "3", '[{"ph": "X", "ts": NaN, "dur": 1}]'])
def test_a_bad_trace_is_named_and_the_page_is_still_written(make_result, render, tmp_path, content):
    if content:
        (tmp_path / "trace.json").write_text(content)
    page = render(make_result(sides={"torch": Side(trace="trace.json")}))
    assert "The trace cannot be drawn" in page.text
    assert "trace.json" in page.text
