"""What only the fork executor does. test_supervision.py runs the rest under both executors."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from alignment import locations
from alignment.errors import AlignError
from alignment.launch import parents, workers
from alignment.launch.forking import start_importing
from alignment.spec.backends import Preload

TWO_RANKS = "sides.torch.parallel={dp: 2}"
COUNTING = "import os\nwith open(os.environ['MARK'] + '/imports', 'a') as file: file.write('.')\n"
SHOW = "import library; progress(library.VALUE)"


class Library:
    """The one module that parents import, which counts how often any process has imported it."""

    def __init__(self, bench):
        self.bench = bench
        self.write("VALUE = 'first'")

    def write(self, source):
        return self.bench.write("path/library.py", COUNTING + source)

    @property
    def imports(self):
        file = self.bench.folder / "imports"
        return len(file.read_text()) if file.exists() else 0

    def value(self, *overrides, **options):
        self.side = self.bench.prepare("torch", *overrides)
        self.bench.run(self.side, SHOW, **options)
        return self.bench.progress[-1]


@pytest.fixture
def library(bench, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(bench.folder / name) for name in ("front", "path")))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    bench.preload = Preload(("library",))
    with parents.warm_parents():
        yield Library(bench)
    assert not bench.survivors()


def test_every_rank_of_every_launch_comes_from_one_import(bench, library, monkeypatch):
    start_importing(bench.prepare())
    assert library.value() == library.value(TWO_RANKS) == "first"
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "another")
    bench.folder, first = bench.write("again/case.yaml", bench.case.read_text()).parent, bench.folder
    assert bench.received(bench.prepare())["WANDB_DIR"] == str(bench.folder / "run")
    bench.folder = first
    assert (library.imports, library.side.notes) == (1, [])


@pytest.mark.parametrize(("name", "layout"), [("torch", "{dp: 1}"), ("torch", "{dp: 2}"), ("paddle", "{dp: 1}")])
def test_a_forked_worker_starts_as_a_new_one_does(bench, library, name, layout):
    library.write("print('imported')")
    code = """
        import library
        own = ("ALIGN_ORDERS", "ALIGN_SCRATCH", "MASTER_PORT", "PYTHONPATH")
        env = {name: value for name, value in os.environ.items() if name not in own}
        path = [entry for entry in sys.path if not entry.startswith(os.environ["ALIGN_SCRATCH"])]
        handlers = [str(signal.getsignal(number)) for number in signal.Signals]
        progress(json.dumps([env, path, handlers, sys.argv, os.getcwd(), sys.stdin.read(), hash("a")], sort_keys=True))
    """
    logs = []
    for executor in ("fork", "process"):
        bench.run(bench.prepare(name, f"sides.{name}.parallel={layout}", executor=executor), code)
        logs.append((bench.logs / "workerlog.0").read_text())
    assert json.loads(bench.progress[0]) == json.loads(bench.progress[1])
    assert logs[0] == logs[1] and logs[0].startswith("imported\n")


def test_a_forked_worker_ends_as_a_new_one_does(bench, library):
    code = """
        import atexit, builtins, threading
        builtins.unclosed = open("unclosed", "w"); unclosed.write("kept")
        atexit.register(print, "at exit")
        threading.Timer(0.2, print, ["from a thread"]).start()
        sys.exit("a reason")
    """
    with pytest.raises(AlignError, match="exited with status 1"):
        bench.run(bench.prepare(), code)
    assert (bench.logs / "workerlog.0").read_text() == "a reason\nfrom a thread\nat exit\n"
    assert (bench.logs / "unclosed").read_text() == "kept"
    assert library.imports == 1


def test_a_worker_leaves_nothing_for_the_next(bench, library):
    bench.run(bench.prepare(), "import library; library.VALUE = os.environ['LEFT'] = 'patched'")
    assert library.value() == "first"
    assert "LEFT" not in bench.received(bench.prepare())


def test_a_variable_that_acts_at_import_still_acts(library):
    library.write("VALUE = os.environ.get('MODE', 'unset')")
    values = [library.value(*overrides) for overrides in ([], ["launch.env.MODE=a"], ["launch.env.MODE=b"], [])]
    assert (values, library.imports) == (["unset", "a", "b", "unset"], 3)


@pytest.mark.parametrize(
    "read", ["os.getenv('WORLD_SIZE')", "os.environ['WORLD_SIZE']", "os.environb[b'WORLD_SIZE'][0] - 48"]
)
def test_an_import_that_reads_a_ranks_variable_is_not_shared(library, read):
    library.write(f"try: VALUE = {read}\nexcept KeyError: VALUE = None")
    assert library.value(TWO_RANKS) == "2"
    assert library.side.notes == ["torch was not forked, which is slower: library reads WORLD_SIZE as it is imported"]


def test_nor_is_one_that_reads_the_run_directory_at_start_up(bench, library):
    bench.write("path/sitecustomize.py", "import os\nFOLDER = os.environ.get('WANDB_DIR')")
    library.write("from sitecustomize import FOLDER as VALUE")
    assert library.value() == str(bench.folder / "run")
    assert "sitecustomize reads WANDB_DIR" in library.side.notes[0]


def test_a_known_logger_may_read_the_rank(bench, library):
    library.write("VALUE = os.getenv('LOCAL_RANK')")
    bench.preload = Preload(("library",), loggers=("library",))
    library.value(TWO_RANKS)
    assert (library.imports, library.side.notes) == (1, [])


def test_an_import_that_starts_a_thread_is_not_shared(bench, library):
    library.write("import threading, time\nthreading.Thread(target=time.sleep, args=(600,), daemon=True).start()")
    bench.run(side := bench.prepare(), "import library, threading; progress(threading.active_count())")
    assert bench.progress == ["2"]
    assert "started threads" in side.notes[0]


@pytest.mark.parametrize(
    "override",
    ["launch.executor=process", "deterministic_mode=false", "launch.container=image", "sides.torch.device=cuda"],
)
def test_some_sides_are_never_forked(library, machine, override):
    machine("cuda")
    variables = json.dumps({name: os.environ[name] for name in ("PYTHONPATH", "MARK")})  # a container inherits none
    for _ in range(2):
        library.value("sides.torch.device=cpu", override, f"sides.torch.env={variables}")
    assert library.imports == 2
    assert not library.bench.survivors()


def test_a_repeat_has_a_parent_of_its_own(library):
    library.write("VALUE = os.urandom(8).hex()")
    first, again = library.value(), library.value(second_start=True)
    assert (library.value(), library.value(second_start=True)) == (first, again)
    assert first != again


def test_an_edit_is_seen_even_if_the_size_and_time_stay(library):
    assert library.value() == "first"
    before = (library.bench.folder / "path/library.py").stat()
    os.utime(library.write("VALUE = 'later'"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (library.value(), library.value(), library.imports) == ("later", "later", 2)


def test_a_new_module_that_shadows_a_loaded_one_is_seen(bench, library):
    assert library.value() == "first"
    bench.write("front/library.py", "VALUE = 'in front'")
    assert library.value() == "in front"


def test_an_edit_during_the_import_is_seen(library):
    library.write("VALUE = 'first'\nwith open(__file__, 'w') as file: file.write('VALUE = 2')")
    assert (library.value(), library.side.notes) == ("2", [])


def test_an_edit_does_not_stop_the_workers_that_are_running(bench, library):
    code = "progress('up')\nwhile not os.path.exists('../go'): time.sleep(0.02)"
    up = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(
            bench.run, bench.prepare(), code, logs=bench.logs.with_name("a"), on_progress=lambda _: up.set()
        )
        assert up.wait(60)
        library.write("VALUE = 'later'")
        try:
            assert library.value() == "later"
        finally:
            bench.write("run/go", "")
    assert running.exception() is None


def test_an_import_that_fails_is_reported_by_the_worker(library):
    library.write("raise ImportError('libcudnn.so.9 is missing')")
    with pytest.raises(AlignError, match=r"libcudnn\.so\.9 is missing"):
        library.value()
    library.write("VALUE = 'mended'")
    assert library.value() == "mended"


def test_an_import_that_hangs_can_be_cancelled_and_times_out(library):
    library.write("import time; time.sleep(600)")
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(workers.Cancelled):
        library.value(cancel=cancel)
    with pytest.raises(AlignError, match="hung: no progress"):
        library.value(timeout=1)


def test_a_request_that_was_given_up_does_not_confuse_the_next(library):
    library.write("VALUE = os.getpid()")
    parent = psutil.Process(int(library.value()))
    parent.suspend()
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(workers.Cancelled):
        library.value(cancel=cancel)
    parent.resume()
    assert int(library.value()) == parent.pid
    library.write("VALUE = 'later'")
    assert library.value() == "later"


def test_a_parent_that_was_killed_is_replaced(bench, library):
    library.write("VALUE = os.getpid()")
    parent = psutil.Process(int(library.value()))
    parent.kill()
    parent.wait(60)
    assert int(library.value()) != parent.pid
    assert (library.imports, library.side.notes) == (2, [])


def test_idle_parents_are_limited(bench, library, monkeypatch):
    monkeypatch.setattr(parents, "_MOST_IDLE", 2)
    library.write("VALUE = os.getpid()")
    pids = [int(library.value(f"launch.env.MODE={mode}")) for mode in "abac"]
    assert [psutil.pid_exists(pid) for pid in pids] == [True, False, True, True]


@pytest.mark.parametrize("generations", [1, 2, 3, 4], ids=["rank", "node", "parent", "keeper"])
def test_losing_one_of_our_own_processes_is_an_error(bench, library, generations):
    code = f"""
        import pathlib
        if rank == 1:
            pid = os.getpid()
            for _ in range({generations}):
                pid = int(pathlib.Path(f"/proc/{{pid}}/stat").read_text().split()[3])
            os.kill(pid, signal.SIGKILL)
        time.sleep(3 if {generations} == 4 else 600)
    """
    if generations == 4:  # without its keeper a parent still serves, and is still stopped
        bench.run(bench.prepare("torch", TWO_RANKS), code)
    else:
        with pytest.raises(AlignError, match="ended"):
            bench.run(bench.prepare("torch", TWO_RANKS), code)


@pytest.mark.parametrize("stage", ["importing", "training"])
def test_no_parent_outlives_a_harness_that_is_killed(bench, library, stage):
    stay = "import subprocess, time; subprocess.run(['sh', '-c', 'sleep 600 &'], start_new_session=True)\n"
    stay += "open(os.environ['MARK'] + '/up', 'w').close(); time.sleep(600)"
    library.write(stay * (stage == "importing"))
    harness = """
        import dataclasses, pathlib, threading
        from alignment.spec.backends import Preload
        from alignment.case.load import load_case
        from alignment.launch import parents, prepare, workers

        workers.WORKER, here = "scripted_worker", pathlib.Path.cwd()
        side = prepare.prepare_side(load_case("case.yaml").case, "torch", 2, here / "run", prepare.LaunchChoices("cpu"))
        side = dataclasses.replace(side, preload=Preload(("library",)))
        with parents.warm_parents():
            options = {"timeout": 60, "on_progress": print, "cancel": threading.Event()}
            workers.run_worker(side, here / "job.json", here / "logs", **options)
    """
    bench.write("job.json", json.dumps({"code": stay}))
    path = os.pathsep.join([str(locations.PACKAGE.parent), os.environ["PYTHONPATH"]])
    with subprocess.Popen(
        [sys.executable, bench.write("harness.py", harness)], env={**os.environ, "PYTHONPATH": path}
    ) as process:
        bench.eventually(lambda: (bench.folder / "up").exists() or process.poll() is not None)
        process.kill()
    assert (process.returncode, library.imports) == (-signal.SIGKILL, 1)
    bench.eventually(lambda: not bench.survivors())
