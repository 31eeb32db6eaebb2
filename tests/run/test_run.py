import json
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

pytestmark = pytest.mark.stack

NORM, PROJECTION = "model.layers.0.self_attn.q_a_layernorm", "model.layers.1.self_attn.o_proj"


def scale(module, factor, first_call=0):
    return f"""
        import itertools
        calls = itertools.count()
        layer = dict(model.named_sublayers())["{module}"]
        layer.register_forward_post_hook(lambda _, __, out: out * {factor} if next(calls) >= {first_call} else out)
    """


def places(result):
    return [(f["step"], f["phase"], f["name"], f["sides_at_fault"]) for f in result["findings"]]


def add_to_case(project, text):
    with (project / "configs/small.yaml").open("a") as file:
        file.write(text)


def test_an_unchanged_case_passes_reuses_its_dumps_and_says_so(project, cli):
    done = cli("run", "small", "--json", "--gate", "bitwise")
    result = done.json
    assert (done.status, result["verdict"], result["findings"]) == (0, "bitwise", [])
    assert [check["name"] for check in result["checks"] if check["passed"]] == ["sides_agree", "matches_baseline"]
    assert all(side["reused"] for side in result["sides"].values()) and any("reused" in n for n in result["notes"])
    assert "MTP was off" in result["untested"]
    losses = json.loads((project / "runs/small/latest/left/loss.json").read_text())
    assert losses["steps"] == list(range(1, 8)) and (project / "runs/small/latest/report.html").exists()
    assert all(side["reused"] for side in cli("run", "small", "--json").json["sides"].values())


def test_a_rerun_into_the_same_folder_reuses_the_dump_that_it_set_aside(project, cli):
    again = [
        "run",
        "small",
        "--json",
        "--no-baseline",
        "--out",
        "here",
        "--set",
        "train.steps=1",
        "--set",
        "data.seed=7",
    ]
    reused = [[side["reused"] for side in cli(*again).json["sides"].values()] for _ in range(3)]
    assert reused == [[False, False], [True, True], [True, True]]


def test_faults_on_both_sides_are_each_named_with_the_side_that_moved(project, cli, patch):
    done = cli("run", "small", "--json", *patch(scale(NORM, 1 + 1e-6), "right"), *patch(scale(PROJECTION, 2), "left"))
    assert (done.status, done.json["verdict"]) == (1, "diverged")
    assert places(done.json) == [(1, "forward", NORM, ["right"]), (1, "forward", PROJECTION, ["left"])]


def test_a_fault_that_both_sides_share_is_caught_by_the_baseline(project, cli, patch):
    done = cli("run", "small", "--json", "--set", "train.steps=1", *patch(scale(NORM, 1 + 1e-6), "left", "right"))
    assert (done.status, places(done.json)) == (1, [(1, "forward", NORM, ["left", "right"])])


def test_a_fault_in_a_step_that_was_not_captured_is_hunted_down(project, cli, patch):
    done = cli("run", "small", "--json", *patch(scale(PROJECTION, 1.001, first_call=8), "right"))
    assert (done.status, places(done.json)) == (1, [(5, "forward", PROJECTION, ["right"])])


def test_unequal_padding_is_a_load_finding_and_hides_no_other_fault(project, cli, patch):
    sets = ["--set", "train.steps=1", "--set", "sides.right.train.pad_multiple=4"]
    padding, other = cli("run", "small", "--json", *sets, *patch(scale(NORM, 2), "right")).json["findings"]
    assert padding["phase"] == "load" and "13" in padding["cause"] and "16" in padding["cause"]
    assert other["name"] == NORM


def test_a_known_divergence_passes_until_it_stops_occurring(project, cli, patch):
    common = ["run", "small", "--json", "--no-baseline", "--set", "train.steps=1"]
    printed = cli(*common[:2], *common[3:], *patch(scale(NORM, 2), "right")).out
    assert "align audit small --set train.steps=1 --set sides.right.patch=" in printed and "as float32" not in printed
    entry = printed.partition("add this under `known` in the case file:\n")[2].splitlines()[0]
    add_to_case(project, f"known:\n{entry.replace('WHY', 'upstream bug')}\n")
    done = cli(*common, *patch(scale(NORM, 2), "right"))
    assert (done.status, [f["accepted"] for f in done.json["accepted"]]) == (0, ["upstream bug"])
    done = cli(*common)
    assert (done.status, [f["cause_kind"] for f in done.json["findings"]]) == (1, ["no_longer_occurs"])


def test_a_known_divergence_covers_no_second_fault_in_its_module(project, cli, patch):
    add_to_case(project, f"known: [{{name: {NORM}, phase: forward, cause: epsilon, reason: upstream bug}}]\n")
    common = ["run", "small", "--json", "--no-baseline", "--set", "train.steps=1"]
    epsilon = f"norm = dict(model.named_sublayers())['{NORM}']\nnorm.eps = 1e-6\n"
    done = cli(*common, *patch(epsilon, "right"))
    assert (done.status, done.json["worst_accepted"]["name"]) == (0, NORM)
    assert "right ran align's own reference model and optimizer" in " ".join(done.json["untested"])
    done = cli(*common, *patch(epsilon + "norm.weight.register_hook(lambda grad: grad * 1.01)", "right"))
    assert (done.status, places(done.json)) == (1, [(1, "backward", f"{NORM}.weight", [])])


def test_a_missing_or_stale_baseline_fails_with_the_command_that_fixes_it(project, cli):
    baseline = project / "baselines/small.tsv"
    add_to_case(project, "precision: lifted\n")
    case = project / "configs/small.yaml"
    case.write_text(case.read_text().replace("steps: 7", "steps: 1, lr: 0.5"))
    before = baseline.read_bytes()
    done = cli("run", "small")
    assert done.status == 2 and "stale: the case's recipe changed" in done.err and "align freeze small" in done.err
    assert baseline.read_bytes() == before
    baseline.unlink()
    done = cli("run", "small", "--json")
    assert (done.status, done.json["verdict"]) == (2, "error") and "align freeze small" in done.json["error"]
    assert not baseline.exists()


def test_another_case_is_held_against_no_baseline_and_a_hollow_pass_is_called_so(project, cli):
    sets = ["train.steps=1", "model.index_topk=64", "train.clip_grad=1e9", "train.weight_decay=0"]
    done = cli("run", "small", *(word for each in sets for word in ("--set", each)))
    assert done.status == 0 and "compared only with each other" in done.out
    for warning in ("top-k covers the whole sequence", "clipping never acted", "weight decay was off"):
        assert warning in done.out


def test_freezing_refuses_a_run_that_does_not_pass(project, cli):
    case, before = project / "configs/small.yaml", (project / "baselines/small.tsv").read_bytes()
    case.write_text(case.read_text().replace("right: {", "right: {model: {rms_norm_eps: 1e-6}, "))
    assert cli("freeze", "small").status == 1
    assert (project / "baselines/small.tsv").read_bytes() == before


def test_native_bits_and_full_tensors_can_be_frozen_too(project, cli, patch):
    case = project / "configs/small.yaml"
    case.write_text(case.read_text().replace("steps: 7", "steps: 1") + "precision: float32\n")
    assert cli("freeze", "small", "--native", "--tensors").status == 0
    notes = " ".join(cli("run", "small", "--json").json["notes"])
    assert "left matches its native baseline" in notes and "full tensors" in notes
    done = cli("run", "small", "--json", *patch(scale(NORM, "3 / 3"), "right"))
    assert (done.status, places(done.json)) == (1, [(1, "forward", NORM, ["right"])])
    assert done.json["findings"][0]["cause_kind"] == "native_baseline"
    done = cli("run", "small", "--json", "--gate=bitwise", "--no-baseline", *patch(scale(NORM, "3 / 3"), "right"))
    assert (done.status, done.json["verdict"], [f["name"] for f in done.json["findings"]]) == (1, "rounding", [NORM])
    assert done.json["findings"][0]["bits"]["max_ulps"] <= 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise ValueError('no such layer')", "patch_right.py, line 2: ValueError: no such layer"),
        ("import os; os.abort()", "SIGABRT"),
        ("import os; os._exit(0)", "right"),
    ],
)
def test_a_worker_that_fails_gives_status_2_and_leaves_no_process(project, cli, patch, monkeypatch, body, message):
    monkeypatch.setattr("alignment.launch.parents._pool", None)  # so that the run has parents of its own to stop
    sessions_own = set(psutil.Process().children(recursive=True))
    done = cli("run", "small", "--json", *patch(body, "right"))
    assert (done.status, done.json["verdict"]) == (2, "error") and message in done.json["error"]
    assert set(psutil.Process().children(recursive=True)) <= sessions_own


def test_pytest_runs_a_users_cases_and_one_bad_case_does_not_stop_the_rest(project):
    (project / "configs/a_broken.yaml").write_text("modle: {}\n")
    command = [sys.executable, "-m", "pytest", "-q", "--align-cases", "configs", "--junitxml", "out.xml"]

    def failures(*more):
        subprocess.run([*command, *more], capture_output=True, check=False)
        tests = ElementTree.parse(project / "out.xml").iter("testcase")
        return {(t.get("classname").rpartition(".")[2], t.get("name")): t.findtext("failure") for t in tests}

    first = failures()
    assert "unknown key modle; did you mean 'model'" in first["a_broken", "sides_agree"]
    assert first["small", "sides_agree"] is None and first["small", "matches_baseline"] is None
    assert {case for case, _ in failures("--lf")} == {"a_broken"}
