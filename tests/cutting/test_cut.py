import errno
import json
import os
import subprocess
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from alignment import locations
from alignment.case.model_source import check_weights
from alignment.case.tiny import miniatures, write_tiny_weights
from alignment.cutting import weights
from alignment.cutting.layer_rules import layer_keys
from alignment.launch.setup import Environment
from alignment.reference.architecture import Architecture
from alignment.spec.indexers import listed_owners, megatron_owners, spell
from alignment.spec.model import ModelConfig

# Eight layers whose indexers are FFFSSFSS, as GLM-5.2's are with a longer period.
GLM = {"num_hidden_layers": 8, "first_k_dense_replace": 3, "index_topk_freq": 3, "index_skip_topk_offset": 3}
GLM |= {"n_routed_experts": 8, "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 5, "eos_token_id": list(range(8))}


@pytest.fixture
def make(tmp_path):
    def checkpoint(family="glm_moe_dsa", **changes):
        config = miniatures()[family] | (GLM if family == "glm_moe_dsa" else {}) | changes
        folder = tmp_path / family
        write_tiny_weights(Architecture(config).tensors(), 0, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return checkpoint


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def tensors_of(folder):
    return {name: array for path in folder.glob("*.safetensors") for name, array in load_file(path).items()}


def test_layers_experts_and_mtp_are_renumbered(cli, make, out):
    source = make()
    for name in ("tokenizer.json", "chat_template.jinja", "pytorch_model.bin"):
        (source / name).write_text(name)
    assert cli("cut", source, out, "--layers", "0,5-7", "--experts", "1,4-5,7").status == 0
    old, new, config = tensors_of(source), tensors_of(out), config_of(out)
    check_weights(Architecture(config), out)
    for before, after in ((5, 1), (8, 4)):
        was, now = f"model.layers.{before}.mlp", f"model.layers.{after}.mlp"
        assert np.array_equal(new[f"{now}.experts.1.up_proj.weight"], old[f"{was}.experts.4.up_proj.weight"])
        for name in ("gate.weight", "gate.e_score_correction_bias"):
            assert np.array_equal(new[f"{now}.{name}"], old[f"{was}.{name}"][[1, 4, 5, 7]])
    assert np.array_equal(new["model.layers.4.eh_proj.weight"], old["model.layers.8.eh_proj.weight"])
    assert (config["first_k_dense_replace"], config["mlp_layer_types"]) == (1, ["dense", "sparse", "sparse", "sparse"])
    assert (config["num_nextn_predict_layers"], config["eos_token_id"]) == (1, GLM["eos_token_id"])
    kept = {"config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"}
    assert {path.name for path in out.iterdir()} == kept


@pytest.mark.parametrize(
    ("layers", "owners"), [("4", "FFFS"), ("2-3,5-6", "FSFS"), ("0,5", "FF"), ("0,3-4", "FSS"), ("1-7", "FFSSFSS")]
)
def test_both_stacks_read_the_same_indexer_sharing(cli, make, out, layers, owners):
    assert cli("cut", make(index_topk_pattern="FFFSSFSS"), out, "--layers", layers).status == 0
    config = config_of(out)
    model = Architecture(config)
    assert spell(listed_owners(model)) == spell(megatron_owners(model)) == config["index_topk_pattern"] == owners
    check_weights(model, out)


@pytest.mark.parametrize(
    ("experts", "expected"), [("0-1,4-5,8-9", (3, 2, 4)), ("4", (1, 1, 4)), ("0-3,12-15", (2, 2, 6))]
)
def test_expert_groups_and_top_k(cli, make, out, experts, expected):
    source = make("deepseek_v3", n_routed_experts=16, n_group=4, topk_group=2, num_experts_per_tok=6)
    edit_config(source, model_type="kimi_k2")
    assert cli("cut", source, out, "--experts", experts).status == 0
    config = config_of(out)
    assert (config["n_group"], config["topk_group"], config["num_experts_per_tok"]) == expected
    assert config["model_type"] == "kimi_k2"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--layers", "3-5"], "layer 3 shares layer 2's"),
        (["--layers", "2-3,5-7"], "would be FSFSS"),
        (["--layers", "3"], "an MoE layer must stay"),
        (["--layers", "0-8"], "there is no layer 8"),
        (["--layers", "0"], "at least one layer"),
        (["--layers", "3,1"], "rising numbers"),
        (["--experts", "0-2,4-5"], "equally many from each group of 4"),
        (["--experts", "1"], "at least two"),
        ([], "say what to keep"),
    ],
)
def test_a_cut_that_cannot_be_expressed(cli, make, out, words, cause):
    done = cli("cut", make(n_group=2), out, *words)
    assert (done.status, out.exists()) == (2, False)
    assert cause in done.err


def test_a_new_rule_may_not_take_the_second_mtp_layers_indexer(cli, make, out):
    source = make(num_nextn_predict_layers=2)
    assert "would be FSFS" in cli("cut", source, out, "--layers", "2-3,5-6").err
    assert cli("cut", source, out, "--layers", "1-3").status == 0


def test_a_config_that_promises_other_weights(cli, make, out):
    source = make(num_nextn_predict_layers=0)
    edit_config(source, index_skip_topk_offset=4)
    assert "lack model.layers.3.self_attn.indexer.wq_b.weight" in cli("cut", source, out, "--layers", 4).err
    edit_config(source, index_skip_topk_offset=3, num_nextn_predict_layers=1)
    assert "holds 0 MTP layers" in cli("cut", source, out, "--layers", 4).out
    assert config_of(out)["num_nextn_predict_layers"] == 0


def test_shards_in_and_out_and_only_those_that_are_needed(cli, make, out, tmp_path):
    source, sharded = make("llama"), tmp_path / "sharded"
    assert cli("cut", source, sharded, "--layers", 4, "--shard-size", "100KB").status == 0
    assert cli("diff", source, sharded, "--gate", "bitwise").status == 0
    weight_map = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    late = tuple(f"model.layers.{layer}." for layer in (1, 2, 3))
    unneeded = set(weight_map.values()) - {file for name, file in weight_map.items() if not name.startswith(late)}
    assert unneeded
    for file in unneeded:
        (sharded / file).unlink()
    assert min(unneeded) in cli("cut", sharded, out, "--layers", 4).err
    assert cli("cut", sharded, out, "--layers", 1).status == 0
    check_weights(Architecture(config_of(out)), out)


def test_stacked_experts_and_quantisation_lists(cli, make, out):
    source = make("minimax_m2", quantization_config={"skip": ["lm_head", "model.layers.0.x", "model.layers.2.x"]})
    tensors = {name: array for name, array in tensors_of(source).items() if ".experts." not in name}
    stacked = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    tensors |= {f"model.layers.{layer}.block_sparse_moe.experts.down_proj": stacked for layer in range(4)}
    save_file(tensors, source / "model.safetensors")
    assert cli("cut", source, out, "--layers", "2-3", "--experts", "0,2-3").status == 0
    new = tensors_of(out)
    assert np.array_equal(new["model.layers.0.block_sparse_moe.experts.down_proj"], stacked[[0, 2, 3]])
    assert new["model.layers.0.block_sparse_moe.e_score_correction_bias"].shape == (3,)
    assert config_of(out)["quantization_config"] == {"skip": ["lm_head", "model.layers.0.x"]}
    assert config_of(out)["num_local_experts"] == 3


def test_memory_does_not_grow_with_a_tensor(cli, make, out, monkeypatch):
    source = make("llama", vocab_size=50_000, tie_word_embeddings=True)
    monkeypatch.setattr(weights, "BLOCK_BYTES", 1 << 16)
    tracemalloc.start()
    status = cli("cut", source, out, "--layers", 1).status
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    embedding = tensors_of(source)["model.embed_tokens.weight"]
    assert status == 0
    assert peak < embedding.nbytes / 4
    assert np.array_equal(tensors_of(out)["model.embed_tokens.weight"], embedding)


def test_nothing_is_overwritten(cli, make, out, tmp_path):
    source = make("llama")
    (tmp_path / "link").symlink_to(source)
    out.mkdir()
    (out / "mine").write_text("kept")
    assert "already exists" in cli("cut", source, out, "--layers", 1).err
    for inside in (source, source / "cut", tmp_path / "link" / "cut"):
        assert "which align never changes" in cli("cut", source, inside, "--layers", 1).err
    assert [path.name for path in out.iterdir()] == ["mine"]
    assert len(list(source.iterdir())) == 2


def test_a_full_disk_leaves_nothing_behind(cli, make, out, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = make("llama")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in cli("cut", source, out, "--layers", 1).err
    assert list(tmp_path.iterdir()) == [source]


LOAD = """
import json, sys, torch, transformers
from megatron.core.transformer.experimental_attention_variant.dsa import is_dsa_skip_topk_layer as shares
model, info = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
config = model.config
print(json.dumps({
    "problems": sorted(map(str, [*info["missing_keys"], *info["mismatched_keys"]])),
    "finite": bool(model(torch.arange(20)[None]).logits.isfinite().all()),
    "transformers": [layer.self_attn.indexer is not None for layer in model.model.layers],
    "megatron": [not shares(n, config.index_skip_topk_offset, config.index_topk_freq) for n in range(1, 5)],
}))
"""


@pytest.mark.stack
def test_the_real_libraries_accept_a_sharded_cut(cli, make, out):
    assert cli("cut", make(), out, "--layers", "2-3,5-6", "--experts", 4, "--shard-size", "500KB").status == 0
    done = subprocess.run([Environment("torch").python, "-c", LOAD, out], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    owners = [True, False, True, False]
    expected = {"problems": [], "finite": True, "transformers": owners, "megatron": owners}
    assert json.loads(done.stdout.splitlines()[-1]) == expected


@pytest.fixture
def foreign(tmp_path):
    """A checkpoint of a type that no library knows: six layers, and four stacked experts in every second one."""

    def checkpoint(**changes):
        text = {"n_layer": 6, "moe_num_experts": 4, "moe_k": 3, "decoder_sparse_step": 2, "mlp_only_layers": [5]}
        text |= {"layer_types": list("abcdef"), "moe_layer_start_index": 1, "moe_layer_end_index": 4} | changes
        shapes = {"net.vision.h.7.gate.weight": (5, 2), "mtp.layers.0.mlp.experts.3.weight": (2, 2)}
        shapes |= {f"net.h.{layer}.norm.weight": (2,) for layer in range(6)}
        moe = {"router.weight": (4, 2), "stats.e_score_correction_bias": (1, 4), "experts.up_bias": (4, 3)}
        shapes |= {f"net.h.{layer}.mlp.{name}": shape for layer in (1, 3) for name, shape in moe.items()}
        write_tiny_weights(shapes, 0, tmp_path / "foreign/model.safetensors")
        (tmp_path / "foreign/config.json").write_text(json.dumps({"model_type": "new", "text_config": text}))
        return tmp_path / "foreign"

    return checkpoint


def test_a_checkpoint_of_any_type_is_cut_by_its_keys_and_names(cli, foreign, out):
    source = foreign()
    done = cli("cut", source, out, "--layers", "2-3,5", "--experts", "1,3")
    assert done.status == 0 and "was not checked against a model" in done.out
    assert config_of(out)["text_config"] == {
        "n_layer": 3, "moe_num_experts": 2, "moe_k": 2, "decoder_sparse_step": 1, "mlp_only_layers": [0, 2],
        "layer_types": list("cdf"), "moe_layer_start_index": 0, "moe_layer_end_index": 1,
    }  # fmt: skip
    old, new = tensors_of(source), tensors_of(out)
    assert len(new) == 8
    assert np.array_equal(new["net.vision.h.7.gate.weight"], old["net.vision.h.7.gate.weight"])
    assert np.array_equal(new["mtp.layers.0.mlp.experts.1.weight"], old["mtp.layers.0.mlp.experts.3.weight"])
    for name, axis in (("router.weight", 0), ("stats.e_score_correction_bias", 1), ("experts.up_bias", 0)):
        assert np.array_equal(new[f"net.h.1.mlp.{name}"], old[f"net.h.3.mlp.{name}"].take([1, 3], axis))


@pytest.mark.parametrize(
    ("changes", "words", "cause"),
    [
        ({"attn_layer_period": 3}, ["--layers", "0,2"], "attn_layer_period makes the kinds of layer repeat every 3"),
        ({"num_kv_shared_layers": 2}, ["--layers", "2"], "because of num_kv_shared_layers"),
        ({"n_layer": 9}, ["--layers", "2"], "one list of the config's 9 layers"),
        ({"n_layer": None}, ["--layers", "2"], "gives the number of layers"),
        ({"moe_num_experts": 5}, ["--experts", "2"], "not a row for each of 5 experts"),
    ],
)
def test_what_cannot_be_cut_is_refused_by_name(cli, foreign, out, changes, words, cause):
    done = cli("cut", foreign(**changes), out, *words)
    assert (done.status, out.exists()) == (2, False)
    assert cause in done.err


@given(st.integers(2, 5), st.sets(st.integers(0, 11), min_size=1), st.sets(st.integers(0, 11)))
def test_each_kept_layer_is_dense_or_sparse_as_it_was(step, kept, dense):
    def sparse(config, layer):
        return layer not in config["mlp_only_layers"] and (layer + 1) % config["decoder_sparse_step"] == 0

    config = {"num_hidden_layers": 12, "decoder_sparse_step": step, "mlp_only_layers": sorted(dense)}
    cut = config | layer_keys(ModelConfig(config), sorted(kept), [])
    assert [sparse(cut, layer) for layer in range(len(kept))] == [sparse(config, layer) for layer in sorted(kept)]


MAKE = """
import sys, torch, transformers
from alignment.case.in_transformers import miniature
for name in sys.argv[2:]:
    config = transformers.AutoConfig.for_model(**miniature(name, {})["config"])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(f"{sys.argv[1]}/{name}")
"""
SAME = """
import sys, torch, transformers
for name in sys.argv[2:]:
    load = transformers.AutoModelForCausalLM.from_pretrained
    source, (cut, info) = load(f"{sys.argv[1]}/{name}"), load(f"{sys.argv[1]}/{name}.cut", output_loading_info=True)
    assert not any(info.values()), (name, info)
    for new, old in enumerate([1, 2]):
        was = source.model.layers[old].state_dict()
        for key, value in cut.model.layers[new].state_dict().items():
            rows = was[key] if was[key].shape == value.shape else was[key].squeeze(0)[[1, 2, 4, 7]].view_as(value)
            assert torch.equal(value, rows), (name, key)
    assert getattr(cut.config, "layer_types", [])[:2] == getattr(source.config, "layer_types", [])[1:3]
    assert cut(torch.arange(20)[None]).logits.isfinite().all()
"""


@pytest.mark.stack
def test_transformers_loads_the_cuts_of_other_families(cli, tmp_path):
    families = ["gpt_oss", "ernie4_5_moe"]

    def in_torch(code):
        command = [Environment("torch").python, "-c", code, tmp_path, *families]
        done = subprocess.run(command, capture_output=True, text=True, cwd=locations.PACKAGE.parent)
        assert done.returncode == 0, done.stderr

    in_torch(MAKE)
    for name in families:
        done = cli("cut", tmp_path / name, tmp_path / f"{name}.cut", "--layers", "1-2", "--experts", "1-2,4,7")
        assert done.status == 0 and "not checked" not in done.out
    in_torch(SAME)
