"""The audit of a side with seeded faults, which has no second implementation to be compared with."""

import contextlib
import io
import json
from pathlib import Path

import pytest

from alignment.cli.main import main

pytestmark = pytest.mark.stack

FAULTS = Path(__file__).with_name("faults.py")
CASE = f"""\
model: {{tiny: glm4_moe, num_hidden_layers: 2, first_k_dense_replace: 1}}
data: {{length: 13}}
sides:
  clean: {{backend: paddle}}
  faulty: {{backend: paddle, patch: {FAULTS}}}
"""
CHECKS = ["--check", "gradients", "--check", "other_rows"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    (folder / "small.yaml").write_text(CASE)
    with pytest.MonkeyPatch.context() as context:
        context.chdir(folder)
        context.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def result(folder):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["audit", "small.yaml", *CHECKS, "--json"]) == 1
    return json.loads(out.getvalue())


def test_only_the_faulty_side_fails(result):
    assert {check["name"]: check["passed"] for check in result["checks"]} == {
        "clean.gradients": True,
        "clean.other_rows": True,
        "faulty.gradients": False,
        "faulty.other_rows": False,
    }
    assert [finding["sides_at_fault"] for finding in result["findings"]] == [["faulty"]] * 3


@pytest.mark.parametrize(
    ("module", "check", "cause", "code"),
    [
        ("model.layers.0.mlp", "gradients", "gradient", "grad * 0.5"),
        ("model.layers.1.mlp", "gradients", "detach", "x.detach()"),
        ("model.layers.1.input_layernorm", "other_rows", "leak", "x.mean(axis=0"),
    ],
)
def test_each_fault_ends_at_its_line(result, module, check, cause, code):
    (finding,) = (each for each in result["findings"] if each["name"] == module)
    assert (finding["audit"], finding["cause_kind"]) == (check, cause)
    assert code in finding["source"]["faulty"][0]["code"]


def test_a_known_entry_covers_its_own_finding_and_must_still_occur(result, cli):
    def audit(*modules):
        known = [{"name": name, "audit": "other_rows", "reason": "meant"} for name in modules]
        return cli("audit", "small.yaml", "--check", "other_rows", "--set", f"known={json.dumps(known)}", "--json")

    covered = audit("model.layers.1.input_layernorm")
    assert (covered.status, [each["accepted"] for each in covered.json["accepted"]]) == (0, ["meant"])
    stale = audit("model.layers.1.input_layernorm", "model.norm")
    assert stale.status == 1
    assert [(each["name"], each["cause_kind"]) for each in stale.json["findings"]] == [
        ("model.norm", "no_longer_occurs")
    ]


def test_a_check_that_was_asked_for_and_cannot_run_is_an_error(result, cli):
    exit_ = cli("audit", "small.yaml", "--side", "clean", "--check", "recompute")
    assert exit_.status == 2 and "recompute did not run on clean" in exit_.out + exit_.err
