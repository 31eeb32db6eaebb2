import itertools

import numpy as np
import pytest

from alignment.compare.diff import diff_dumps
from alignment.dump.dtypes import encode
from alignment.dump.keys import Key
from alignment.dump.reader import open_dump
from alignment.dump.writer import DumpWriter, Label, Place
from alignment.errors import AlignError
from alignment.pairing.dumps import pair_dumps

EXPERTS = 3


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()

    def written(tensors, *, frozen=(), table=True, digests_only=False, settings=None, dtypes=None, **info):
        path = tmp_path / f"dump{next(numbers)}"
        writer = DumpWriter(path, digests_only=digests_only)
        for key, array in tensors.items():
            dtype = (dtypes or {}).get(key.kind, "float32")
            writer.add(Label(key, dtype, key.name), encode(np.asarray(array), dtype))
        names = [key.name for key in tensors if key.kind == "weight" and table]
        roles = {name: {"role": "frozen" if name in frozen else "trained", "paired": "by name"} for name in names}
        writer.finish({"backend": "capture", "precision": "float32", **info}, settings, parameters=roles)
        return open_dump(path)

    return written


def parameters(rng):
    """Each a stack of its weight, its gradient and its updated value."""
    shapes = {"embed.weight": (11, 8), "head.weight": (11, 8)}
    for at in ("layers.0", "layers.1"):
        shapes |= {f"{at}.norm.weight": (8,), f"{at}.mlp.router.weight": (EXPERTS, 8)}
        shapes |= {f"{at}.attn.{member}.weight": (rows, 8) for member, rows in zip("qkvo", (8, 4, 4, 8), strict=True)}
        for expert, member in itertools.product(range(EXPERTS), ("gate", "up", "down")):
            shapes[f"{at}.mlp.experts.{expert}.{member}.weight"] = (8, 6) if member == "down" else (6, 8)
    arrays = {name: rng.standard_normal((3, *shape), np.float32) for name, shape in shapes.items()}
    for name in (name for name in arrays if "norm" in name):
        arrays[name][0] = 1
    return arrays


def disguised(arrays, rng):
    """The same parameters as another framework might hold them."""
    arrays = dict(arrays)
    for members, whole in ((("q", "k", "v"), "qkv"), (("gate", "up"), "both")):
        groups = rng.choice([0, 1, 2])
        for first in [name for name in arrays if f".{members[0]}." in name and groups]:
            parts = [arrays.pop(first.replace(f".{members[0]}.", f".{member}.")) for member in members]
            fused = np.concatenate([part.reshape(3, groups, -1, 8) for part in parts], 2)
            arrays[first.replace(f".{members[0]}.", f".{whole}.")] = fused.reshape(3, -1, 8)
    turned = {step for step in ("q", "qkv", "o", "router", "gate", "both", "down", "head") if rng.random() < 0.5}
    arrays = {name: each.swapaxes(1, 2) if name.split(".")[-2] in turned else each for name, each in arrays.items()}
    for first in [name for name in arrays if "experts.0" in name] * (rng.random() < 0.5):
        planes = [arrays.pop(first.replace("experts.0", f"experts.{expert}")) for expert in range(EXPERTS)]
        arrays[first.replace("experts.0", "experts").removesuffix(".weight")] = np.stack(planes, 1)
    steps = sorted({step for name in arrays for step in name.split(".") if not step.isdigit()})
    new = {step: f"x{number}" for number, step in enumerate(steps) if step != "weight" and rng.random() < 0.5}
    return {".".join(new.get(step, step) for step in name.split(".")): each for name, each in arrays.items()}


def step_of(arrays):
    kinds = enumerate(("weight", "grad", "updated"))
    return {Key(1, None, kind, name): each[at] for at, kind in kinds for name, each in arrays.items()}


def both_ways(a, b):
    return diff_dumps(a, b), diff_dumps(b, a)


@pytest.mark.parametrize("seed", range(24))
def test_any_disguise_passes_and_hides_no_fault(write, seed):
    rng = np.random.default_rng(seed)
    arrays = parameters(rng)
    plain = write(step_of(arrays))

    def other(arrays):
        return disguised(arrays, np.random.default_rng(seed))

    assert [result.verdict for result in both_ways(plain, write(step_of(other(arrays))))] == ["bitwise"] * 2

    name = rng.choice(list(arrays))
    changed = arrays | {name: arrays[name].copy()}
    changed[name][0].flat[rng.integers(changed[name][0].size)] += 1
    swapped = {name: arrays[name.replace("1.mlp.experts.0", "1.mlp.experts.2")] for name in arrays}
    swapped |= {name: arrays[name.replace("experts.2", "experts.0")] for name in arrays if "1.mlp.experts.2" in name}
    for faulty in (changed, swapped):
        for result in both_ways(plain, write(step_of(other(faulty)))):
            assert (result.exit_status, result.findings[0].phase) == (1, "load")
            assert not [row for row in result.rows if row.status == "missing"]

    dropped = other(arrays)
    del dropped[rng.choice(list(dropped))]
    assert [result.exit_status for result in both_ways(plain, write(step_of(dropped)))] == [1, 1]


def run(steps=(1,), module="fc"):
    tensors = {}
    for step in steps:
        weight, updated = (np.random.default_rng(each).standard_normal((4, 6)) for each in (step, step + 1))
        rng, first = np.random.default_rng([0, step]), step - steps[0] + 1
        tensors |= {Key(1, None, "weight", f"{module}.weight"): weight} if first == 1 else {}
        for kind in ("input", "output", "output_grad", "input_grad"):
            tensors[Key(first, 0, kind, module)] = rng.standard_normal((2, 3, 4))
        tensors[Key(first, None, "loss", "loss")] = rng.random()
        tensors[Key(first, None, "grad", f"{module}.weight")] = rng.standard_normal((4, 6))
        tensors[Key(first, None, "updated", f"{module}.weight")] = updated
    return tensors


def without(tensors, *kinds):
    return {key: array for key, array in tensors.items() if key.kind not in kinds}


def test_a_renamed_dump_keeps_its_digests_and_its_settings_follow(write):
    a, b = write(run()), write(run(module="proj"), settings={"proj": {"eps": 1.0}, "optimizer": {"adam_eps": 2.0}})
    _, paired = pair_dumps(a, b)
    assert {key: each.digest for key, each in paired.tensors.items()} == {k: t.digest for k, t in a.tensors.items()}
    assert paired.settings == {"fc": {"eps": 1.0}, "optimizer": {"adam_eps": 2.0}}
    assert paired.parameters == {"fc.weight": {"role": "trained", "paired": "by value"}}
    assert paired.tensors[Key(1, 0, "output", "fc")].native == "proj"
    assert pair_dumps(a, paired)[1].tensors == paired.tensors


def test_equal_dumps_and_other_tools_files_come_back_as_they_are(write):
    a = write(run())
    for b in (write(run()), write(run(module="proj"), backend=""), write(run(), digests_only=True)):
        first, second = pair_dumps(a, b)
        assert first is a
        assert second is b
    result = diff_dumps(a, write(run(module="proj"), digests_only=True))
    assert not result.passed
    assert any("pairing them by value needs" in note for note in result.notes)


def test_axes_are_found_under_another_name_but_a_transpose_under_the_same_name_fails(write):
    def first_axes_swapped(tensors):
        return {key: each.swapaxes(0, 1) if key.micro == 0 else each for key, each in tensors.items()}

    def square(tensors):
        return {key: each[:, :2] if key.micro == 0 else each for key, each in tensors.items()}

    assert diff_dumps(write(run()), write(first_axes_swapped(run()))).passed
    assert diff_dumps(write(square(run())), write(first_axes_swapped(square(run(module="proj"))))).passed
    assert diff_dumps(write(square(run())), write(first_axes_swapped(square(run())))).exit_status == 1


@pytest.mark.parametrize(("info", "status"), [({}, 0), ({"isolated": True}, 1), ({"backend": "megatron"}, 1)])
def test_what_a_trainer_has_paired_is_not_paired_again(write, info, status):
    turned = {key: each.T if key.name == "fc.weight" else each for key, each in run().items()}
    assert diff_dumps(write(run(), backend="paddle"), write(turned, **info)).exit_status == status


def test_unequal_copies_of_a_moved_tensor_still_fail(write, tmp_path):
    for rank in range(2):
        writer = DumpWriter(tmp_path / "ranks", rank=rank, world_size=2)
        for key, array in run(module="proj").items():
            array = np.float32(array).T if key.name == "proj.weight" else np.float32(array)
            place = Place(array.shape, (0,) * array.ndim)
            writer.add(Label(key, "float32", place=place), array + np.float32(rank * (key.kind == "grad")))
        writer.finish({"backend": "capture"})
    result = diff_dumps(write(run()), open_dump(tmp_path / "ranks"))
    assert [(row.key.kind, row.problem) for row in result.rows if row.status == "diverged"] == [("grad", "copies")]


EXTRAS = [
    Key(1, 0, "output", "act"),
    Key(1, 0, "batch", "position_ids"),
    Key(1, 0, "loss", "aux_loss"),
    Key(1, None, "optimizer", "optimizer.grad_norm"),
]


@pytest.mark.parametrize("key", EXTRAS, ids=str)
def test_a_one_sided_tap_is_listed_and_matters_only_with_a_nan(write, key):
    for result in both_ways(write(run(), side="a"), write(run() | {key: 1.0}, side="b")):
        assert result.passed
        assert result.not_compared == [f"1 tensor that only b has: {key.name}"]
    assert not any(result.passed for result in both_ways(write(run()), write(run() | {key: np.nan})))


def test_a_one_sided_mask_is_no_nan(write):
    assert diff_dumps(write(run()), write(run() | {EXTRAS[0]: [0, -np.inf]})).passed


@pytest.mark.parametrize("kind", ["weight", "grad", "updated", "loss", "output_grad", "input_grad"])
def test_what_may_be_a_fault_is_never_set_aside(write, kind):
    assert not any(result.passed for result in both_ways(write(run()), write(without(run(), kind))))


def test_a_tap_that_is_absent_from_one_step_is_missing(write):
    tensors = run((1, 2))
    del tensors[Key(2, 0, "input", "fc")]
    assert not diff_dumps(write(run((1, 2))), write(tensors)).passed


def test_a_hollow_comparison_does_not_pass(write):
    losses = without(run(), "input", "output", "input_grad", "output_grad", "grad")
    assert not diff_dumps(write(without(run(), "grad")), write(losses)).passed


def test_when_an_absent_gradient_proves_nothing(write):
    whole, cut = write(run()), without(run(), "input_grad")
    assert diff_dumps(whole, write(cut, input_grads="unshared")).passed
    assert not diff_dumps(write(run(), input_grads="unshared"), write(cut)).passed
    assert not diff_dumps(whole, write(without(run(), "output_grad"), input_grads="unshared")).passed
    assert diff_dumps(whole, write(cut, table=False)).passed
    frozen = {Key(1, None, kind, "table.weight"): np.arange(3) for kind in ("weight", "updated")}
    assert diff_dumps(*(write(each | frozen, frozen=["table.weight"]) for each in (run(), cut))).passed


def test_the_taps_of_a_module_that_one_side_lacks_stay(write):
    extra = {Key(1, None, "weight", "extra.fc.weight"): np.arange(3), Key(1, 0, "output", "extra.act"): np.arange(3)}
    a, _ = pair_dumps(write(run() | extra), write(run()))
    assert extra.keys() <= a.tensors.keys()


@pytest.mark.parametrize("module", ["fc", "proj"])
def test_a_resumed_run_lines_up_with_an_unbroken_one(write, module):
    unbroken = write(run((1, 2, 3, 4)), side="whole")
    for result in both_ways(unbroken, write(run((3, 4), module), resumed_after=2, side="late")):
        assert result.verdict == "bitwise"
        assert {row.key.step for row in result.rows} == {3, 4}
        assert result.not_compared == ["steps 1 to 2 of whole, from before late was resumed"]
        assert any("late was resumed after step 2" in note for note in result.notes)
    for steps, after, status in (((3,), 2, 2), ((3, 4, 5), 2, 2), ((2, 3), 2, 1)):
        assert diff_dumps(unbroken, write(run(steps, module), resumed_after=after)).exit_status == status
    with pytest.raises(AlignError, match="no step in common"):
        diff_dumps(unbroken, write(run((5,), module), resumed_after=4))


def test_a_resumed_weight_is_its_master_rounded(write):
    how = {"dtypes": {"weight": "bfloat16"}, "precision": "bfloat16"}
    assert diff_dumps(write(run((1, 2)), **how), write(run((2,)), resumed_after=1, **how)).verdict == "bitwise"


def test_a_bad_count_of_steps_is_refused(write, cli):
    done = cli("diff", write(run()).path, write(run(), resumed_after="two").path)
    assert done.status == 2
    assert "resumed_after" in done.err
    assert "internal" not in done.err


def test_show_prints_what_was_paired_with_what(write, cli):
    a, b = write(run() | {EXTRAS[0]: 1.0}).path, write(run(module="proj")).path
    pairs = cli("show", b, "--against", a, "--json").json["pairs"]
    assert [(each["native"], each["paired_with"], each["how"]) for each in pairs["parameters"]] == [
        ("proj.weight", ["fc.weight"], "by value")
    ]
    assert [(each["kind"], each["paired_with"]) for each in pairs["taps"]] == [("input", ["fc"]), ("output", ["fc"])]
    assert [(each["dump"], each["name"]) for each in pairs["unpaired"]] == [(str(a), "act")]
    lines = [line.split() for line in cli("show", b, "--against", a).out.splitlines()]
    assert ["proj.weight", "fc.weight", "by", "value"] in lines
    assert cli("show", b, "--json").json["pairs"]["parameters"][0]["how"] == "by name"
    assert cli("show", b, "proj", "--against", a).status == 2
    assert cli("show", b, "--against", write(run(), backend="").path).status == 2


def test_show_pairs_a_side_folder_with_the_other_side_of_its_run(write, cli, tmp_path):
    for folder, module in {"one": "fc", "two": "proj", "one.isolated": "other"}.items():
        (side := tmp_path / "run" / folder).mkdir(parents=True)
        (side / "job.json").write_text('{"side": "", "backend": "", "run": ""}')
        write(run(module=module), side=folder[:3]).path.rename(side / "dump")
    shown = cli("show", tmp_path / "run" / "two", "--json").json
    assert shown["against"].endswith("one")
    assert shown["pairs"]["parameters"][0]["paired_with"] == ["fc.weight"]
    assert shown["tensors"]


def with_experts(rows, name="experts", scale=1):
    tokens, tensors = np.random.default_rng(0).standard_normal((6, 4)), run()
    for number, taken in enumerate(rows):
        tensors |= step_of({f"{name}.{number}.weight": np.random.default_rng(number).standard_normal((3, 4, 4))})
        tensors[Key(1, None, "grad", f"{name}.{number}.weight")] *= scale
        if taken is not None:
            tensors |= {Key(1, 0, kind, f"{name}.{number}"): tokens[taken] for kind in ("input", "output")}
    return tensors


@pytest.mark.parametrize("rows", [[[2, 0, 1], None], [list(range(6))] * 2, [[0, 1, 2], []]])
def test_experts_may_get_their_tokens_in_any_order_and_number(write, rows):
    a = write(with_experts([[0, 1, 2], None]))
    for result in both_ways(a, write(with_experts(rows))):
        assert result.passed
        assert "experts, which get their tokens in another order" in result.model_dump_json()
    assert not any(result.passed for result in both_ways(a, write(with_experts(rows, scale=2))))


def test_other_modules_may_not_and_nor_may_an_expert_change_them(write):
    assert not diff_dumps(*(write(with_experts([rows], "layers")) for rows in ([0, 1, 2], [2, 0, 1]))).passed
    changed = with_experts([[0, 1, 2]])
    changed[Key(1, 0, "output", "experts.0")] *= 2
    assert diff_dumps(write(with_experts([[0, 1, 2]])), write(changed)).findings[0].name == "experts.0"
