"""Keys of balancing, LoRA and freezing that cannot act are refused before a framework starts."""

import pytest

from alignment.case.identity import as_written
from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.spec.job import Job, Lora, Parallel, Recipe

DENSE, BIAS = "model.tiny=llama", "train.router_bias_update_rate=1e-3"


@pytest.mark.parametrize(
    ("case", "overrides", "message"),
    [
        ("glm52", ["train.aux_loss_weight=-1"], "train.aux_loss_weight: Input should be greater than or equal to 0"),
        ("glm52", ["train.aux_loss_weight=.nan"], "train.aux_loss_weight"),
        ("glm52", ["train.router_bias_update_rate=fast"], "train.router_bias_update_rate"),
        ("glm52", [DENSE, "train.aux_loss_weight=1e-4"], "the model has no layer with experts"),
        ("glm52", ["model.first_k_dense_replace=5", "train.aux_loss_weight=1e-4"], "has no layer with experts"),
        ("glm52", [DENSE, BIAS], "the model has no router with a selection bias"),
        ("glm52", [BIAS, "train.lora={}"], "LoRA freezes the routers' biases"),
        ("glm45_air", [BIAS], "paddleformers does not support train.router_bias_update_rate, which is for megatron"),
        ("glm45_air", ["sides.paddle.parallel.pp=2"], "backend paddleformers does not support pp"),
        ("glm52", ["sides.paddle.parallel.pp=2", "sides.paddle.optimizer=paddle"], "runs on one rank"),
        ("glm52", ["sides.paddle.parallel.pp=4"], "pipeline stage 1 would start on layer 1"),
        ("glm52", ["sides.torch.parallel.vpp=0"], "parallel.vpp: Input should be greater than 0"),
        ("glm52", ["train.frozen=[model.embed_tokens]"], "did you mean 'model.embed_tokens.*'?"),
        ("glm52", ['train.frozen=["*.e_score_correction_bias"]'], "matches no trained tensor"),
        ("glm52", ['train.frozen=["*"]'], "train.frozen leaves nothing to train"),
        ("glm52", ["train.frozen=[3]"], "train.frozen"),
        ("glm52", ['train.frozen=["lm_head.*"]', "train.lora={}"], "LoRA freezes all of the checkpoint's tensors"),
        ("glm52", ["train.lora={rnak: 2}"], "unknown key train.lora.rnak"),
        ("glm52", ["train.lora={rank: 0}"], "train.lora.rank: Input should be greater than 0"),
        ("glm52", ["train.lora={targets: []}"], "train.lora.targets is empty"),
        ("glm52", ["train.lora={targets: [down_prj]}"], "no linear layer 'down_prj'; did you mean 'down_proj'"),
        ("glm52", ["train.lora={targets: [input_layernorm]}"], "no linear layer 'input_layernorm'"),
        ("glm52", ["train.lora={targets: [gate]}"], "no linear layer 'gate'"),
        ("glm52_tp2_sp", ["train.lora={}"], "train.lora needs tp: 1 on the backend paddle"),
        ("glm52", ["sides.paddle.train.frozen=[nothing]"], "side paddle cannot run: train.frozen: 'nothing'"),
    ],
)
def test_a_key_that_cannot_act_is_refused_with_its_cause(cli, tmp_path, case, overrides, message):
    done = cli("run", case, "--out", tmp_path / "run", *(f"--set={each}" for each in overrides))
    assert done.status == 2
    assert message in " ".join((done.out + done.err).split())


@pytest.mark.parametrize("override", ["train.aux_loss_weight=1e-4", BIAS, "train.lora={}", "train.frozen=[lm_head.*]"])
def test_each_key_makes_another_case_than_the_baselines(override):
    assert as_written(make_plan(load_case("glm52", [override]))).changed == ["recipe"]


def test_adapters_and_patterns_reach_a_worker_unchanged(tmp_path):
    recipe = Recipe(lora=Lora(2, 3.0, ("q_proj",)), frozen=("lm_head.*",))
    job = Job(out="dump", backend="paddle", dtype="float32", device="cpu", recipe=recipe, parallel=Parallel())
    (tmp_path / "job.json").write_text(job.to_file())
    assert Job.load(tmp_path / "job.json").recipe == recipe
