import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment import locations
from alignment.case.identity import as_written, identity
from alignment.case.load import case_files, load_case
from alignment.case.plan import make_plan
from alignment.errors import AlignError

CASE = """\
model: {tiny: glm_moe_dsa}
train: {steps: 2, lr: 1e-6}
sides:
  torch: &side {backend: megatron, patch: fix.py}
  paddle: *side
"""


def plan(*overrides, case="glm52"):
    return make_plan(load_case(case, overrides))


@pytest.mark.parametrize("path", case_files(locations.bundled() / "configs"), ids=lambda p: p.stem)
def test_bundled_cases_keep_their_naming_rule(path):
    case = load_case(path).case
    assert list(case.sides) == ["torch", "paddle"]
    assert case.precision == {"fp32": "float32", "bf16": "bfloat16"}.get(path.stem.rpartition("_")[2], "lifted")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=2", "unknown key train.stepz; did you mean 'steps'"),
        ("model.rms_norm_epz=1e-6", "unknown key model.rms_norm_epz; did you mean 'rms_norm_eps'"),
        ("sides.paddle.model.rms_norm_epz=1e-6", "unknown key sides.paddle.model.rms_norm_epz"),
        ("sides.paddle.train.lrr=1", "unknown key sides.paddle.train.lrr"),
        ("sides.padle.patch=x.py", "no side 'padle'"),
        ("sides.paddle.patch=absent.py", "absent.py: no such file"),
        ("sides.paddle.train.steps=1", "both sides read the same batches"),
        ("train.steps=0", "train.steps: Input should be greater than 0"),
        ("train.steps=true", "train.steps"),
        ("train.lr=.nan", "train.lr"),
        ("train.steps", "expected KEY=VALUE"),
        ("precision.x=1", "precision holds a value"),
        ("model.hidden_size=big", "model.hidden_size must be like 64"),
        ("model.rms_norm_eps=.nan", "model.rms_norm_eps"),
        ("model.tiny=gpt2", "transformers must be asked about 'gpt2', and there is no torch environment"),
        ("model.tiny=3", "model needs `path`, or `tiny`"),
        ("model=null", "missing key model, which is needed because side torch is the backend megatron"),
        ("sides.torch.optimizer=paddle", "backend megatron has its own optimizer"),
        ("sides.paddle={backend: paddle, optimizer: paddle, parallel: {ep: 2}}", "runs on one rank"),
        ("model.path=./absent", "neither a folder nor a hub name"),
        ("capture.include=*.nothing", "matches no module"),
        ("capture.exclude=*", "leaves no module"),
        ("capture.steps=[]", "names none of the 100 steps"),
        ("sides.paddle.backend=transformers", "--set model.num_nextn_predict_layers=0"),
        ("sides.torch.parallel={tp: 3, sp: true}", r"attention heads \(4\) cannot be divided over tp=3"),
        ("sides.torch.parallel.tp=2", "needs sp: true"),
        ("sides.torch.parallel.pp=4", "stage 1 would start on layer 1, which shares"),
        ("sides.torch.parallel={pp: 2, vpp: 2}", "virtual stage 1 would start on layer 1, which shares"),
        ("sides.torch.parallel={pp: 2, vpp: 4}", "cannot be divided over pp=2 x vpp=4"),
        ("sides.torch.parallel={pp: 2, vpp: 2, dp: 2}", "must be a multiple of pp x dp"),
        ("sides.torch.parallel.vpp=2", "vpp=2 needs a pipeline"),
        ("sides.torch.parallel.ep=4", r"microbatches \(2\) cannot be divided over dp=4"),
        ("sides.paddle.parallel={pp: 2, vpp: 2}", "backend paddle does not support vpp"),
    ],
)
def test_a_bad_case_is_refused_with_its_cause(override, message):
    with pytest.raises(AlignError, match=message):
        plan(override)


def test_the_mtp_alias_sets_the_depth_and_may_not_conflict():
    assert plan("model.mtp_num_layers=0").sides["torch"].model.mtp_layers == 0
    with pytest.raises(AlignError, match=r"mtp_num_layers \(0\) conflicts"):
        plan("model.mtp_num_layers=0", "model.num_nextn_predict_layers=1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_case_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text(CASE)
    (tmp_path / "b.yaml").write_bytes(CASE.replace("\n", "\r\n").encode(encoding))
    assert load_case(tmp_path / "b.yaml").case == load_case(tmp_path / "a.yaml").case
    assert load_case(tmp_path / "b.yaml").case.train.lr == 1e-6


def test_paths_are_relative_to_where_they_were_written_and_an_alias_does_not_share_overrides(tmp_path, monkeypatch):
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/a.yaml").write_text(CASE)
    monkeypatch.chdir(tmp_path)
    sides = load_case("cases/a.yaml", ["sides.paddle.patch=try #2.py"]).case.sides
    assert (sides["torch"].patch, sides["paddle"].patch) == (f"{tmp_path}/cases/fix.py", f"{tmp_path}/try #2.py")


def test_backend_fills_in_an_open_side_and_may_not_contradict_the_case():
    assert load_case("glm52", ["sides.paddle.backend=null"], "paddle").case.sides["paddle"].backend == "paddle"
    with pytest.raises(AlignError, match="contradicts the case"):
        load_case("glm52", backend="transformers")


def test_both_sides_are_padded_for_the_more_demanding_layout():
    sides = plan("sides.torch.parallel={tp: 2, sp: true}").sides
    assert [side.recipe.pad_multiple for side in sides.values()] == [4, 4]


def test_identity_follows_the_case_and_not_one_side_or_the_step_count():
    base = identity(plan())
    assert identity(plan("train.steps=2", "sides.paddle.model.rms_norm_eps=1e-6")) == base
    for override, part in [("model.seed=1", "model"), ("data.seed=1", "data"), ("train.lr=0.1", "recipe")]:
        assert [name for name, value in identity(plan(override)).items() if value != base[name]] == [part]
        assert as_written(plan("train.steps=2", override)).changed == [part]


@given(
    st.sampled_from(
        ["model.", "model.index_topk_freq", "model.indexer_types", "train.lr", "data", "sides", "capture."]
    ),
    st.text(" .=[]{}:,*&!-01ae", max_size=8),
)
def test_any_override_gives_a_plan_or_a_clear_error(key, value):
    try:
        assert plan(f"{key}={value}").sides
    except AlignError as error:
        assert "glm52" in str(error) or "--set" in str(error)


@pytest.mark.parametrize("override", ["train.seed=0", "sides.torch.train.seed=0", f"sides.paddle.train.seed={2**32}"])
def test_a_seed_that_a_backend_rejects_is_refused_with_the_case(override):
    with pytest.raises(AlignError, match=f"cannot run: backend .* needs a {override.partition('=')[0]} from"):
        plan(override)


def test_seed_0_is_allowed_on_the_sides_where_it_works():
    assert plan("train.seed=0", "sides.torch.train.seed=1").sides["paddle"].recipe.seed == 0


def test_a_waiver_of_everything_at_any_size_is_refused_before_anything_runs(cli, tmp_path):
    done = cli("run", "glm52", "--out", tmp_path, "--set", 'waive=[{name: "*", bound: 1.0e+30, reason: x}]')
    assert done.status == 2 and "would pass a tensor of zeros" in done.err
