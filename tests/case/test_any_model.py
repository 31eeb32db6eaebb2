import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from alignment.case import library
from alignment.case.identity import as_written, identity
from alignment.case.load import load_case
from alignment.case.plan import make_plan
from alignment.errors import AlignError
from alignment.spec.model import SPELLINGS, ModelConfig

GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 11, "tie_word_embeddings": True}
NESTED = {
    "model_type": "both",
    "vision_config": {"depth": 9},
    "text_config": {"num_hidden_layers": 3, "moe_num_experts": 4, "vocab_size": 20, "layer_types": ["a", "b", "c"]},
}


def plan(*overrides, case="glm45_air"):
    return make_plan(load_case(case, overrides))


def checkpoint(folder, config, names=("x",)):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.ones((2, 3), np.float32) for name in names}, folder / "model.safetensors")
    return f"model={{path: {folder}}}"


def test_facts_are_read_under_each_spelling_and_unknown_ones_are_none():
    flat, nested = ModelConfig(GPT2), ModelConfig(NESTED)
    assert (flat.layers, flat.heads, flat.kv_heads, flat.head_dim, flat.experts, flat.tied) == (2, 2, 2, 4, 0, True)
    assert (nested.layers, nested.experts, nested.heads, nested.tied) == (3, 4, None, None)
    assert ModelConfig({"num_experts": [4, 8]}).experts is None


@pytest.mark.parametrize(
    ("config", "name", "skipped"),
    [
        (GPT2, "transformer.h.2.ln_1.weight", True),
        (GPT2, "transformer.h.1.ln_1.weight", False),
        (GPT2, "lm_head.weight", True),
        (NESTED, "lm_head.weight", False),
        (NESTED, "model.visual.blocks.0.norm.weight", True),
        (NESTED, "mtp.layers.0.norm.weight", True),
        (NESTED, "model.language_model.layers.2.norm.weight", False),
        ({}, "model.layers.99.norm.weight", False),
    ],
)
def test_which_tensors_training_skips(config, name, skipped):
    assert bool(ModelConfig(config).why_skipped(name)) == skipped


VALUES = st.none() | st.booleans() | st.integers(-1, 4) | st.text(max_size=2) | st.lists(st.integers(), max_size=2)
KEYS = st.sampled_from([*(key for keys in SPELLINGS.values() for key in keys), "text_config", "index_topk"])


@given(st.dictionaries(KEYS, VALUES, max_size=5))
def test_any_config_is_read_or_refused_by_name(config):
    try:
        model = ModelConfig(config, "here.json")
    except AlignError as error:
        assert str(error).startswith("here.json: ") and str(error).split()[1] in config
    else:
        assert model.layers is None or model.layers > 0
        assert model.why_skipped("model.norm.weight") is None


def test_a_checkpoint_of_any_type_is_planned_but_not_for_the_reference_model(tmp_path):
    model = checkpoint(tmp_path / "m", NESTED, ["model.layers.2.w", "model.layers.0.w"])
    made = plan(model, "sides.torch.model.num_hidden_layers=2")
    assert made.source.tensors() == {"model.layers.2.w": (2, 3), "model.layers.0.w": (2, 3)}
    assert made.write_inputs(tmp_path / "in") == {"model.layers.2.w": "a layer beyond those trained"}
    seen = json.loads((tmp_path / "in/checkpoint.torch/config.json").read_text())
    assert seen == NESTED | {"text_config": NESTED["text_config"] | {"num_hidden_layers": 2, "layer_types": ["a", "b"]}}
    with pytest.raises(AlignError, match=r"experts \(4\) cannot be divided over ep=3"):
        plan(model, "sides.torch.parallel.ep=3")
    with pytest.raises(AlignError, match=r"backend paddle is this project's reference model, which builds .* not both"):
        plan(model, "sides.paddle.backend=paddle")


def test_two_commands_need_no_model(tmp_path):
    case = tmp_path / "own.yaml"
    case.write_text("sides: {a: {command: [train, '{batches}']}, b: {command: [train]}}")
    made = plan(case=case)
    assert made.source is None and made.write_inputs(tmp_path / "in") == {}
    assert [path.name for path in (tmp_path / "in").iterdir()] == ["batches.npz"]
    assert 200 < np.load(tmp_path / "in/batches.npz")["input_ids/1"].max() < 256
    assert as_written(plan("train.steps=1", case=case)).identity == identity(made)
    assert as_written(plan("model.tiny=llama", case=case)).changed == ["model"]
    with pytest.raises(AlignError, match=r"side b has \{checkpoint\} in its command"):
        plan("sides.b.command=[train, '--from={checkpoint}']", case=case)


@pytest.mark.stack
def test_transformers_supplies_a_miniature_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = "model={tiny: qwen3_moe, num_hidden_layers: 2, mlp_only_layers: [0], num_local_experts: 6}"
    made = plan(model)
    made.write_inputs(tmp_path)
    config, tensors = made.source.config, load_file(tmp_path / "weights/model.safetensors")
    assert (config["num_experts"], config["pad_token_id"], config["rope_theta"]) == (6, None, 10000)
    assert tensors["model.layers.1.mlp.experts.5.up_proj.weight"].shape == (32, 64)
    assert tensors["model.layers.0.mlp.up_proj.weight"].shape == (96, 64)
    assert tensors["model.layers.0.self_attn.q_norm.weight"].std() > 0.1
    monkeypatch.setattr(library, "_RUN", "raise SystemExit(1)")
    assert identity(plan(model)) == identity(made)


@pytest.mark.stack
@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("{tiny: qwen3moe}", "has no decoder of the type 'qwen3moe'; did you mean 'qwen3_moe'"),
        ("{tiny: qwen3, rms_norm_epz: 0.1}", "unknown key model.rms_norm_epz; did you mean 'rms_norm_eps'"),
    ],
)
def test_what_transformers_does_not_know_is_refused(model, message):
    with pytest.raises(AlignError, match=message):
        plan(f"model={model}")
