"""LoRA and frozen parameters, each with both libraries' own implementation."""

from pathlib import Path

import pytest

from alignment.dump.keys import Key
from alignment.dump.reader import open_dump

pytestmark = pytest.mark.stack
SMALL = ("model.num_hidden_layers=2", "data.length=21", "train.steps=2", "prove_determinism=false")


@pytest.fixture
def run(cli, tmp_path):
    def call(case, *overrides):
        sets = (f"--set={each}" for each in (*SMALL, *overrides))
        return cli("run", case, *sets, "--no-baseline", "--json", "--out", tmp_path / "run")

    return call


def changed_parameters(done):
    """For each side of a run that aligns, those that its first step changes."""
    result = done.json
    assert done.status == 0 and result["max_error"] < 1e-10, result["error"] or result["findings"]
    for side in result["sides"].values():
        tensors = open_dump(Path(side["dump"])).tensors
        updates = (key for key in tensors if key[:3] == (1, None, "updated"))
        yield {key.name for key in updates if tensors[key].digest != tensors[key._replace(kind="weight")].digest}


def test_lora_trains_only_its_adapters_and_gives_both_factors_a_gradient(run):
    done = run("glm52", "train.lora={}", "train.aux_loss_weight=1e-3")
    for changed in changed_parameters(done):
        assert all(".lora_" in name for name in changed)
        for module in ("0.self_attn.o_proj", "0.mlp.down_proj", "1.mlp.experts.3.down_proj", "2.self_attn.o_proj"):
            assert {f"model.layers.{module}.lora_{factor}.weight" for factor in "AB"} <= changed
    tensors = open_dump(Path(done.json["sides"]["torch"]["dump"])).tensors
    assert tensors[Key(1, None, "grad", "model.layers.0.self_attn.o_proj.lora_A.weight")].read().any()


def test_peft_matches_paddleformers(run):
    for changed in changed_parameters(
        run("glm45_air", "sides.torch.backend=transformers", "train.lora={targets: [o_proj]}")
    ):
        assert changed == {f"model.layers.{n}.self_attn.o_proj.lora_{factor}.weight" for n in (0, 1) for factor in "AB"}


def test_frozen_parameters_stay_as_they_were_and_are_listed_as_untested(run):
    done = run("glm52", 'train.frozen=["model.embed_tokens.*", "*.experts.1.*"]')
    for changed in changed_parameters(done):
        assert not any("embed_tokens" in name or ".experts.1." in name for name in changed)
        assert {"lm_head.weight", "model.layers.1.mlp.experts.2.up_proj.weight"} <= changed
    assert any(gap.startswith("7 parameters are frozen on both sides") for gap in done.json["untested"])


def test_freezing_half_of_a_fused_parameter_is_refused(run):
    done = run("glm52", 'sides.paddle.train.frozen=["*.0.mlp.gate_proj.*"]')
    assert done.status == 2 and "select both or neither" in done.json["error"]
