import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from alignment import locations
from alignment.errors import AlignError
from alignment.launch.agents import allocated
from alignment.launch.profiles import load_platform
from alignment.launch.workers import _job_paths

AWKWARD = 'a b\'c "d" $HOME `e`,f'
SHELLCHECK = Path(sys.executable).with_name("shellcheck")
IMAGES = {"docker": "trainer:1", "apptainer": "trainer.sif"}


def mounted(call):
    rows = csv.reader(word.removeprefix("--mount=") for word in call if word.startswith("--mount="))
    return {row[1].removeprefix("source="): row[3:] for row in rows}


@pytest.mark.parametrize("runtime", IMAGES)
def test_what_enters_a_container(bench, machine, monkeypatch, runtime):
    machine("cuda")
    inherited = {"CUBLASLT_LOG_LEVEL": "1", "FLAGS_x": AWKWARD, "MY_FLAG": "2", "HF_TOKEN": "hush-hush"}
    for name, value in (inherited | {"UNLISTED": "1", "PYTHONPATH": "/host", "APPTAINERENV_SMUGGLED": "1"}).items():
        monkeypatch.setenv(name, value)
    bench.write("bin/image/alignment/__init__.py", "raise SystemExit('the stale copy in the image')")
    bench.folder.joinpath(AWKWARD).mkdir()
    choices = {"passthrough": ("MY_*", "HF_TOKEN", "STAND_IN_GPUS"), "mounts": (str(bench.folder / AWKWARD),)}
    side = bench.prepare(container=(("torch", IMAGES[runtime]),), **choices)
    seen = bench.received(side)

    assert seen.items() >= (inherited | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TORCHDYNAMO_DISABLE": "1"}).items()
    assert not {"UNLISTED", "SMUGGLED"} & seen.keys()
    assert seen["PYTHONPATH"].split(os.pathsep)[1:] == [str(bench.folder / "bin" / "image")]
    assert seen["WANDB_DIR"] == str(bench.folder / "run")
    call = bench.calls(runtime)[-1]
    assert {"docker": "--gpus=all", "apptainer": "--nv"}[runtime] in call
    assert mounted(call) == {
        str(bench.folder / "run"): [],
        choices["mounts"][0]: [],
        str(locations.PACKAGE): ["readonly"],
    }
    assert "hush" not in str(bench.calls(runtime))
    assert side.recorded["ALIGN_CONTAINER"] == IMAGES[runtime]


def test_docker_joins_the_groups_that_own_the_device_files(bench, monkeypatch):
    groups = {"kfd": 109, "card0": 44, "renderD128": 109, "open_to_all": 0}
    files = [bench.write(f"dev/{name}", "") for name in ("kfd", "dri/card0", "dri/open_to_all", "dri/renderD128")]
    bench.write("dev/dri/by-path/link", "")
    platform = load_platform(str(bench.write("amd.yaml", f"extends: rocm\ndevices: [{files[0]}, {files[1].parent}]")))
    real = Path.stat

    def stat(path, **options):
        found = real(path, **options)
        return os.stat_result((*found[:5], groups.get(path.name, found.st_gid), *found[6:]))

    monkeypatch.setattr(Path, "stat", stat)
    expected = [*(f"--device={file}" for file in files), "--group-add=44", "--group-add=109"]
    assert platform.container_arguments("docker") == expected
    assert platform.container_arguments("apptainer") == ["--rocm"]


def test_under_slurm_docker_gets_only_the_gpus_of_the_job(bench, machine, monkeypatch):
    machine("cuda")
    job = {"SLURM_JOB_NODELIST": "n1", "CUDA_VISIBLE_DEVICES": "0,1", "STAND_IN_JOB_GPUS": "GPU-e5 GPU-f6"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    side = bench.prepare(nodes=1, container=(("torch", "trainer:1"),), passthrough=("STAND_IN_GPUS",))
    assert bench.received(side)["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert all('--gpus="device=GPU-e5,GPU-f6"' in call and "--gpus=all" not in call for call in bench.calls("docker"))
    assert "--gpus=all" in bench.calls("srun")[0]  # the node itself chooses, inside its step

    monkeypatch.setenv("STAND_IN_JOB_GPUS", "")
    assert bench.received(side)["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert not [word for word in bench.calls("docker")[-1] if word.startswith("--gpus")]
    bench.write("bin/nvidia-smi", "#!/bin/sh\necho 'Driver/library version mismatch'; exit 18")
    with pytest.raises(AlignError, match=r"which GPUs belong to this job.*version mismatch"):
        bench.received(side)


def test_under_slurm_docker_gets_only_the_device_files_that_the_job_may_open(bench, monkeypatch):
    ours, theirs = bench.write("dev/renderD128", ""), bench.write("dev/renderD129", "")
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) == ours)
    argv = ["docker", "run", f"--device={ours}", f"--device={theirs}", "image", f"--device={theirs}", "--gpus=all"]
    assert allocated.narrowed(argv) == argv[:3] + argv[4:]


def test_a_container_sees_the_files_behind_a_checkpoints_links(bench):
    blob = bench.write("hub/blobs/1f", "")
    for link, target in (("hub/snapshot/w", blob), ("run/checkpoint/w", bench.folder / "hub/snapshot/w")):
        bench.write(Path(link).with_name("config.json"), "").with_name("w").symlink_to(target)
    job = {"checkpoint": str(bench.folder / "run/checkpoint"), "patch": str(bench.folder / "fix/eps.py")}
    paths = set(_job_paths(bench.write("run/job.json", json.dumps(job))))
    assert paths >= {bench.folder / name for name in ("hub/blobs", "hub/snapshot", "fix")}


def test_a_container_that_cannot_work_is_refused(bench, monkeypatch):
    with pytest.raises(AlignError, match="no side 'troch'"):
        bench.prepare(container=(("troch", "x"),))
    with pytest.raises(AlignError, match="/nowhere: no such file or folder to mount"):
        bench.prepare("torch", "launch={container: x, mounts: [/nowhere]}")
    bench.write("bin/docker", "#!/bin/sh\necho 'Unable to find image' >&2; exit 125")
    with pytest.raises(AlignError, match="Unable to find image"):
        bench.prepare("torch", "launch.container=x")
    monkeypatch.setenv("PATH", str(bench.folder))
    with pytest.raises(AlignError, match="docker is not on the PATH"):
        bench.prepare("torch", "launch.container=x")


@pytest.mark.parametrize("container", [(), (("*", "trainer.sif"),)])
def test_ranks_are_spread_over_the_allocation(bench, monkeypatch, container):
    with pytest.raises(AlignError, match="needs a Slurm allocation"):
        bench.prepare(nodes=2)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1,n2,n3")
    side = bench.prepare("torch", "sides.torch.parallel={dp: 4}", nodes=3, container=container)
    seen = bench.received(side, rank=3)
    assert (seen["RANK"], seen["MASTER_ADDR"]) == ("3", "127.0.0.7")
    assert "GLOO_SOCKET_IFNAME" not in seen
    hosts = sorted(word for call in bench.calls("srun") for word in call if word.startswith("--nodelist"))
    assert hosts == ["--nodelist=n1", "--nodelist=n2"]
    assert all(("apptainer" in call) == bool(container) for call in bench.calls("srun"))


@pytest.mark.parametrize(("name", "absolute"), [(AWKWARD, True), (AWKWARD, False), ("\u2019 ~ ü", False), ("a", True)])
def test_scripts_pass_shellcheck_and_keep_paths_whole(bench, cli, monkeypatch, name, absolute):
    case = bench.write(f"{name}/{name}.yaml", bench.case.read_text())
    monkeypatch.chdir(case.parent)
    python = bench.write(f"{name}/python", '#!/bin/bash\nprintf "%s\\n" "$PWD" "$WANDB_DIR" "$PYTHONPATH" "$@"')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    out = case.parent / "out"
    flags = ["--out", out if absolute else "out", "--env", f"X={name}", "--time=5", "--sbatch=exclusive"]
    done = cli("submit", case.name, "--dry-run", "--container=trainer.sif", *flags)
    assert done.status == 0
    assert not out.exists()
    assert not bench.calls("sbatch")
    assert "#SBATCH --time=5\n#SBATCH --exclusive\n" in done.out

    checked = subprocess.run([SHELLCHECK, "-"], input=done.out, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout
    lines = subprocess.check_output(["bash", "-c", done.out], cwd="/", text=True).splitlines()
    assert lines[:3] == [str(case.parent), str(out), str(locations.checkout())]
    assert lines[lines.index("--out") :][:3] == ["--out", str(out), str(case)]
    assert {f"--env=X={name}", f"--container={case.parent}/trainer.sif", "--nodes=1"} <= set(lines)


def test_a_job_runs_the_case_and_exits_with_its_status(bench, cli):
    out = bench.folder / "run" / AWKWARD
    hook = bench.write("hooks/megatron/a.sh", f'echo "$A_TOKEN" | tee {bench.folder}/given')
    flags = ["--hooks", hook.parents[1], "--env=A_TOKEN=hush-hush", "--container=torch=trainer.sif"]
    done = cli("submit", bench.case, "--wait", "--json", "--out", out, *flags)
    # The stand-in stack cannot train, which the job must report as it would any other crash.
    assert (done.status, done.json["verdict"], done.json["directory"]) == (2, "error", str(out))
    assert "No module named" in done.json["error"]
    assert "apptainer" in bench.calls("srun")[0]
    assert (bench.folder / "given").read_text() == "hush-hush\n"
    assert "hush" not in bench.everything_written() + done.out + done.err


def test_a_job_that_slurm_ends_is_not_a_divergence(bench, cli, monkeypatch):
    monkeypatch.setenv("STAND_IN_TIME_LIMIT", "1")
    done = cli("submit", bench.case, "--wait")
    assert done.status == 2
    assert "without a verdict" in done.err
    assert "DUE TO TIME LIMIT" in done.err


def test_submitting_without_waiting(bench, cli):
    done = cli("submit", bench.case)
    assert (done.status, done.out) == (0, "41\n")
    assert Path(bench.calls("sbatch")[0][-1]).samefile(bench.folder / "runs/case/latest/job.sbatch")
    bench.write("bin/sbatch", "#!/bin/sh\nexit 1")
    refused = cli("submit", bench.case)
    assert refused.status == 2
    assert "did not accept" in refused.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nodes=2"], "neither can be spread"),
        (["--nodes=0"], "expected 1 or more"),
        (["--set=train.stpes=1"], "unknown key"),
        (["--platform=rocm", "--tuning=0"], "exclude each other"),
        (["--hooks=absent"], "no such folder of hooks"),
        (["--set=data.path=absent.jsonl"], "absent.jsonl: no such file"),
        (["--container=image", "--mount=absent"], "absent: no such file"),
        (["--sbatch=-p gpu"], "long name"),
        (["--partition=a\nreboot"], "line break"),
        (["--out=a\\b"], "holds a backslash"),
        (["--env=NO_VALUE"], "expected NAME=VALUE"),
        (["--backend=transformers"], "contradicts the case"),
    ],
)
def test_a_job_that_cannot_work_is_never_queued(bench, cli, flags, message):
    done = cli("submit", bench.case, *flags)
    assert done.status == 2
    assert message in done.err
    assert not bench.calls("sbatch")
    assert not (bench.folder / "runs").exists()
