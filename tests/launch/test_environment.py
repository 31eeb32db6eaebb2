import json
import os
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment import locations
from alignment.errors import AlignError
from alignment.launch import profiles
from alignment.launch.agents.redact import Redactor, is_secret
from alignment.launch.environment import announced, matches
from alignment.launch.workers import run_command

TP2 = "sides.torch.parallel={tp: 2}"
CUDA = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring", "NVIDIA_TF32_OVERRIDE": "0"}
ROCM = {"ROCBLAS_DEFAULT_ATOMICS_MODE": "0", "NCCL_ALGO": "Ring"}
ROCM |= {"TE_HIPBLASLT_TUNING_RUN_COUNT": "0", "TE_HIPBLASLT_TUNING_ALGO_COUNT": "0"}
KUNLUNXIN = {"PLATFORM": "kunlunxin", "TE_FL_SKIP_CUDA": "1", "TE_FL_PREFER": "vendor", "SKIP_CUDA_BUILD": "1"}
KUNLUNXIN |= {"NVTE_WITH_CUDA": "0", "NVTE_WITH_MACA": "0", "TE_WITH_NCCL": "0", "NCCL_ALGO": "Ring"}
TORCH = {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1"}
TORCH |= {"USE_ACCURACY_COMPATIBLE": "1"}
PADDLE = {
    f"FLAGS_{n}": "1" for n in ("cudnn_deterministic", "embedding_deterministic", "use_accuracy_compatible_kernel")
}
CONTRACT = {*CUDA, *ROCM, *KUNLUNXIN, *TORCH, *PADDLE}


def contract(seen):
    return {name: value for name, value in seen.items() if name in CONTRACT}


def run_script(bench, side, *argv):
    run_command(side, argv, {}, bench.logs, timeout=60, on_progress=print, cancel=threading.Event())
    return (bench.logs / "workerlog.0").read_text()


@pytest.mark.parametrize(("name", "expected"), {"cpu": {}, "cuda": CUDA, "rocm": ROCM, "kunlunxin": KUNLUNXIN}.items())
def test_a_detected_platform_gives_its_variables_and_no_others(bench, machine, name, expected):
    machine(name)
    side = bench.prepare()
    assert (side.platform, side.device) == (name, "cpu" if name == "cpu" else "cuda")
    assert contract(bench.received(side)) == expected | TORCH


@pytest.mark.parametrize(("name", "expected"), {"cpu": {}, "cuda": CUDA, "rocm": ROCM, "kunlunxin": KUNLUNXIN}.items())
def test_a_chosen_platform_holds_on_the_cpu(bench, name, expected):
    side = bench.prepare("paddle", platform=name)
    assert side.device == "cpu"
    assert bool(side.notes) == (name != "cpu")
    assert contract(bench.received(side)) == expected | PADDLE


def test_max_connections_is_for_megatron_tensor_parallel_only(bench, machine, monkeypatch):
    machine("cuda")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    assert bench.received(bench.prepare("torch", TP2), rank=1)["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in bench.received(bench.prepare("torch"))
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in bench.prepare("paddle", "sides.paddle.parallel={tp: 2}").recorded


def test_switching_determinism_and_accuracy_off(bench):
    side = bench.prepare(
        "torch", "deterministic_mode=false", "sides.torch.use_accuracy_compatible=false", platform="cuda"
    )
    assert contract(bench.received(side)) == {"USE_ACCURACY_COMPATIBLE": "0"}


def test_each_layer_overrides_those_before_it(bench, monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "shell")
    bench.write("mine.yaml", "extends: cuda\nenv: {all: {NCCL_ALGO: platform}}")
    bench.write("hooks/megatron/a.sh", "echo env.NCCL_ALGO=hook")
    overrides = ["launch={platform: mine.yaml, hooks: hooks, env: {NCCL_ALGO: case}}"]
    side = bench.prepare("torch", *overrides, env=(("NCCL_ALGO", "flag"),))
    setting, history = side.environment.settings["NCCL_ALGO"], []
    while setting:
        history.append((setting.layer, setting.value))
        setting = setting.replaced
    assert history[::-1] == [
        ("shell", "shell"),
        ("platform", "platform"),
        ("determinism", "Ring"),
        ("case", "case"),
        ("hook megatron/a.sh", "hook"),
        ("command line", "flag"),
    ]
    assert bench.received(side)["NCCL_ALGO"] == "flag"
    assert any("overrides NCCL_ALGO" in note for note in side.notes)


def test_defaults_give_way_to_the_shell(bench, monkeypatch):
    assert bench.received(bench.prepare())["OMP_NUM_THREADS"] == "1"
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("TE_FL_PREFER", "reference")
    side = bench.prepare(platform="kunlunxin")
    for environment in (bench.received(side), side.recorded):
        assert (environment["OMP_NUM_THREADS"], environment["TE_FL_PREFER"]) == ("2", "reference")


def test_another_jobs_rendezvous_is_not_inherited(bench, monkeypatch):
    for name in ("PADDLE_TRAINER_ENDPOINTS", "PADDLE_TRAINERS_NUM", "PADDLE_ELASTIC_NP", "RANK", "MASTER_ADDR"):
        monkeypatch.setenv(name, "7")
    assert not [name for name in bench.received(bench.prepare("paddle")) if matches(name, ["PADDLE_*", "RANK"])]
    seen = bench.received(bench.prepare("torch"))
    assert (seen["RANK"], seen["WORLD_SIZE"], seen["MASTER_ADDR"]) == ("0", "1", "127.0.0.1")


def test_what_is_recorded_is_the_same_for_two_runs(bench, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    first = bench.prepare()
    bench.folder = bench.write("again/case.yaml", bench.case.read_text()).parent
    monkeypatch.setenv("IRRELEVANT", "1")
    assert bench.prepare().recorded == first.recorded
    assert first.recorded["ATEN_CPU_CAPABILITY"] == "avx2"


def test_our_package_comes_first_and_brings_nothing_with_it(bench, monkeypatch):
    bench.write("stale/alignment/__init__.py", "raise SystemExit('stale')")
    bench.write("alignment/__init__.py", "raise SystemExit('in the working folder')")
    monkeypatch.setenv("PYTHONPATH", f"stale{os.pathsep}{locations.PACKAGE.parent}")
    code = """
        import alignment, importlib.util
        first, *rest = os.environ["PYTHONPATH"].split(":")
        found = [os.path.realpath(alignment.__path__[0]), os.listdir(first), rest, importlib.util.find_spec("pydantic")]
        progress(json.dumps(found))
    """
    bench.run(bench.prepare(), code)
    assert json.loads(bench.progress[0]) == [str(locations.PACKAGE), ["alignment"], [str(bench.folder / "stale")], None]


def test_auto_takes_the_cpu_when_gpus_are_too_few_and_cuda_does_not(bench, machine):
    with pytest.raises(AlignError, match="device: cuda, and this machine has no GPU"):
        bench.prepare("torch", "sides.torch.device=cuda")
    machine("cuda", gpus=1)
    side = bench.prepare("torch", TP2)
    assert (side.device, side.platform, side.recorded["CUDA_VISIBLE_DEVICES"]) == ("cpu", "cpu", "")
    assert "sees 1 of the 2 GPUs" in side.notes[0]
    assert bench.prepare("paddle").device == "cpu"
    with pytest.raises(AlignError, match="sees 1 of the 2 GPUs"):
        bench.prepare("torch", TP2, "sides.torch.device=cuda")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("driver", "cannot use the GPU: CUDA error: the driver is at fault"),
        ("kernel", "cannot use the GPU: CUDA error: the kernel is at fault"),
        ("driver crashes", "exited with status 139"),
    ],
)
def test_gpus_that_are_counted_but_do_not_work_are_not_used(bench, machine, monkeypatch, fault, reason):
    machine("cuda")
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    side = bench.prepare()
    assert side.device == "cpu" and reason in side.notes[0]
    with pytest.raises(AlignError, match=f"asks for device: cuda, and .*{reason}"):
        bench.prepare("torch", "sides.torch.device=cuda")


def test_a_cpu_build_and_hidden_gpus_are_named(bench, machine, monkeypatch):
    machine("cuda", gpus=0)
    assert bench.prepare("paddle").notes[0].endswith("paddle 3.0 is a CPU build")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert bench.prepare().notes[0].endswith("(CUDA_VISIBLE_DEVICES is '')")


@pytest.mark.stack
def test_the_real_frameworks_say_why_they_cannot_use_a_hidden_gpu(real_stacks):
    platform = real_stacks.write("anywhere.yaml", "detect: [/dev/null]")
    for name in ("torch", "paddle"):
        side = real_stacks.prepare(name, platform=str(platform), env=(("CUDA_VISIBLE_DEVICES", ""),))
        assert side.device == "cpu"
        assert any(words in side.notes[0] for words in ("CPU build", "NVIDIA driver", "No CUDA GPUs", "sees 0"))


def test_a_machine_without_gpus_is_known_without_importing_torch(bench, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(bench.write("path/torch/__init__.py", "raise SystemExit(3)").parents[1]))
    assert bench.prepare().device == "cpu"


def test_interpreters(bench, monkeypatch):
    assert bench.prepare().python == str(bench.python)
    with pytest.raises(AlignError, match=r"nowhere: no such interpreter \(sides.torch.python\)"):
        bench.prepare("torch", "sides.torch.python=nowhere")
    with pytest.raises(AlignError, match=r"has no torch, megatron\.core"):
        bench.prepare("torch", f"sides.torch.python={sys.executable}")
    monkeypatch.delenv("ALIGN_TORCH_PYTHON")
    monkeypatch.setenv("ALIGN_ENVS", str(bench.folder))
    with pytest.raises(AlignError, match="align setup"):
        bench.prepare()


@pytest.mark.parametrize(
    ("choice", "text", "message"),
    [
        ("rocn", "", "did you mean 'rocm'"),
        ("p.yaml", "extends: tpu", "no bundled platform named 'tpu'"),
        ("p.yaml", "env: {megatrn: {A: 1}}", "env.megatrn"),
        ("p.yaml", "defualts: {}", "did you mean 'defaults'"),
        ("p.yaml", "env: {all: {'A=B': 1}}", "cannot be put in an environment"),
    ],
)
def test_a_bad_platform_is_refused(bench, choice, text, message):
    bench.write("p.yaml", text)
    with pytest.raises(AlignError, match=message):
        bench.prepare(platform=choice)


def test_a_fork_gets_the_argument_that_it_lacks_without_being_edited(bench):
    trainer = """
        import argparse, sibling
        parser = argparse.ArgumentParser()
        parser.add_argument("--steps")
        %s
        args = parser.parse_args()
        print(__name__, args.steps, args.no_shared_fs)
    """
    bench.write("fork/sibling.py", "")
    lacks = bench.write("fork/pretrain_gpt.py", trainer % "")
    has = bench.write("fork/newer.py", trainer % "parser.add_argument('--no-shared-fs', default='its own')")
    as_command = "sides.torch={command: [python]}"
    side = bench.prepare("torch", as_command, platform="kunlunxin")
    assert run_script(bench, side, sys.executable, "-u", str(lacks), "--steps=3") == "__main__ 3 False\n"
    assert run_script(bench, side, sys.executable, str(has)) == "__main__ None its own\n"
    with pytest.raises(AlignError, match="no attribute 'no_shared_fs'"):
        run_script(bench, bench.prepare("torch", as_command), sys.executable, str(lacks))


def test_a_command_gets_the_variables_of_both_frameworks(bench):
    side = bench.prepare("torch", "sides.torch={command: [env]}", platform="cuda")
    seen = dict(line.partition("=")[::2] for line in run_script(bench, side, "env").splitlines())
    assert contract(seen) == CUDA | TORCH | PADDLE
    assert "RANK" not in seen


def test_hooks_run_in_order_and_see_what_earlier_ones_set(bench):
    bench.write("hooks/z.sh", 'read -r _; echo "env.TRAIL=all"')
    bench.write("hooks/megatron/20-b.sh", 'echo "env.TRAIL=$TRAIL b=\'$ALIGN_BACKEND\'"; echo "said env.NOT=1"')
    bench.write("hooks/megatron/10-a.sh", 'printf "no line end" >&2; printf "env.TRAIL=%s a\\r\\n" "$TRAIL"')
    bench.write("hooks/megatron/prepare.py", "import os, torch; print(f'env.TRAIL={os.environ[\"TRAIL\"]} prepare')")
    bench.write("hooks/paddle/00-other.sh", "exit 1")
    seen = bench.received(bench.prepare(hooks=str(bench.folder / "hooks")))
    assert seen["TRAIL"] == "all a b='megatron' prepare"
    assert "NOT" not in seen


@pytest.mark.parametrize(
    ("script", "message"), [("echo no disk >&2; exit 3", "status 3\n +no disk"), ("sleep 600", "nothing for 1 s")]
)
def test_the_first_hook_to_fail_stops_the_run(bench, script, message):
    bench.write("hooks/megatron/10-bad.sh", script)
    bench.write("hooks/megatron/20-later.sh", "touch later")
    with pytest.raises(AlignError, match=rf"10-bad\.sh .*{message}"):
        bench.prepare("torch", "launch.hooks=hooks", "timeout=1" if "sleep" in script else "timeout=60")
    assert not list(bench.folder.rglob("later"))
    assert not bench.survivors()


def test_hooks_that_would_never_run_are_refused(bench):
    with pytest.raises(AlignError, match="no such folder of hooks"):
        bench.prepare("torch", "launch.hooks=hooks")
    bench.write("hooks/megatorn/a.sh", "")
    with pytest.raises(AlignError, match="did you mean 'megatron'"):
        bench.prepare("torch", "launch.hooks=hooks")


def test_the_environments_own_cudnn_comes_first(bench, machine, monkeypatch):
    machine("cuda")
    cudnn = bench.write("path/nvidia/cudnn/__init__.py", "").parent
    monkeypatch.setenv("PYTHONPATH", str(bench.folder / "path"))
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/cuda/lib")
    assert bench.received(bench.prepare())["LD_LIBRARY_PATH"] == f"{cudnn}/lib:/opt/cuda/lib"


def test_secrets_reach_the_worker_and_nothing_else(bench, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", 'hush"1\\from shell')
    bench.write("hooks/megatron/a.sh", 'set -x; echo "$HF_TOKEN"; echo env.WANDB_API_KEY=hush2-from-hook')
    flags = (("DB_PASSWORD", "hush3-from-flag"), ("INDEX", "https://me:hush4@example.invalid/simple"))
    side = bench.prepare("torch", "launch.hooks=hooks", env=flags)
    assert bench.received(side)["WANDB_API_KEY"] == "hush2-from-hook"
    code = "print(*os.environ.values()); progress(os.environ['DB_PASSWORD']); fail(os.environ['HF_TOKEN']); exit(2)"
    with pytest.raises(AlignError) as raised:
        bench.run(side, code)
    shown = bench.everything_written() + str(raised.value) + str(side.recorded) + str(bench.progress)
    assert "<redacted>" in shown
    assert "hush" not in shown


def test_which_names_are_secret():
    secret = ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "GH_PAT", "SLURM_JWT", "github_token"]
    plain = ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PAD_TOKEN_ID", "PYTHONPATH", "KEYBOARD", *CONTRACT]
    assert [name for name in secret + plain if is_secret(name)] == secret


@given(st.text(), st.text('ABCxyz019+/\\"$', min_size=6), st.text())
def test_no_secret_survives_redaction(before, secret, after):
    assert secret not in Redactor({"A_TOKEN": secret})(before + secret + after)


@given(st.text(st.characters(exclude_characters="\r\n")), st.text())
def test_a_hook_can_hand_on_any_line(value, noise):
    assert announced(f"{noise}\nenv.NAME={value}\n")["NAME"] == value


def test_the_passthrough_list_covers_every_variable_that_a_platform_or_determinism_sets():
    common = profiles.common()
    tables = [common.defaults, common.determinism, common.accuracy]
    for platform in map(profiles.load_platform, profiles.bundled_platforms()):
        tables += [platform.defaults, platform.env, platform.determinism]
    names = {name for table in tables for variables in table.values() for name in variables}
    assert names >= CONTRACT
    assert [name for name in names if not matches(name, common.passthrough)] == []


def test_paths_in_the_launch_section_are_relative_to_the_case(bench):
    bench.write("elsewhere/hooks/megatron/a.sh", "echo env.FOUND=yes")
    bench.folder = bench.write("elsewhere/case.yaml", bench.case.read_text() + "launch: {hooks: hooks}").parent
    assert bench.folder != Path.cwd()
    assert bench.prepare().recorded["FOUND"] == "yes"
