"""A difference between two trainers is one finding, whatever follows from it, and hides no other."""

from pathlib import Path

import numpy as np
import pytest

from alignment.compare.parameters import proven_absent
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor

EMBED, ROUTER = "model.embed", "model.layers.1.gate"
MEANS, AVERAGING = {"by_tokens": False}, {"name": "loss", "cause": "averaging"}
PADDLES_CLIP = {"clip": lambda norm: 0.1 / max(norm, 0.1)}
CLIPPING = {"name": "optimizer", "phase": "update", "cause": "clipping", "bound": 1e-6}


def times(factor, kind, name):
    return {"change": lambda key: factor if key[2:] == (kind, name) else 1.0}


def named(result):
    return [(each.phase, each.name, each.cause_kind) for each in result.findings]


def only(result):
    assert result.exit_status == 1 and len(result.findings) == 1, named(result)
    return result.findings[0]


def test_a_parameter_frozen_on_both_sides_passes_and_is_listed(sides):
    result = sides({"frozen": [EMBED, ROUTER]}, {"frozen": [EMBED, ROUTER]}).diff()
    assert result.passed and any(gap.startswith("2 parameters are frozen on both sides") for gap in result.untested)


@pytest.mark.parametrize("side", ["torch", "paddle"])
@pytest.mark.parametrize("module", [EMBED, ROUTER])
def test_frozen_on_one_side(compare, side, module):
    found = only(compare(*({"frozen": [module] * (name == side)} for name in ("torch", "paddle"))))
    assert (found.phase, found.name, found.cause) == ("backward", f"{module}.weight", f"frozen on {side}")
    assert found.sides_at_fault == [side]


def test_a_frozen_layer_is_named_as_a_whole(compare):
    found = only(compare({}, {"frozen": ["model.layers.2.up", "model.layers.2.down"]}))
    assert (found.name, found.cause) == ("model.layers.2", "frozen on paddle (2 parameters)")


def test_a_known_frozen_parameter_hides_no_wrong_update(sides):
    known = [{"name": f"{EMBED}.weight", "cause": "frozen"}, {"name": f"{EMBED}.weight", "phase": "update"}]
    assert sides({"frozen": [EMBED]}).run(known).passed
    result = sides({"frozen": [EMBED]}, times(1.01, "updated", f"{ROUTER}.weight")).run(known)
    assert only(result).tensor == f"{ROUTER}.weight"


@pytest.mark.parametrize("side", ["torch", "paddle"])
@pytest.mark.parametrize("layer", ["model.layers.0", "model.layers.2"])
def test_a_missing_layer(compare, side, layer):
    found = only(compare(*({"lacks": layer} if name == side else {} for name in ("torch", "paddle"))))
    assert (found.phase, found.name, found.cause) == ("load", layer, f"{side} has no {layer} (2 parameters)")


def test_what_every_layer_lacks_is_one_finding(compare):
    found = only(compare({}, {"lacks": ".*up"}))
    assert found.cause == "paddle has no model.layers.0.up or model.layers.2.up (2 parameters)"


def test_a_missing_layer_hides_no_fault_in_another_module(sides):
    result = sides({"lacks": "model.layers.2"}, times(1.5, "output", EMBED)).run()
    assert named(result) == [("load", "model.layers.2", "absent"), ("forward", EMBED, "factor")]


@pytest.mark.parametrize(
    ("ours", "theirs", "values", "proven"),
    [
        (["a", "b"], ["a"], False, True),
        (["a", "b"], ["a", "c"], True, True),
        (["a", "b"], ["a", "c"], False, False),
        (["b"], ["c"], True, False),
        (["rank0.a", "rank1.b"], ["rank0.a"], True, False),
    ],
)
def test_names_that_could_not_be_paired_prove_no_missing_parameter(ours, theirs, values, proven):
    def dump(names):
        tensors = {(key := Key(1, None, "weight", name)): Tensor.of(key, np.ones(2)) for name in names}
        for tensor in () if values else tensors.values():
            tensor.pieces[0].storage = None
        return Dump(Path(), tensors, parameters={name: {"role": "trained"} for name in names})

    assert bool(proven_absent(dump(ours), dump(theirs))) == proven


def test_nothing_covers_a_missing_layer(sides):
    known = [{"name": "model.layers.2*", "phase": phase} for phase in ("load", "forward", "backward", "update")]
    result = sides({"lacks": "model.layers.2"}).run(known)
    assert result.findings[0].cause.startswith("torch has no") and not result.passed and not result.accepted


@pytest.mark.parametrize(
    ("torch", "paddle", "cause"),
    [
        ({"aux": 0.001}, {}, "missing on paddle: the objective on torch includes 0.001 times aux_loss"),
        ({}, {"aux": 0.025, "aux_in_each": True}, "on paddle includes 0.025 times aux_loss in each microbatch"),
        ({"aux": 0.001, "reports_aux": False}, {}, "missing on paddle: the objective on torch adds 0.00"),
        ({"aux": 0.001}, {"aux": 0.001, "aux_flows": False}, "paddle computes aux_loss but does not backpropagate it"),
        ({"aux": 0.001}, {"aux": 0.003}, "paddle adds 0.002 times aux_loss more than torch"),
        ({"aux": 0.001}, {"aux": 0.001} | times(0.0, "loss", "aux_loss"), "torch includes 0.001 times aux_loss"),
    ],
)
def test_a_term_of_the_objective(compare, torch, paddle, cause):
    found = only(compare(torch, paddle))
    assert (found.phase, found.name, found.cause_kind) == ("forward", "objective", "term") and cause in found.cause


def test_a_term_hides_no_fault_away_from_the_routers(sides):
    result = sides({"aux": 0.001}, times(2.0, "grad", f"{EMBED}.weight")).run()
    assert named(result) == [("forward", "objective", "term"), ("backward", f"{EMBED}.weight", "factor")]


def test_the_objective_adds_no_finding_to_a_term_that_differs(compare):
    assert only(compare({"aux": 0.001}, {"aux": 0.001} | times(1.5, "loss", "aux_loss"))).name == "aux_loss"


def test_the_objective_adds_no_finding_to_an_earlier_difference(sides):
    found = sides({"aux": 0.001}, times(1.5, "output", EMBED)).diff().findings
    assert found[0].name == EMBED and "objective" not in {each.name for each in found}


def test_the_objective_defeats_no_entry(sides):
    both = sides({"aux": 0.001}, {"aux": 0.001} | times(1.001, "loss", "aux_loss"))
    assert not both.run().passed
    assert (
        both.run(known=[{"name": "aux_loss"}]).passed and both.run(waive=[{"name": "aux_loss", "bound": 0.01}]).passed
    )


def test_the_last_bits_of_the_objective_defeat_no_waiver(sides):
    both = sides({}, {"change": lambda key: 1 + 1e-14 * (key.kind == "loss")})
    assert both.diff(gate="bitwise", waivers={"loss": "why"}).passed and not both.diff(gate="bitwise").passed


@pytest.mark.parametrize("side", ["torch", "paddle"])
def test_a_mean_of_means(compare, side):
    found = only(compare(*(MEANS if name == side else {} for name in ("torch", "paddle"))))
    assert (found.name, found.cause_kind) == ("loss", "averaging")
    assert f"{side} weighs each microbatch equally" in found.cause


def test_shares_that_are_all_doubled_are_a_factor(compare):
    found = only(compare({}, {"scale": 2.0}))
    assert (found.phase, found.name, found.cause_kind) == ("backward", "loss", "factor")


def test_known_averaging_hides_no_wrong_gradient(sides):
    both = sides({}, MEANS)
    assert both.run([AVERAGING]).passed
    assert both.requests[0].reweigh[:2] == ((1, 0, pytest.approx(0.6)), (1, 1, pytest.approx(1.4)))
    wrong = MEANS | times(1 + 1e-6, "grad", f"{ROUTER}.weight")
    assert only(sides({}, wrong).run([AVERAGING])).name == f"{ROUTER}.weight"
    assert not sides({}, wrong | {"obeys": False}).run([AVERAGING]).passed


@pytest.mark.parametrize("total", [1.0, 1.25])
def test_a_share_that_shows_in_the_tokens_gradients_is_not_applied_twice(sides, total):
    evened = {("output_grad", "loss.per_token", micro): total * 0.5 / share for micro, share in enumerate((0.3, 0.7))}
    both = sides(MEANS | {"change": lambda key: evened.get((key.kind, key.name, key.micro), 1.0)})
    assert both.run().findings[0].name == "loss"
    assert [factor for *_, factor in both.requests[0].reweigh] == pytest.approx([1.0] * 6)


def test_equal_shares_are_not_reweighed(sides):
    both = sides({"counts": (5, 5)}, MEANS | {"counts": (5, 5)} | times(2.0, "output", EMBED))
    assert only(both.run()).name == EMBED and both.requests[0].reweigh == ()


def test_the_clip_formula(compare):
    found = only(compare({}, PADDLES_CLIP))
    assert (found.phase, found.name, found.cause_kind) == ("update", "optimizer", "clipping")
    assert "0.1 / (norm + 1e-06) on torch, 0.1 / norm on paddle" in found.cause and "max(norm, c)" in found.cause


@pytest.mark.parametrize("narrow", [False, True])
def test_a_known_clip_formula_covers_nothing_else(sides, narrow):
    paddle = PADDLES_CLIP | {"float32_scalars": narrow}
    assert sides({}, paddle).run([CLIPPING]).passed
    assert not sides({}, paddle | times(1.001, "optimizer", "optimizer.lr")).run([CLIPPING]).passed
    assert not sides({}, paddle | {"clip": lambda norm: 0.11 / max(norm, 0.11)}).run([CLIPPING]).passed


@pytest.mark.parametrize("side", ["torch", "paddle"])
def test_one_side_does_not_clip(compare, side):
    found = only(compare(*({"clip": None} if name == side else {} for name in ("torch", "paddle"))))
    assert found.cause_kind == "clipping" and f"1 (no clipping) on {side}" in found.cause


def test_a_reference_without_all_input_gradients_runs_again_before_isolation(sides):
    both = sides({"info": {"input_grads": "unshared"}}, times(2.0, "output", EMBED))
    assert only(both.run()).name == EMBED
    assert [(each.side, bool(each.against)) for each in both.requests] == [("torch", False), ("paddle", True)]


def test_another_clip_formula_hides_no_wrong_update(compare):
    result = compare({}, PADDLES_CLIP | times(1.01, "updated", f"{ROUTER}.weight"))
    assert [each.kind for each in result.findings] == ["optimizer", "updated"]
    assert result.findings[0].cause_kind == "clipping"
