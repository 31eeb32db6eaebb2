"""Faults seeded on the real stacks: one run names them all. benchmarks/faults has the full table."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.stack

# No two of these are in one module.
INDEPENDENT = (
    "router_bias_in_bf16",
    "latent_norm_epsilon",
    "indexer_without_relu",
    "attention_rope_pairs",
    "one_part_in_a_million",
    "shared_expert_halved",
    "indexer_rope_pairs",
    "one_element",
    "weights_include_bias",
    "wrong_layers_choice",
    "weights_not_normalised",
    "one_expert_without_weight",
    "mtp_inputs_swapped",
    "mean_of_means",
    "mtp_divisor",
    "coupled_decay",
)
WITHOUT_A_LINE = ("router_bias_in_bf16", "weights_not_normalised")
PARALLEL = ("norm_gradient_unsummed", "latent_gradients_unsummed")


def _diagnose(benchmark, tmp_path_factory, names, **changes):
    catalogue, scoring = benchmark
    faults = [catalogue.BY_NAME[name]._replace(**changes) for name in names]
    result = scoring.run(faults, tmp_path_factory.mktemp("faults") / "run")
    assert result["verdict"] == "diverged", result.get("error")
    return result


@pytest.fixture(scope="module")
def many(benchmark, tmp_path_factory):
    return _diagnose(benchmark, tmp_path_factory, INDEPENDENT)


@pytest.fixture(scope="module")
def parallel(benchmark, tmp_path_factory):
    """Paddle under TP2+SP against one Torch process, which also has ms-swift's fused cross-entropy."""
    catalogue, _ = benchmark
    sets = (*catalogue.BY_NAME["another_layout"].sets, *catalogue.BY_NAME["fused_cross_entropy"].sets)
    return _diagnose(benchmark, tmp_path_factory, PARALLEL, case="glm52", sets=sets)


def _findings(benchmark, result, name):
    """The fault's own findings, once they are known to be in the right place and of the right cause."""
    catalogue, scoring = benchmark
    fault = catalogue.BY_NAME[name]
    findings = [finding for finding in result["findings"] if scoring.belongs(finding, fault)]
    assert scoring.mark(fault, findings) == (True, True, "right" if fault.cause else "unknown"), findings
    return findings


@pytest.mark.parametrize("name", INDEPENDENT)
def test_each_fault_is_located_and_explained(benchmark, many, name):
    assert len(_findings(benchmark, many, name)) == 1


@pytest.mark.parametrize("name", [name for name in INDEPENDENT if name not in WITHOUT_A_LINE])
def test_each_faults_line_is_among_the_first_three_places(benchmark, many, name):
    catalogue, scoring = benchmark
    assert scoring.rank_of_line(catalogue.BY_NAME[name], many["findings"])


def test_every_finding_has_its_class_and_no_place_is_in_a_framework_or_the_capture(many):
    for finding in many["findings"]:
        assert all(Path(finding["classes"][side]["file"]).is_file() for side in ("torch", "paddle"))
        for place in (place for places in finding["source"].values() for place in places):
            assert not re.search(r"site-packages/(torch|paddle)/|alignment/(capture|worker)/", place["file"])
            assert place["code"].startswith(Path(place["file"]).read_text().split("\n")[place["line"] - 1].strip())


def test_nothing_downstream_is_called_a_fault(many):
    assert len(many["findings"]) == len(INDEPENDENT)


@pytest.mark.parametrize("name", PARALLEL)
def test_an_unsummed_gradient_is_named_although_the_loss_matches(benchmark, parallel, name):
    assert all(finding["sides_at_fault"] == ["paddle"] for finding in _findings(benchmark, parallel, name))
    torch, paddle = (side["losses"]["1"] for side in parallel["sides"].values())
    assert paddle == pytest.approx(torch, rel=1e-12)
    assert {finding["phase"] for finding in parallel["findings"]} == {"backward"}


def test_fused_cross_entropy_is_called_a_narrower_dtype(benchmark, parallel):
    findings = _findings(benchmark, parallel, "fused_cross_entropy")
    assert [(each["name"], each["sides_at_fault"]) for each in findings] == [
        ("loss", ["torch"]),
        ("mtp_loss", ["torch"]),
    ]
    place = findings[0]["source"]["torch"][0]  # in a custom backward
    assert Path(place["file"]).name == "fused_cross_entropy.py" and "bfloat16" in place["code"]
