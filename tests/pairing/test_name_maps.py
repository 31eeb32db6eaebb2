"""The maps' files, and what the bundled ones make of the names of stacks that cannot be installed here."""

import json
import types

import numpy as np
import pytest

from alignment.case.tiny import miniatures
from alignment.errors import AlignError
from alignment.pairing.name_maps import load_map, map_for
from alignment.pairing.naming import Naming
from alignment.reference.architecture import Architecture

HEAD = {"format": "align-names", "version": 1}


def mapped(names, tensors, first_expert=0, **config):
    """Each logical tensor of a model whose parameters are these arrays."""
    naming = Naming(names, [name.rpartition(".")[0] for name in tensors], types.SimpleNamespace(**config))
    found = {}
    for native, array in tensors.items():
        name = naming.logical(native)
        how = {"transposed": naming.is_transposed(name), "shard": None, "first_expert": first_expert}
        found |= {site.name: site.layout.select(array) for site in naming.sites(name, native, array.shape, **how)}
    return found


def test_transformer_engines_names_give_the_checkpoints():
    attention, mlp = "decoder.layers.{}.self_attention", "decoder.layers.{}.mlp"
    shapes = {
        "embedding.word_embeddings.weight": (288, 64),
        "decoder.final_layernorm.weight": (64,),
        "output_layer.weight": (288, 64),
        f"{mlp.format(0)}.linear_fc1.layer_norm_weight": (64,),
        f"{mlp.format(0)}.linear_fc1.weight": (192, 64),
        f"{mlp.format(0)}.linear_fc2.weight": (64, 96),
        "decoder.layers.1.pre_mlp_layernorm.weight": (64,),
        f"{mlp.format(1)}.router.weight": (4, 64),
        f"{mlp.format(1)}.router.expert_bias": (4,),
        f"{mlp.format(1)}.shared_experts.linear_fc1.weight": (64, 64),
        f"{mlp.format(1)}.shared_experts.linear_fc2.weight": (64, 32),
    }
    for expert in range(4):
        shapes[f"{mlp.format(1)}.experts.linear_fc1.weight{expert}"] = (64, 64)
        shapes[f"{mlp.format(1)}.experts.linear_fc2.weight{expert}"] = (64, 32)
    for layer in range(2):
        leaves = {"qkv.layer_norm_weight": (64,), "qkv.weight": (128, 64), "qkv.bias": (128,), "proj.weight": (64, 64)}
        shapes |= {f"{attention.format(layer)}.linear_{leaf}": shape for leaf, shape in leaves.items()}
    tensors = {name: np.zeros(shape) for name, shape in shapes.items()}
    found = mapped(load_map("megatron"), tensors, num_attention_heads=4, num_query_groups=2, kv_channels=16)
    wanted = Architecture(miniatures()["glm4_moe"] | {"num_hidden_layers": 2}).tensors()
    assert {name: array.shape for name, array in found.items()} == wanted


def test_latent_attention_has_its_own_names_for_the_norms():
    leaves = ("q_layernorm.weight", "linear_kv_up_proj.layer_norm_weight", "core_attention.indexer.linear_wk.weight")
    tensors = {f"mtp.layers.4.mtp_model_layer.self_attention.{leaf}": np.zeros(2) for leaf in leaves}
    wanted = ("q_a_layernorm", "kv_a_layernorm", "indexer.wk")
    assert list(mapped(load_map("megatron"), tensors)) == [f"model.layers.4.self_attn.{n}.weight" for n in wanted]


def test_paddlefleets_experts_are_unstacked_split_and_transposed():
    stacked, gate = np.arange(2 * 3 * 8).reshape(2, 3, 8), np.arange(12).reshape(4, 3)
    block = "model.layers.4.transformer_layer.mlp"
    tensors = {
        f"{block}.grouped_gemm_experts.weight1": stacked,
        f"{block}.gate.weight": gate,
        "model.layers.4.norm.weight": np.zeros(3),
        "model.embedding.embed_tokens.weight": gate,
        "model.lm_head.weight": gate,
    }
    found = mapped(load_map("paddlefleet"), tensors, first_expert=2)
    assert np.array_equal(found["model.layers.4.mlp.experts.2.gate_proj.weight"], stacked[0, :, :4].T)
    assert np.array_equal(found["model.layers.4.mlp.experts.3.up_proj.weight"], stacked[1, :, 4:].T)
    for name in ("model.layers.4.mlp.gate.weight", "model.embed_tokens.weight", "lm_head.weight"):
        assert np.array_equal(found[name], gate)
    assert "model.layers.4.shared_head.norm.weight" in found


def test_paddlefleets_tied_head_on_the_last_stage_is_the_embedding():
    table, names = np.arange(12).reshape(4, 3), load_map("paddlefleet")
    assert np.array_equal(mapped(names, {"model.shared_head.weight": table})["model.embed_tokens.weight"], table)
    assert Naming(names, (), None).logical("model.shared_head") == "lm_head"


def test_a_users_map_follows_the_bundled_one(tmp_path):
    (tmp_path / "own.json").write_text(json.dumps(HEAD | {"rename": [["^lm_head", "head"]], "outputs": "."}))
    names = map_for("megatron", [str(tmp_path / "own.json")])
    assert (names.outputs, names.sequence_first) == (".", True)
    assert list(mapped(names, {"output_layer.weight": np.zeros(1)})) == ["head.weight"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"version": 2}, "starts with"),
        ({"renames": []}, "did you mean 'rename'"),
        ({"rename": {"a": "b"}}, "must be a list"),
        ({"rename": [["a"]]}, "PATTERN, REPLACEMENT"),
        ({"rename": [["(", ""]]}, "regular expression"),
        ({"rename": [["a", r"\1"]]}, "invalid group"),
        ({"outputs": 3}, "regular expression"),
        ({"fused": {"a": []}}, "list of its parts"),
        ({"fused_by_group": {"a": ["q", "k"]}}, "list of 3 parts"),
        ({"sequence_first": "yes"}, "true or false"),
    ],
)
def test_a_bad_map_names_its_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "own.json").write_text(json.dumps(HEAD | content))
    with pytest.raises(AlignError, match=rf"own\.json.*{cause}"):
        load_map(str(tmp_path / "own.json"))
