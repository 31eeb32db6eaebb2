import subprocess
import sys

import numpy as np
import pytest

from alignment.dump.dtypes import encode
from alignment.dump.keys import Key
from alignment.dump.writer import DumpWriter, Label
from alignment.result import Result

VALUES = np.random.default_rng(0).standard_normal((2, 8, 16))


def run(steps=2, **changes):
    """Key -> values of a small run. `changes` maps `name_step` to a function of that tensor's values."""
    tensors = {}
    for step in range(1, steps + 1):
        tensors |= {Key(step, 0, "output", name): VALUES for name in ("embed", "norm", "head")}
        tensors[Key(step, None, "loss", "loss")] = np.asarray(3 / step)
    return {key: changes.get(f"{key.name}_{key.step}", np.asarray)(values) for key, values in tensors.items()}


@pytest.fixture
def write(tmp_path):
    def write(side, tensors, dtype="float32", digests_only=False, **info):
        writer = DumpWriter(tmp_path / side, digests_only=digests_only)
        for key, values in tensors.items():
            writer.add(Label(key, dtype, f"{side}.{key.name}"), encode(values, dtype))
        writer.finish({"side": side, **info})
        return tmp_path / side

    return write


@pytest.fixture
def diff(cli):
    def diff(*arguments):
        ended = cli("diff", *arguments, "--json")
        return ended.status, ended.json

    return diff


def nudge(values):
    return values * (1 + 1e-6)


def test_equal_dumps_are_bitwise(write, diff):
    status, result = diff(write("torch", run(), backend="megatron"), write("paddle", run()), "--gate", "bitwise")
    assert (status, result["verdict"], result["compared"], result["evidence"]) == (0, "bitwise", 8, "tensors")
    assert list(result["sides"]) == ["torch", "paddle"]
    assert (result["sides"]["torch"]["backend"], result["sides"]["torch"]["losses"]) == ("megatron", {"1": 3, "2": 1.5})


def test_rounding_passes_its_own_gate_only(write, diff):
    a, b = write("torch", run()), write("paddle", run(norm_1=nudge))
    status, result = diff(a, b)
    assert (status, result["verdict"], result["findings"]) == (0, "rounding", [])
    assert result["max_error"] == pytest.approx(1e-6, rel=0.2)
    status, result = diff(a, b, "--gate", "bitwise")
    assert (status, result["verdict"], [each["name"] for each in result["findings"]]) == (1, "rounding", ["norm"])
    assert diff(a, b, "--limit", "1e-7")[1]["verdict"] == "diverged"


def test_a_wrong_second_step_is_named_with_both_native_names(write, diff, cli):
    a, b = write("torch", run()), write("paddle", run(norm_2=np.negative, head_2=np.negative))
    status, result = diff(a, b)
    first = result["findings"][0]
    assert (status, result["verdict"], result["differing"]) == (1, "diverged", 2)
    assert (first["step"], first["phase"], first["name"]) == (2, "forward", "norm")
    assert first["native"] == {"torch": "torch.norm", "paddle": "paddle.norm"}
    assert "step 2  forward  norm" in cli("diff", a, b).out


def test_an_isolated_dump_shows_the_origins_of_every_step(write, diff):
    b = write("paddle", run(norm_1=np.negative, head_2=np.negative), isolated=True)
    findings = diff(write("torch", run()), b)[1]["findings"]
    assert [(each["name"], each["isolated"]) for each in findings] == [("norm", True), ("head", True)]


def test_nan_on_both_sides_fails_with_valid_json(write, diff):
    spoilt = run(loss_2=lambda values: values * np.nan)
    status, result = diff(write("torch", spoilt), write("paddle", spoilt))
    assert (status, result["max_error"], result["sides"]["torch"]["losses"]["2"]) == (1, "nan", "nan")


@pytest.mark.parametrize("order", [1, -1])
def test_a_shorter_run_is_no_pass(write, diff, order):
    status, result = diff(*[write("torch", run(4)), write("paddle", run(2))][::order])
    assert (status, result["verdict"]) == (2, "error")
    assert "only torch" in result["error"] and "step 3 and 1 more, up to 4" in result["error"]


def test_a_tensor_on_one_side_is_an_error_that_suggests_its_partner(write, diff):
    renamed = {key._replace(name=key.name.replace("embed", "embeds")): values for key, values in run().items()}
    status, result = diff(write("torch", run()), write("paddle", renamed))
    assert status == 2
    assert "embed (output, step 1, microbatch 0) and 1 more; did you mean 'embeds'?" in result["error"]


def test_a_divergence_outranks_missing_tensors_but_does_not_hide_them(write, diff):
    status, result = diff(write("torch", run(3)), write("paddle", run(2, norm_1=np.negative)))
    assert status == 1
    assert any("step 3" in note for note in result["notes"])


def test_no_common_names(write, diff):
    status, result = diff(write("torch", run()), write("paddle", {Key(1, 0, "output", "other"): VALUES}))
    assert (status, result["compared"], "no tensor in common" in result["error"]) == (2, 0, True)


def test_empty_tensors_alone_prove_nothing(write, diff):
    empty = {Key(1, 0, "output", "x"): np.zeros((0, 3))}
    status, result = diff(write("torch", empty), write("paddle", empty))
    assert (status, "empty" in result["error"]) == (2, True)


def test_digests(write, diff):
    a = write("torch", run(), digests_only=True)
    status, result = diff(a, write("same", run()), "--gate", "bitwise")
    assert (status, result["verdict"], result["evidence"]) == (0, "bitwise", "digests")
    b = write("paddle", run(norm_2=nudge), digests_only=True)
    status, result = diff(a, b)
    assert (status, result["verdict"]) == (2, "error")
    assert "norm (output, step 2, microbatch 0): the digests differ" in result["error"]
    status, result = diff(a, b, "--gate", "bitwise", "--waive", "*: no")
    assert (status, result["findings"][0]["name"], result["findings"][0]["step"]) == (1, "norm", 2)


def test_precisions_are_compared_only_on_request(write, diff):
    a, b = write("torch", run(), "float64", precision="lifted"), write("paddle", run(), precision="float32")
    status, result = diff(a, b)
    assert (status, "lifted on torch and float32 on paddle" in result["error"]) == (2, True)
    status, result = diff(a, b, "--limit", "1e-6")
    assert (status, result["verdict"]) == (0, "rounding")
    assert any("float64 against float32" in note for note in result["notes"])


def test_a_dump_against_itself_says_so(write, diff):
    a = write("torch", run())
    result = diff(a, a / ".." / "torch")[1]
    assert (result["verdict"], "would prove nothing" in result["error"]) == ("error", True)


def test_a_waiver_covers_rounding_in_the_named_tensors_and_nothing_else(write, diff):
    a, flags = write("torch", run()), ("--gate", "bitwise", "--waive", "lo*: summed in another order")
    status, result = diff(a, write("loss", run(loss_1=nudge)), *flags)
    assert (status, result["verdict"]) == (0, "rounding")
    assert [(each["name"], each["accepted"]) for each in result["accepted"]] == [("loss", "summed in another order")]
    assert diff(a, write("norm", run(loss_1=nudge, norm_2=nudge)), *flags)[0] == 1
    assert diff(a, write("wrong", run(loss_1=np.negative)), *flags)[0] == 1


@pytest.mark.parametrize(
    "flag", [("--limit", "nan"), ("--limit", "1"), ("--limit", "-1"), ("--limit", "x"), ("--waive", "loss")]
)
def test_bad_flags(write, diff, flag):
    status, result = diff(write("torch", run()), write("paddle", run()), *flag)
    assert (status, flag[0] in result["error"]) == (2, True)


def test_unset_shell_variables_do_not_compare_the_working_folder_with_itself(write, cli, monkeypatch):
    monkeypatch.chdir(write("torch", run()))
    done = cli("diff", "", "")
    assert (done.status, "empty string" in done.err) == (2, True)


def test_the_saved_result_never_outlives_a_later_failure(write, diff, tmp_path):
    a, out = write("torch", run()), tmp_path / "out"
    assert diff(a, write("paddle", run()), "--out", out)[0] == 0
    assert (Result.load(out).verdict, len(Result.load(out).rows)) == ("bitwise", 8)
    assert diff(a, tmp_path / "absent", "--out", out)[0] == 2
    assert (Result.load(out).verdict, Result.load(out).rows) == ("error", [])


def test_odd_provenance_is_refused_by_name(write, diff):
    status, result = diff(write("torch", run(), parallel="tp2"), write("paddle", run()))
    assert (status, "info.parallel" in result["error"]) == (2, True)


def test_a_diff_loads_no_heavy_library(write):
    arguments = ["diff", str(write("torch", run())), str(write("paddle", run(norm_1=np.negative)))]
    code = f"import sys; from alignment.cli.main import main; main({arguments}); print(*sys.modules)"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert "DIVERGED" in lines[0]
    assert not {"pandas", "matplotlib", "yaml", "jinja2", "torch", "paddle"} & set(lines[-1].split())


def test_a_pass_says_what_it_did_not_test_and_a_failure_still_names_the_reference_code(write, diff):
    a = write("torch", run(), backend="megatron", precision="float32")
    gaps = " ".join(diff(a, write("paddle", run(norm_1=nudge), backend="paddle", precision="float32"))[1]["untested"])
    for words in ("own reference model and optimizer", "no gradient or updated weight", "fixed limits of float32"):
        assert words in gaps
    (gap,) = diff(a, write("formers", run(norm_1=np.negative), backend="paddleformers"))[1]["untested"]
    assert gap.startswith("formers ran align's own reference optimizer")
