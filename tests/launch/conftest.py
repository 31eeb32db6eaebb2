"""Real processes around stand-in frameworks: what is tested here is what a worker receives, and how it is stopped."""

import contextlib
import dataclasses
import json
import os
import sys
import textwrap
import threading
import time
import venv
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from alignment.case.load import load_case
from alignment.launch import parents, profiles, workers
from alignment.launch.environment import matches
from alignment.launch.parents import warm_parents
from alignment.launch.prepare import LaunchChoices, prepare_side
from alignment.spec.backends import Preload

STAND_IN_PACKAGES = {
    "torch/__init__.py": """
        import os, types
        def attempt(stage):
            if os.environ.get("STAND_IN_FAULT") == f"{stage} crashes":
                os._exit(139)
            if os.environ.get("STAND_IN_FAULT") == stage:
                raise RuntimeError(f"CUDA error:\\n  the {stage} is at fault")
        def ones(size, device):
            attempt("kernel")
            return types.SimpleNamespace(sum=lambda: types.SimpleNamespace(item=lambda: 1.0))
        backends = types.SimpleNamespace(cuda=types.SimpleNamespace(is_built=lambda: True))
        cuda = types.SimpleNamespace(
            device_count=lambda: int(os.environ.get("STAND_IN_GPUS", 0)),
            get_device_name=lambda index: "Stand-in GPU",
            init=lambda: attempt("driver"),
        )
    """,
    "torch/distributed/__init__.py": "TCPStore = lambda *args, **kwargs: None",
    "torch/distributed/run.py": """
        import os, subprocess, sys
        flags = dict(word[2:].split("=") for word in sys.argv[1:-1])
        count, node = int(flags["nproc-per-node"]), int(flags["node-rank"])
        os.environ.update(MASTER_ADDR=flags["master-addr"], MASTER_PORT=flags["master-port"])
        os.environ.update(WORLD_SIZE=str(count * int(flags["nnodes"])), LOCAL_WORLD_SIZE=str(count))
        own = [{"RANK": str(node * count + n), "LOCAL_RANK": str(n)} for n in range(count)]
        ranks = [subprocess.Popen([sys.executable, sys.argv[-1]], env=os.environ | env, process_group=0) for env in own]
        sys.exit(any(os.wait()[1] for _ in ranks))
    """,
    "torch-1.2.3.dist-info/METADATA": "Name: torch\nVersion: 1.2.3\n",
    "megatron/core/__init__.py": "",
    "megatron_core-0.19.0.dist-info/METADATA": "Name: megatron-core\nVersion: 0.19.0\n",
    "mcore_bridge/__init__.py": "",
    "swift/__init__.py": "",
    "transformers/__init__.py": "",
    "paddle/__init__.py": """
        import types
        __version__, device = "3.0", types.SimpleNamespace(is_compiled_with_cuda=lambda: False)
    """,
    "paddleformers/__init__.py": "",
}

# Each stand-in program appends its arguments to the file `calls` beside it, then does what the real one would.
STAND_IN_PROGRAMS = {
    "docker": """
        flags = list(itertools.takewhile(lambda word: word.startswith("--"), words[1:]))
        env = dict(IMAGE)
        for flag in flags:
            if flag.startswith("--env="):
                name, equals, value = flag.removeprefix("--env=").partition("=")
                env[name] = value if equals else os.environ[name]
        command = words[len(flags) + 2 :]
        os.execvpe(command[0], command, env)
    """,
    "apptainer": """
        flags = list(itertools.takewhile(lambda word: word.startswith("--"), words[1:]))
        given = {k.removeprefix("APPTAINERENV_"): v for k, v in os.environ.items() if k.startswith("APPTAINERENV_")}
        command = words[len(flags) + 2 :]
        os.execvpe(command[0], command, {**({} if "--cleanenv" in flags else os.environ), **IMAGE, **given})
    """,
    "srun": """
        command = list(itertools.dropwhile(lambda word: word.startswith("--"), words))
        os.execvp(command[0], command)
    """,
    "scontrol": """
        print("\\n".join(words[2].split(",")) if words[1] == "hostnames" else "NodeName=x NodeAddr=127.0.0.7 Port=1")
    """,
    "sbatch": """
        text = pathlib.Path(words[-1]).read_text()
        folder = shlex.split(text.partition("#SBATCH --chdir=")[2].partition("\\n")[0])[0]
        print("41;cluster", flush=True)
        if "--wait" in words:
            with open(pathlib.Path(folder, "slurm-41.out"), "w") as log:
                if os.environ.get("STAND_IN_TIME_LIMIT"):
                    print("JOB 41 CANCELLED DUE TO TIME LIMIT", file=log)
                    sys.exit(1)
                env = {**os.environ, "SLURM_JOB_NODELIST": "n1,n2"}
                sys.exit(subprocess.call(["bash", words[-1]], cwd=folder, env=env, stdout=log, stderr=log))
    """,
    "nvidia-smi": """
        print("\\n".join(os.environ["STAND_IN_JOB_GPUS"].split()) or "No devices were found")
        sys.exit(0 if os.environ["STAND_IN_JOB_GPUS"] else 6)
    """,
    "hipblaslt-bench": """
        with open(os.environ["HIPBLASLT_TUNING_FILE"], "a") as solutions:
            print("best for", *words, file=solutions)
    """,
}
PROGRAM_HEAD = """\
#!{python} -IS
import itertools, json, os, pathlib, shlex, subprocess, sys
words, program = sys.argv[1:], pathlib.Path(sys.argv[0])
IMAGE = {{"PATH": {image_path!r}, "PYTHONPATH": str(program.with_name("image"))}}
with program.with_name("calls").open("a") as calls:
    calls.write(json.dumps([program.name, *words]) + "\\n")
"""
SCRIPTED_WORKER = """
import json, os, signal, subprocess, sys, time
rank = int(os.environ.get("RANK") or os.environ.get("PADDLE_TRAINER_ID") or 0)
def progress(text): print("align-progress:", text, flush=True)
def fail(text): print("align-error:", json.dumps(text), flush=True)
exec(compile(json.load(open(sys.argv[1]))["code"], "scripted.py", "exec"))
"""
CASE = """
model: {tiny: llama}
sides:
  torch: {backend: megatron}
  paddle: {backend: paddle}
"""


@pytest.fixture(scope="session")
def stand_in_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    venv.create(folder, symlinks=True)
    for name, source in {**STAND_IN_PACKAGES, "scripted_worker.py": SCRIPTED_WORKER}.items():
        path = next(folder.glob("lib/*/site-packages")) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
    return folder / "bin" / "python"


@dataclass
class Bench:
    folder: Path
    python: Path
    progress: list[str] = field(default_factory=list)
    forking: bool = False
    preload: Preload | None = None  # in place of the backend's, which stand-in frameworks cannot import

    @property
    def case(self):
        return self.folder / "case.yaml"

    @property
    def logs(self):
        return self.folder / "run" / "logs"

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def prepare(self, name="torch", *overrides, **choices):
        case = load_case(self.case, overrides).case
        size = case.sides[name].parallel.world_size
        side = prepare_side(case, name, size, self.folder / "run", LaunchChoices(**choices))
        return dataclasses.replace(side, preload=self.preload or side.preload)

    def run(self, side, code, *, timeout=60, cancel=None, logs=None, **options):
        logs = logs or self.logs
        job = self.write(logs.with_suffix(".json"), json.dumps({"code": textwrap.dedent(code)}))
        options = {"on_progress": self.progress.append, "cancel": cancel or threading.Event(), **options}
        with warm_parents() if self.forking else contextlib.nullcontext():
            try:
                workers.run_worker(side, job, logs, timeout=timeout, **options)
            finally:
                assert not (self.forking and any("not forked" in note for note in side.notes)), side.notes

    def received(self, side, rank=0):
        """The environment of a real worker process."""
        self.run(side, f"json.dump(dict(os.environ), open({str(self.folder)!r} + f'/seen.{{rank}}', 'w'))")
        return json.loads((self.folder / f"seen.{rank}").read_text())

    def calls(self, program):
        calls = self.folder / "bin" / "calls"
        lines = calls.read_text().splitlines() if calls.exists() else []
        return [words[1:] for words in map(json.loads, lines) if words[0] == program]

    def survivors(self):
        """The processes that inherited this test's mark, wherever they have been re-parented."""
        marked = [
            p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("MARK") == str(self.folder)
        ]
        return [process for process in marked if process.pid != os.getpid()]

    def eventually(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def everything_written(self):
        return "".join(path.read_text(errors="replace") for path in (self.folder / "run").rglob("*") if path.is_file())


@pytest.fixture
def bench(tmp_path, monkeypatch, stand_in_python):
    """A machine without GPUs, whatever this one has, whose container and Slurm commands are stand-ins."""
    bench = Bench(tmp_path, stand_in_python, preload=Preload(("torch", "paddle")))
    bench.write("case.yaml", CASE)
    head = PROGRAM_HEAD.format(python=sys.executable, image_path=f"{stand_in_python.parent}:{os.defpath}")
    for name, source in STAND_IN_PROGRAMS.items():
        bench.write(f"bin/{name}", head + textwrap.dedent(source)).chmod(0o755)
    for name in list(os.environ):
        if matches(name, [*profiles.common().passthrough, *profiles.common().search_paths, "SLURM_*"]):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("MARK", str(tmp_path))
    monkeypatch.setenv("ALIGN_TORCH_PYTHON", str(stand_in_python))
    monkeypatch.setenv("ALIGN_PADDLE_PYTHON", str(stand_in_python))
    monkeypatch.setattr(workers, "WORKER", "scripted_worker")
    monkeypatch.setattr(profiles.Platform, "detected", lambda platform: False)
    monkeypatch.setattr(parents, "_pool", None)  # the session's parents are not this test's
    monkeypatch.chdir(tmp_path)
    return bench


@pytest.fixture(params=["process", "fork"])
def either_executor(request, bench):
    bench.forking = request.param == "fork"


@pytest.fixture
def machine(bench, monkeypatch):
    """Make the machine one of some platform, with some GPUs."""

    def become(name, gpus=8):
        monkeypatch.setattr(profiles.Platform, "detected", lambda platform: platform.name == name)
        monkeypatch.setenv("STAND_IN_GPUS", str(gpus))

    return become


@pytest.fixture
def real_stacks(bench, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(parents, "_pool", None)
    bench.preload = None
    monkeypatch.setenv("MARK", str(bench.folder))
    monkeypatch.setenv("PYTHONPATH", str(bench.write("path/scripted_worker.py", SCRIPTED_WORKER).parent))
    monkeypatch.setattr(workers, "WORKER", "scripted_worker")
    return bench
