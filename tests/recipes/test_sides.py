"""What a case takes from its recipes, and what it refuses, before any framework starts."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from alignment.case.load import load_case, load_pair
from alignment.case.plan import make_plan
from alignment.compare.policy import KnownDivergence
from alignment.drivers.paddleformers_cli import changes as paddle_changes
from alignment.drivers.recipes import data
from alignment.drivers.recipes.copy import Copy
from alignment.drivers.swift_sft import changes as swift_changes
from alignment.errors import AlignError
from alignment.recipes.advice import advise, is_overruled
from alignment.recipes.check import compare_recipes
from alignment.recipes.datasets import compare_files
from alignment.recipes.recipe import defaults
from alignment.recipes.schedules import compare_schedules
from alignment.result import Finding
from alignment.run.jobs import job_of
from alignment.run.recipe_run import sort_known
from alignment.spec.drawn import Drawn, Row

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    subprocess.run([sys.executable, EXAMPLES / "prepare.py", "glm45", folder], check=True)
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pair(prepared):
    return lambda *overrides: load_pair(str(prepared / "paddle.yaml"), str(prepared / "swift.yaml"), overrides)


def job(loaded, side):
    return job_of(make_plan(loaded), side, Path("inputs"), Path("run/dump"), "cpu")


def test_the_order_of_the_files_does_not_matter(pair):
    case = pair().case
    assert [(name, Path(side.recipe).name) for name, side in case.sides.items()] == [
        ("torch", "swift.yaml"),
        ("paddle", "paddle.yaml"),
    ]
    assert (case.precision, case.train.steps, case.train.microbatches, case.train.micro_batch_size) == (
        "bfloat16", 3, 2, 2,
    )  # fmt: skip


def test_paths_are_found_beside_the_recipe(pair, prepared):
    keys = job(pair("sides.torch.options.dataset=[chat.jsonl#8, owner/name]"), "torch").options
    assert keys["dataset"] == [f"{prepared}/chat.jsonl#8", "owner/name"]
    keys = job(pair("sides.paddle.options.train_dataset_path=chat.jsonl,chat.jsonl"), "paddle").options
    assert keys["train_dataset_path"] == f"{prepared}/chat.jsonl,{prepared}/chat.jsonl"


def test_unequal_precisions_are_compared_in_float64(pair):
    assert pair("sides.paddle.options.compute_type=float32").case.precision == "lifted"


def test_virtual_stages_are_kept_where_the_layers_allow_them(pair):
    keys = [f"sides.torch.options.{kind}pipeline_model_parallel_size=2" for kind in ("", "virtual_")]
    kept = job(pair(*keys, "model={tiny: glm4_moe}"), "torch")
    copy = Copy(kept.options, {"virtual_pipeline_model_parallel_size": None})
    swift_changes.adapt(copy, kept)
    assert (kept.parallel.vpp, copy.keys["virtual_pipeline_model_parallel_size"]) == (2, 2)
    with pytest.raises(AlignError, match=r"layers \(2\) cannot be divided over pp=2 x vpp=2"):
        make_plan(pair(*keys))


def test_only_the_swift_recipe_can_resume(pair):
    assert job(pair("sides.torch.train.resume_after=2"), "torch").recipe.resume_after == 2
    for key in ("train", "sides.paddle.train"):
        with pytest.raises(AlignError, match="side paddle cannot run: `paddleformers-cli train` does not support"):
            make_plan(pair(f"{key}.resume_after=2"))


def test_a_run_is_no_longer_than_its_recipes(pair):
    assert pair("sides.torch.options.train_iters=2").case.train.steps == 2


def test_a_recipes_variables_reach_its_side_but_not_those_that_launch(pair):
    loaded = pair("sides.torch.options.ENV={NPROC_PER_NODE: 2, CUDA_VISIBLE_DEVICES: 3, NCCL_ALGO: Ring}")
    assert (loaded.case.sides["torch"].env, loaded.case.world_size) == ({"NCCL_ALGO": "Ring"}, 2)


def test_a_hubs_token_is_not_stored(pair):
    assert "very-secret" not in job(pair("sides.torch.options.hub_token=very-secret"), "torch").to_file()


@pytest.mark.parametrize(("size", "ranks"), [(2, 2), (64, 1)])
def test_a_small_layout_is_kept(pair, size, ranks):
    keys = [f"expert_model_parallel_size={size}", f"global_batch_size={2 * size}"]
    loaded = pair(*(f"sides.torch.options.{key}" for key in keys))
    assert loaded.case.sides["torch"].parallel.world_size == ranks


def test_a_copy_keeps_the_schedule_and_lists_each_change(pair):
    for side, stack, module in (("torch", "swift", swift_changes), ("paddle", "paddle", paddle_changes)):
        own = job(pair("precision=lifted"), side)
        copy = Copy(own.options, defaults()[stack])
        module.adapt(copy, own)
        changed = {key for key in own.options | copy.keys if own.options.get(key) != copy.keys.get(key)}
        assert changed - {"model", "model_name_or_path", "output_dir"} == {each["key"] for each in copy.changes}
        assert copy.keys.get("train_iters", copy.keys.get("max_steps")) == 100
        assert copy.keys["output_dir"] == "run/output"


def test_a_copy_sets_no_key_that_the_library_lacks():
    copy = Copy({"a": "True"}, {"a": False, "b": 1})
    copy.set("why", a=True, b=2, c=3)
    assert (copy.keys, copy.changes) == (
        {"a": "True", "b": 2},
        [{"key": "b", "was": 1, "now": 2, "reason": "why"}],
    )


def advised(loaded, *findings):
    recipes = {name: side.recipe for name, side in loaded.recipes.items()}
    differences = compare_recipes((recipes["paddle"], recipes["torch"])).findings
    return {finding.name: finding for finding in advise(findings, differences, recipes)}


def test_a_finding_gets_the_keys_that_it_follows_from(pair):
    finding = Finding(step=2, phase="update", name="optimizer", cause="Adam's beta2: ...", cause_kind="optimizer")
    assert "recipe.adam_beta2" not in advised(pair(), finding)
    assert {side: (key.key, key.value, key.default, key.aligned) for side, key in finding.recipe.items()} == {
        "torch": ("adam_beta2", 0.95, True, 0.999),
        "paddle": ("adam_beta2", 0.999, True, 0.95),
    }


def test_no_key_is_blamed_for_a_finding_where_the_recipes_agree(pair):
    finding = Finding(step=1, phase="update", name="optimizer", cause="weight decay: ...", cause_kind="decay")
    advised(pair(), finding)
    assert finding.recipe == {}


def test_a_difference_that_starts_after_the_short_run_is_a_finding(pair):
    found = advised(pair("sides.paddle.options.max_steps=90", "sides.paddle.options.decay_steps=100"))["recipe.steps"]
    assert (found.step, found.recipe["paddle"].key, found.recipe["paddle"].aligned) == (91, "max_steps", 100)


def test_a_key_that_the_library_overrules_is_no_difference(pair):
    recipes = [side.recipe for side in pair().recipes.values()]
    (rate,) = (each for each in compare_recipes(recipes[::-1]).findings if each.name == "router_bias_rate")
    assert [is_overruled(rate, "swift", {"moe_router_bias_update_rate": value}) for value in (0, 0.5)] == [True, False]


def test_a_known_entry_accepts_only_its_own_kind_and_must_be_needed():
    template, order = (
        Finding(step=1, phase="load", name="data", cause="", cause_kind=k) for k in ("template", "order")
    )
    known = [KnownDivergence(name="data", cause=cause, reason="meant") for cause in ("template", "padding")]
    failing, accepted = sort_known([template, order], known)
    assert [each.cause_kind for each in failing] == ["order", "no_longer_occurs"]
    assert [(each.cause_kind, each.accepted) for each in accepted] == [("template", "meant")]


def test_a_known_entry_accepts_one_difference_or_those_that_its_text_names():
    found = [
        Finding(step=1, phase="load", name="data", cause=cause, cause_kind="template") for cause in ("a", "b", "bb")
    ]
    for text, left in ((None, ["b", "bb"]), ("b", ["a"])):
        failing, _ = sort_known(found, [KnownDivergence(name="data", text=text, reason="meant")])
        assert [each.cause for each in failing] == left


def test_the_key_that_changes_the_masks_is_named(pair):
    finding = Finding(step=1, phase="load", name="data", cause="", cause_kind="masking")
    advised(pair("sides.torch.options.loss_scale=last_round"), finding)
    assert (finding.recipe["torch"].key, finding.recipe["torch"].value) == ("loss_scale (with template)", "last_round")


@pytest.mark.parametrize("rate", [0, 0.001])
def test_a_routers_bias_is_aligned_by_stopping_it(pair, rate):
    name = "mlp.gate.e_score_correction_bias"
    finding = Finding(step=1, phase="update", name=name, tensor=name, cause="", cause_kind="buffer")
    assert "recipe.router_bias_rate" not in advised(
        pair(f"sides.paddle.options.moe_router_bias_update_rate={rate}"), finding
    )
    assert {side: key.aligned for side, key in finding.recipe.items() if key.aligned is not None} == {"torch": 0}


def test_the_fused_cross_entropy_is_one_finding_with_its_key(pair):
    keys = "torch_dtype=float32", "bf16=false", "fp16=false"
    loaded = pair("sides.paddle.options.compute_type=float32", *(f"sides.torch.options.{key}" for key in keys))
    finding = Finding(step=1, phase="backward", name="loss", cause="", cause_kind="narrow-dtype")
    assert "recipe.loss_gradient_dtype" not in advised(loaded, finding)
    assert [(key.key, key.aligned) for key in finding.recipe.values()] == [("cross_entropy_loss_fusion", False)]


def test_schedules_are_compared_over_the_whole_run(pair):
    recipes = tuple(side.recipe for side in pair().recipes.values())[::-1]
    rates = [(step, 1e-4 / step) for step in range(1, 101)]
    late = [(step, rate * (1 + 1e-3 * (step >= 70))) for step, rate in rates]

    def compared(ours, known=()):
        return [(each.name, each.step) for each in compare_schedules(recipes, (ours, Drawn([], 100, rates)), known, 1)]

    assert compared(Drawn([], 100, rates)) == []
    assert compared(Drawn([], 100, late)) == [("learning_rates", 70)]
    assert compared(Drawn([], 99, rates[:-1])) == [("total_steps", 100)]
    assert compared(Drawn([], 99, rates[:-1]), {"epochs"}) == []


def test_only_a_whole_number_of_warm_up_steps_is_advised(pair):
    shares = "sides.torch.options.lr_warmup_fraction=0.025", "sides.paddle.options.warmup_ratio=0.025"
    keys = advised(pair(*shares, "sides.paddle.options.warmup_steps=0"))["recipe.warmup_steps"].recipe
    assert (keys["torch"].value, keys["torch"].aligned, keys["paddle"].aligned) == (2.5, 2, None)
    assert (keys["torch"].also, keys["paddle"].also) == ({"lr_warmup_fraction": None}, {})


@pytest.mark.parametrize(
    ("steps", "there", "length", "taken"), [(10, 999, 5, 40), (999, 999, 5, 256), (999, 30, 5, 28), (99, 99, 6000, 20)]
)
def test_rows_are_drawn_for_more_steps_than_train(pair, steps, there, length, taken):
    own = dataclasses.replace(job(pair(), "torch"), draw_to="rows.json")
    with pytest.raises(data.Enough):
        data.draw(own, [Row([1] * length, [], [], [], [])] * there, steps, float)
    assert len(Drawn.read(Path("rows.json")).rows) == taken


def test_a_resume_saves_and_loads_the_optimizer_whatever_the_recipe_says(pair):
    whole = job(pair("sides.torch.options.no_save_optim=true"), "torch")
    for first_step in (1, 3):
        own = dataclasses.replace(whole, handover="saved", first_step=first_step)
        swift_changes.adapt(copy := Copy(own.options, {"no_save_optim": False}), own)
        assert copy.keys["no_save_optim"] is False


def test_a_key_that_the_library_lacks_is_named_with_its_file():
    with pytest.raises(AlignError, match=r"a\.yaml: the installed ms-swift has no key sead; did you mean 'seed'"):
        Copy({"sead": 1}, {"seed": 0}).require_known_keys("ms-swift", "a.yaml")


@pytest.mark.parametrize(
    ("change", "causes", "gaps"),
    [
        (lambda rows: rows, [], 0),
        (lambda rows: [*rows[:14], rows[0], rows[15]], ["the data files differ from sample 15"], 0),
        (lambda rows: rows[:-1], ["the data files differ from sample 16"], 0),
        (lambda rows: [{"question": "a format that is not known"}], [], 1),
    ],
)
def test_data_files_are_compared_beyond_the_rows_that_run(pair, prepared, change, causes, gaps):
    chats = [json.loads(line)["messages"] for line in (prepared / "chat.jsonl").read_text().splitlines()]
    rows = change([{"src": [asked["content"]], "tgt": [answer["content"]]} for asked, answer in chats])
    Path("other.jsonl").write_text("\ufeff" + "".join(json.dumps(row) + "\r\n" for row in rows))
    loaded = pair("sides.paddle.options.train_dataset_path=other.jsonl")
    findings, untested = compare_files({name: side.recipe for name, side in loaded.recipes.items()}).beyond(0)
    assert ([finding.cause for finding in findings], len(untested)) == (causes, gaps)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["swift.yaml"], "is a trainer's recipe, not a case"),
        (["swift.yaml", "swift.yaml"], "are both recipes for ms-swift"),
        (["swift.yaml", "absent.yaml"], "absent.yaml"),
        (["swift.yaml", "model/tokenizer_config.json"], "config.json: is not a recipe for"),
        (["swift.yaml", "paddle.yaml", "--set", "train.lr=0.1"], "train.lr has no effect on a recipe"),
        (["swift.yaml", "paddle.yaml", "--set", "data.seed=1"], "`data` has no effect"),
        (["swift.yaml", "paddle.yaml", "--set", "sides.torch.parallel.tp=2"], "parallel has no effect"),
        (["swift.yaml", "paddle.yaml", "--set", "sides.paddle.options.stage=DPO"], "only the stages SFT and PT"),
        (["swift.yaml", "paddle.yaml", "--set", "sides.torch.options.tuner_type=lora_llm"], "only full and lora can"),
        (["swift.yaml", "paddle.yaml", "--set", "sides.torch.options.dataset=[no.jsonl]"], "no.jsonl: no such file"),
        (["swift.yaml", "paddle.yaml", "--set", "sides.paddle.options.do_train=null"], "trains nothing"),
        (["swift.yaml", "paddle.yaml", "--set", "sides.torch.options.model=./absent"], "swift.yaml: the model"),
        (["swift.yaml", "paddle.yaml", "--set", "sides.torch.options.lr=fast"], "lr must be a finite number"),
    ],
)
def test_what_cannot_run_is_refused(cli, prepared, words, cause):
    done = cli("run", *(prepared / word if word.endswith((".yaml", ".json")) else word for word in words))
    assert (done.status, cause in done.err) == (2, True), done.err


def test_a_refused_pair_does_not_leave_an_earlier_pass_as_the_latest(cli, prepared):
    files = prepared / "swift.yaml", prepared / "paddle.yaml"
    cli("run", *files)  # it finds no framework, and leaves a result
    cli("run", *files, "--set", "train.lr=0.1")
    assert "train.lr" in json.loads(Path("runs/recipes/latest/result.json").read_text())["error"]


def test_a_recipe_beside_a_backend_decides_the_batches(prepared):
    sides = {"torch": {"backend": "megatron"}, "paddle": {"recipe": str(prepared / "paddle.yaml")}}
    case = {"model": {"path": str(prepared / "model")}, "train": {"lr": 1e-4}, "sides": sides}
    Path("case.yaml").write_text(json.dumps(case))
    recipe = job(load_case("case.yaml", ["sides.paddle.options.gradient_accumulation_steps=3"]), "torch").recipe
    assert (recipe.microbatches, recipe.micro_batch_size, recipe.lr) == (3, 2, 1e-4)
