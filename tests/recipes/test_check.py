import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from alignment.case.tiny import miniatures
from alignment.recipes.recipe import defaults

PADDLE = {
    "stage": "SFT",
    "fine_tuning": "full",
    "compute_type": "float32",
    "max_steps": 10,
    "max_seq_len": 64,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "random_shuffle": False,
    "dataloader_shuffle": False,
    "learning_rate": "1e-3",
    "lr_scheduler_type": "cosine",
    "adam_beta2": 0.95,
    "weight_decay": 0.1,
    "max_grad_norm": 0,
}
SWIFT = {
    "torch_dtype": "float32",
    "fp16": False,
    "cross_entropy_loss_fusion": False,
    "train_iters": 10,
    "max_length": 64,
    "global_batch_size": 2,
    "dataset_shuffle": False,
    "train_dataloader_shuffle": "false",
    "lr": 0.001,
    "clip_grad": 0,
    "megatron_extra_kwargs": '{"moe_router_bias_update_rate": 0}',
}
PADDLE_LORA = {"fine_tuning": "lora"}
SWIFT_LORA = {"tuner_type": "lora", "lora_alpha": 16, "lora_dropout": 0}
TP2_SP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}


@pytest.fixture
def check(cli, tmp_path):
    """Checks two equal recipes after the given changes. None takes a key away."""

    def call(paddle=(), swift=(), *words, model="glm4_moe", config=()):
        for name, recipe in (("paddle", PADDLE | dict(paddle)), ("swift", SWIFT | dict(swift))):
            given = {key: value for key, value in recipe.items() if value is not None}
            (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(given))
        if model:
            keys = {key: value for key, value in (miniatures()[model] | dict(config)).items() if value is not None}
            (tmp_path / "config.json").write_text(json.dumps(keys))
            words += ("--config", tmp_path)
        return cli("check", tmp_path / "paddle.yaml", tmp_path / "swift.yaml", *words)

    return call


def findings(done):
    assert done.status == bool(done.json["findings"])
    return [(finding["step"], finding["phase"], finding["name"]) for finding in done.json["findings"]]


def test_equal_recipes(check):
    done = check({}, {}, "--json")
    assert (done.status, done.json["verdict"], done.json["equal"]["global_batch_size"]) == (0, "equal", 2)
    assert check().out.startswith("EQUAL")


def test_the_defaults_of_adam_beta2_part_at_the_second_update(check):
    done = check({"adam_beta2": None})
    assert done.status == 1
    assert "step 2  update  adam_beta2\n  paddle  0.999  (default adam_beta2)\n  swift   0.95  (default" in done.out


@pytest.mark.parametrize(
    ("paddle", "swift", "expected"),
    [
        ({"weight_decay": None}, {}, [(1, "update", "weight_decay")]),
        ({"weight_decay": None, "warmup_steps": 2}, {"lr_warmup_iters": 2}, [(2, "update", "weight_decay")]),
        ({"lr_scheduler_type": None}, {}, [(2, "update", "lr_schedule")]),
        ({"warmup_steps": 3}, {"lr_warmup_iters": 3, "min_lr": 1e-4}, [(5, "update", "min_lr")]),
        ({"warmup_ratio": 0.2}, {"lr_warmup_fraction": 0.2}, []),
        ({"warmup_ratio": 0.25}, {"lr_warmup_fraction": 0.25}, [(2, "update", "warmup_steps")]),
        ({"lr_scheduler_type": "constant"}, {"lr_decay_style": "constant", "min_lr": 1e-3}, []),
        (
            {"lr_scheduler_type": "constant", "warmup_steps": 2},
            {"lr_decay_style": "constant", "lr_warmup_iters": 2},
            [(1, "update", "warmup_steps")],
        ),
        ({"max_steps": 5}, {}, [(2, "update", "decay_steps"), (6, "load", "steps")]),
        ({"fine_tuning": None}, {}, [(1, "load", "tuning")]),
        ({"fine_tuning": None, "stage": None, "compute_type": None}, {}, []),
        ({"compute_type": None, "bf16": False}, {}, [(1, "load", "precision")]),
        ({}, {"fp16": None}, [(1, "load", "precision")]),
        ({"compute_type": "bf16"}, {"bf16": True, "accumulate_allreduce_grads_in_fp32": False}, []),
        ({}, {"cross_entropy_loss_fusion": None}, [(1, "backward", "loss_gradient_dtype")]),
        ({}, {"megatron_extra_kwargs": None}, [(1, "update", "router_bias_rate")]),
        ({"dataloader_shuffle": None}, {}, []),
        ({"dataloader_shuffle": None}, {"dataset_shuffle": None}, [(1, "load", "shuffle")]),
        ({"dataloader_shuffle": None, "dataset_type": "map"}, {}, [(1, "load", "shuffle")]),
        ({"random_shuffle": None, "dataset_type": "offline"}, {}, []),
        ({}, {"train_dataloader_shuffle": None, "streaming": True}, []),
        ({"stage": "DPO"}, {}, [(1, "load", "objective")]),
        ({}, {"rlhf_type": "dpo"}, [(1, "load", "objective")]),
        ({"stage": "DPO", "beta": 0.2}, {"rlhf_type": "dpo"}, [(1, "forward", "dpo_beta")]),
        ({"stage": "PT"}, {}, [(1, "load", "objective")]),
        ({"stage": "PT"}, {"use_chat_template": False, "loss_scale": "all"}, []),
        ({"hidden_dropout_prob": 0.1}, {}, [(1, "forward", "hidden_dropout")]),
        ({"attention_probs_dropout_prob": 0.1}, {"attention_dropout": 0.2}, [(1, "forward", "attention_dropout")]),
        ({"label_smoothing": 0.1}, {}, [(1, "forward", "label_smoothing")]),
        ({"optim": "muon"}, {"muon_momentum": 0.5}, [(1, "update", "optimizer")]),
        ({"truncate_packing": False}, {"packing_length": 9}, []),
        ({"packing": True}, {}, [(1, "load", "packing")]),
        ({"truncation_strategy": "right"}, {}, [(1, "load", "truncation")]),
        ({"router_z_loss_coef": 1e-3}, {}, [(1, "backward", "z_loss_weight")]),
        ({}, {"freeze_parameters": ["embedding"]}, [(1, "backward", "frozen")]),
        ({"train_mtp_only": True}, {"freeze_parameters": [], "freeze_llm": "false"}, [(1, "backward", "frozen")]),
        ({"num_train_epochs": 5}, {}, []),
        ({"num_train_epochs": 2}, {"num_train_epochs": 2}, [(1, "load", "epochs")]),
        ({"max_steps": None, "num_train_epochs": 2}, {"num_train_epochs": 3}, [(1, "load", "epochs")]),
        ({"max_steps": None, "warmup_ratio": 0.1}, {"num_train_epochs": 1, "lr_warmup_fraction": 0.1}, []),
        ({"max_steps": None, "warmup_ratio": 0.1}, {"num_train_epochs": 1}, [(1, "update", "warmup_steps")]),
        ({"lora_rank": 4}, {"lora_rank": 64, "target_modules": ["linear_qkv"]}, []),
        (PADDLE_LORA, SWIFT_LORA, []),
        (PADDLE_LORA, SWIFT_LORA | {"lora_rank": 64}, [(1, "load", "lora_rank")]),
        (PADDLE_LORA | {"lora_alpha": 32}, SWIFT_LORA | {"lora_alpha": 32}, [(1, "backward", "lora_alpha")]),
        (PADDLE_LORA, SWIFT_LORA | {"lora_dropout": None}, [(1, "backward", "lora_dropout")]),
        (PADDLE_LORA, SWIFT_LORA | {"use_rslora": True}, [(1, "backward", "rslora")]),
        (PADDLE_LORA, SWIFT_LORA | {"target_modules": ["linear_qkv"]}, [(1, "load", "lora_targets")]),
        (PADDLE_LORA, SWIFT_LORA | {"target_regex": ".*fc1"}, [(1, "load", "lora_targets")]),
        ({"new_in_a_fork": 1}, {"new_in_a_fork": 2}, [(1, "load", "new_in_a_fork")]),
        ({"new_in_a_fork": "1e-3"}, {"new_in_a_fork": 0.001}, []),
        (TP2_SP, TP2_SP, [(1, "load", "padding")]),
        ({"tensor_model_parallel_size": 2}, {"tensor_model_parallel_size": 2}, []),
        ({"mtp_num_layers": 1}, {"mtp_num_layers": 1}, []),
        ({"num_nextn_predict_layers": 1}, {}, [(1, "load", "mtp_layers")]),
        ({"num_hidden_layers": 2}, {}, [(1, "load", "config.num_hidden_layers")]),
    ],
)
def test_what_a_change_does(check, paddle, swift, expected):
    assert findings(check(paddle, swift, "--json")) == expected


def test_the_batch_follows_from_world_size_and_layout(check):
    layout = {"pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2}
    recipes = layout | {"global_batch_size": 4}, layout | {"global_batch_size": 4}
    assert check(*recipes, "--json").json["world_size"] == 4
    assert findings(check(*recipes, "--json")) == []
    assert "8  (per_device_train_batch_size 1 x" in check(*recipes, "--world-size", 8).out
    assert "needs a multiple of 4 ranks" in check(*recipes, "--world-size", 6).err
    assert "not a multiple of micro_batch_size" in check(*recipes, "--world-size", 16).err


@pytest.mark.parametrize(
    ("model", "config", "name"),
    [
        ("glm_moe_dsa", {"indexer_rope_interleave": None}, "indexer_rope_interleave"),
        ("glm_moe_dsa", {"index_skip_topk_offset": None}, "index_skip_topk_offset"),
        ("glm_moe_dsa", {"indexer_types": ["full"] * 4}, "index_skip_topk_offset"),
        ("deepseek_v3", {"scoring_func": None}, "scoring_func"),
        ("minimax_m2", {"use_qk_norm": None}, "use_qk_norm"),
    ],
)
def test_config_keys_that_the_stacks_default_differently(check, model, config, name):
    paddle = {"dsa_indexer_loss_coeff": 0}
    assert findings(check(paddle, {}, "--json", model=model)) == []
    assert [found[2] for found in findings(check(paddle, {}, "--json", model=model, config=config))] == [
        f"config.{name}"
    ]


def test_the_config_is_found_beside_the_recipe(check, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(miniatures()["glm_moe_dsa"]))
    done = check({"model_name_or_path": "model"}, {"model": "model"}, "--json", model=None)
    assert findings(done) == [(1, "backward", "indexer_loss_weight")]


def test_what_is_unknown_is_never_called_equal(check):
    paddle = {"template": "glm", "adam_beta_1": 0.8, "output_dir": "out"}
    record = check(paddle, {"template": "glm", "num_train_epochs": 1}, "--json", model=None).json
    unknown = "\n".join(record["not_compared"])
    for part in (
        "paddle: template",
        "swift: template",
        "did you mean 'adam_beta1'",
        "config.json",
        "steps: only a run",
    ):
        assert part in unknown
    assert not {"steps", "template", "indexer_loss_weight"} & record["equal"].keys()
    assert record["ignored"] == ["paddle: output_dir"]


@pytest.mark.parametrize(
    ("paddle", "swift", "shown"),
    [
        ({"neftune": True}, {}, "paddle: neftune = true"),
        ({"do_train": False}, {}, "paddle: do_train = false"),
        ({"adam_beta_1": 0.8, "odd key": [1]}, {}, "adam_beta_1 = 0.8"),
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers = 2"),
        ({"train_dataset_prob": "0.3,0.7"}, {}, "train_dataset_prob = 0.3,0.7"),
        ({"template": "qwen3"}, {"template": "glm4_5"}, "swift: template = glm4_5"),
        ({"use_template": True}, {"use_chat_template": False}, "use_chat_template = false"),
        ({"model_name_or_path": "org/small"}, {"model": "org/large"}, "may be different models"),
        ({"optim": "muon"}, {"optimizer": "muon"}, "both use muon"),
        (PADDLE_LORA | {"lora_plus_scale": 4}, SWIFT_LORA, "lora_plus_scale = 4"),
        ({}, {"split_dataset_ratio": 0.1}, "split_dataset_ratio = 0.1"),
        ({}, {"ENV": {"MAX_PIXELS": 9, "MY_TOKEN": "hunter22"}}, "ENV.MY_TOKEN = <redacted>"),
        ({}, {"megatron_extra_kwargs": {"moe_router_bias_update_rate": 0, "x": 1}}, "megatron_extra_kwargs.x = 1"),
        (
            {},
            {"max_length": None},
            "max_length: only a run can find its value for swift (default max_length); paddle has 64",
        ),
    ],
)
def test_what_could_change_the_answer_is_no_pass_until_it_is_set_aside(check, paddle, swift, shown):
    done = check(paddle, swift, model=None)
    assert done.status == 2 and done.out.startswith("INCOMPLETE") and shown in done.out
    assert check(paddle, swift, "--json", model=None).json["verdict"] == "error"
    advised = check(paddle, swift, *shlex.split(done.err.partition(" add: ")[2]), model=None)
    assert advised.status == 0 and "set aside with --ignore" in " ".join(advised.out.split())


def test_setting_one_name_aside_hides_no_other(check):
    recipes = {"seed": 1, "neftune": True}, {}
    assert [check(*recipes, "--ignore", name).status for name in ("seed", "neftune")] == [2, 1]
    assert "seed is 1 on paddle and 42 on swift" in check(*recipes, "--ignore=seed", "--ignore=neftune").out
    assert "did you mean 'neftune'" in check(*recipes, "--ignore=neftun").err


def test_recipes_as_people_write_them_are_equal_and_every_key_is_accounted_for(check):
    both = {"expert_model_parallel_size": 2, "recompute_granularity": "full", "logging_steps": 1, "save_steps": 50}
    paddle = {"train_dataset_path": "p.jsonl", "train_dataset_type": "messages", "train_dataset_prob": "1.0"}
    paddle |= {"template": "glm4_moe", "mix_strategy": "concat", "do_train": True, "continue_training": True}
    paddle |= {
        "use_expert_parallel": True,
        "sharding": "stage1",
        "_attn_implementation": "eager",
        "num_train_epochs": 1,
    }
    swift = {"dataset": ["s.jsonl"], "template": "glm4_5", "split_dataset_ratio": 0, "finetune": "true"}
    swift |= {"global_batch_size": 4, "moe_permute_fusion": False, "enable_thinking": False, "hub_token": "hunter22"}
    swift |= {"ENV": {"NCCL_ALGO": "Ring"}, "moe_router_load_balancing_type": "none"}
    done = check(both | paddle, both | swift, "--json")
    assert (done.status, done.json["open"]) == (0, []) and "hunter22" not in done.out
    listed = "\n".join(done.json["not_compared"])
    assert all(part in listed for part in ('dataset = ["s.jsonl"]', "sharding = stage1", "ENV.NCCL_ALGO = Ring"))


def test_the_example_differs_in_one_default(cli):
    example = Path(__file__).parents[2] / "examples/qwen3_moe"
    findings = cli("check", example / "paddle.yaml", example / "swift.yaml", "--json").json["findings"]
    assert [finding["name"] for finding in findings] == ["padding_free", "adam_beta2"]


def test_equal_settings_that_the_stacks_treat_differently(check):
    done = check({"max_grad_norm": 1, "random_shuffle": True}, {"clip_grad": 1, "dataset_shuffle": True})
    assert done.status == 0
    assert "both sides clip" in done.out
    assert "both sides shuffle" in done.out


@pytest.mark.parametrize(
    ("paddle", "cause"),
    [
        ({"num_nextn_predict_layers": 1, "mtp_num_layers": 2}, "(1) conflicts with its alias mtp_num_layers (2)"),
        ({"learning_rate": "fast"}, "learning_rate must be a finite number"),
        ({"weight_decay": float("nan")}, "weight_decay must be a finite number"),
        ({"per_device_train_batch_size": 0}, "must be at least 1"),
        (dict.fromkeys(PADDLE) | SWIFT, "give Paddle's recipe first"),
        (dict.fromkeys(PADDLE) | {"name": "x"}, "none of the training keys"),
    ],
)
def test_bad_input(check, paddle, cause):
    done = check(paddle)
    assert done.status == 2
    assert "paddle.yaml: " in done.err
    assert cause in done.err


def changes(stack):
    values = st.sampled_from([None, 0, -1, 2, 0.5, 1e308, 10**11, True, "", "x", "constant", [], [1, 2], {}])
    return st.dictionaries(
        st.sampled_from(sorted({*defaults()[stack], *defaults()[f"{stack}_other"], "ENV", "freeze_llm"})),
        values,
        max_size=2,
    )


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(paddle=changes("paddle"), swift=changes("swift"))
def test_any_value_gives_a_report_or_a_message(check, paddle, swift):
    assert "internal error" not in check(paddle, swift, model=None).err


def test_a_share_of_a_run_in_epochs_may_equal_a_number_of_steps(check):
    paddle, swift = {"max_steps": None, "num_train_epochs": 1}, {"train_iters": None, "num_train_epochs": 1}
    done = check(paddle | {"warmup_ratio": 0.1}, swift | {"lr_warmup_iters": 1}, "--json")
    assert (done.status, done.json["findings"], "warmup_steps" in done.json["open"]) == (2, [], True)
