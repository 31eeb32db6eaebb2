import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import psutil
import pytest

from alignment import locations
from alignment.errors import AlignError
from alignment.launch import supervisor, workers
from alignment.launch.agents.orders import ORDERS, Orders

TWO_RANKS = "sides.torch.parallel={dp: 2}"
THREE_RANKS = "sides.torch.parallel={dp: 3}"
# A grandchild in a session of its own, whose parent has gone, and which still holds the log's pipe.
DAEMON = "subprocess.run(['sh', '-c', 'sleep 600 &'], start_new_session=True)\n"


@pytest.fixture
def clock(monkeypatch):
    """The supervisor's clock, which a test moves on instead of waiting."""
    clock = SimpleNamespace(skipped=0, sleep=time.sleep, monotonic=lambda: time.monotonic() + clock.skipped)
    monkeypatch.setattr(supervisor, "time", clock)
    return clock


def failure(bench, side, code, **options):
    with pytest.raises(AlignError) as raised:
        bench.run(side, code, **options)
    assert not bench.survivors()
    return str(raised.value)


@pytest.mark.usefixtures("either_executor")
def test_each_rank_has_its_log_and_rank_0_reports_progress(bench):
    code = "print('I am', rank, file=sys.stderr); os.write(1, b'\\xff50%\\r'); progress(f'step {rank}')"
    bench.run(bench.prepare("torch", THREE_RANKS), DAEMON + code)
    assert bench.progress == ["step 0"]
    assert sorted(path.name for path in bench.logs.iterdir()) == ["workerlog.0", "workerlog.1", "workerlog.2"]
    assert (bench.logs / "workerlog.2").read_bytes() == b"I am 2\n\xff50%\ralign-progress: step 2\n"
    assert not bench.survivors()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("fail('the checkpoint lacks x'); exit(2)", "side torch: the checkpoint lacks x\n"),
        ("fail('said so, yet exited with 0')", "said so"),
        ("progress('step 2/3'); print('last words'); os._exit(7)", "exited with status 7 at step 2/3"),
        ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV"),
        ("import no_such_module", "No module named 'no_such_module'"),
    ],
)
@pytest.mark.usefixtures("either_executor")
def test_a_crash_gives_its_cause(bench, code, expected):
    message = failure(bench, bench.prepare(), code)
    assert expected in message
    assert "workerlog.0" in message


@pytest.mark.usefixtures("either_executor")
def test_the_rank_that_died_is_blamed_and_not_the_peer_that_noticed_sooner(bench):
    code = """
        if rank == 0:
            fail("RuntimeError: Connection closed by peer"); open("noticed", "w").close(); exit(2)
        if rank == 2:
            print("last words of 2")
            while not os.path.exists("noticed"): time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    """
    message = failure(bench, bench.prepare("torch", THREE_RANKS), code)
    assert "rank 2 of 3 was killed by SIGKILL" in message
    assert "last words of 2" in message


@pytest.mark.usefixtures("either_executor")
def test_the_rank_that_died_is_blamed_however_late_it_reports(bench):
    code = """
        if rank == 0:
            fail("RuntimeError: Connection closed by peer"); exit(2)
        if rank == 2:
            time.sleep(3); raise MemoryError("on the way out")
        time.sleep(600)
    """
    message = failure(bench, bench.prepare("torch", THREE_RANKS), code)
    assert "rank 2 of 3 exited with status 1" in message
    assert "MemoryError: on the way out" in message


@pytest.mark.usefixtures("either_executor")
def test_a_lost_peer_is_reported_when_no_rank_owns_up(bench, clock):
    code = "if rank == 0: fail('RuntimeError: Connection closed by peer'); exit(2)\ntime.sleep(600)"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(failure, bench, bench.prepare("torch", TWO_RANKS), code, timeout=10**6)
        while not wait([running], 0.2).done:
            clock.skipped += 31
    assert "rank 0 of 2: RuntimeError: Connection closed by peer" in running.result()


@pytest.mark.usefixtures("either_executor")
def test_a_hang_is_reported_with_where_each_rank_was(bench, clock):
    code = """
        def wait_for_peer():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            while True: print("still here, but no further"); time.sleep(0.2)
        if rank == 0: progress("step 1/3")
        wait_for_peer()
    """
    with ThreadPoolExecutor() as pool:
        running = pool.submit(failure, bench, bench.prepare("torch", TWO_RANKS), code)
        bench.eventually(
            lambda: bench.progress and bench.everything_written().count("still here, but no further\n") > 5
        )
        bench.eventually(lambda: (bench.logs / "workerlog.1").exists() and (bench.logs / "workerlog.1").stat().st_size)
        clock.skipped += 61
        message = running.result()
    assert "hung: no progress for 60 s" in message
    assert "rank 0 of 2 was stuck at step 1/3" in message
    assert "rank 1 of 2 was stuck before its first progress line" in message
    assert message.count("in wait_for_peer") == 2


@pytest.mark.usefixtures("either_executor")
def test_the_timeout_is_for_silence_and_not_for_the_whole_run(bench, clock):
    def slow_step(line):
        clock.skipped += 40

    bench.run(bench.prepare(), "for step in range(3): progress(step); time.sleep(0.1)", on_progress=slow_step)
    assert clock.skipped == 120


@pytest.mark.usefixtures("either_executor")
def test_cancelling_from_another_thread(bench):
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(bench.run, bench.prepare(), DAEMON + "progress('up'); time.sleep(600)", cancel=cancel)
        bench.eventually(lambda: bench.progress)
        cancel.set()
        assert isinstance(running.exception(), workers.Cancelled)
    assert not bench.survivors()


@pytest.mark.parametrize("victim", ["node.py", "rank.py", "keeper.py"])
def test_losing_one_of_our_own_processes_is_an_error_too(bench, victim):
    side = bench.prepare("torch", TWO_RANKS)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(bench.run, side, "progress('up'); time.sleep(600)")
        bench.eventually(lambda: bench.progress)
        # The keeper's command line ends with the launcher's, and the keeper is the older.
        named = [process for process in bench.survivors() if any(word.endswith(victim) for word in process.cmdline())]
        max(named, key=lambda process: len(process.parents())).kill()
        assert "ended" in str(running.exception())
    bench.eventually(lambda: not bench.survivors())


def test_a_rank_that_can_no_longer_report_is_stopped_even_without_a_keeper(bench):
    command = ["sh", "-c", "echo align-progress: up; exec sleep 600"]
    orders = Orders(command, None, "cpu", str(bench.logs), "127.0.0.1", 1)
    orders.events(0).mkdir(parents=True)
    env = {**os.environ, ORDERS: orders.to_json(), "PYTHONPATH": str(locations.PACKAGE.parent)}
    assert subprocess.run([sys.executable, "-m", "alignment.launch.agents.rank"], env=env).returncode == 1
    bench.eventually(lambda: not bench.survivors())


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_harness(bench, signum):
    hang = DAEMON + f"open({str(bench.folder / 'up')!r}, 'w').close(); time.sleep(600)"
    in_workers = f"import subprocess, sys, time\nif 'alignment.worker.main' in sys.argv: exec({hang!r})"
    bench.write("path/sitecustomize.py", in_workers)
    argv = ["run", bench.case, "--set", TWO_RANKS, f"--env=PYTHONPATH={bench.folder / 'path'}"]
    argv += ["--set", f"sides.paddle={{backend: transformers, python: {bench.python}}}"]
    # A shell starts a background job with SIGINT ignored, and the harness would inherit that.
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([sys.executable, "-m", "alignment", *argv], text=True, **options) as harness:
        bench.eventually(lambda: (bench.folder / "up").exists() or harness.poll() is not None)
        harness.send_signal(signum)
        errors = harness.communicate()[1]
    if signum == signal.SIGKILL:
        assert harness.returncode == -signum
        bench.eventually(lambda: not bench.survivors())
    else:
        assert (harness.returncode, "interrupted" in errors, bench.survivors()) == (2, True, [])


def test_concurrent_runs_get_ports_of_their_own(bench):
    side = bench.prepare()
    code = "progress(os.environ['MASTER_PORT'])\nwhile not os.path.exists('../go'): time.sleep(0.02)"
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(bench.run, side, code, logs=bench.logs.with_name(f"logs{n}")) for n in range(4)]
        bench.eventually(lambda: len(bench.progress) == 4)
        bench.write("run/go", "")
        assert [run.exception() for run in runs] == [None] * 4
    assert len(set(bench.progress)) == 4


def test_a_command_is_alive_while_it_prints(bench, clock):
    side = bench.prepare("torch", "sides.torch={command: [sh]}")

    def run(*argv):
        workers.run_command(side, argv, {"X": "x"}, bench.logs, timeout=60, on_progress=print, cancel=threading.Event())

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, "sh", "-c", 'until [ -e quiet ]; do echo "$X"; sleep 0.05; done; sleep 600')
        for _ in range(3):
            printed = bench.everything_written().count("x\n") + 4
            bench.eventually(lambda printed=printed: bench.everything_written().count("x\n") > printed)
            clock.skipped += 30
        assert not running.done()
        bench.write("quiet", "")
        while not wait([running], 0.2).done:
            clock.skipped += 61
    assert "hung" in str(running.exception())
    with pytest.raises(AlignError, match="cannot start no-such-trainer"):
        run("no-such-trainer")
    assert not bench.survivors()


REAL = {
    "torch": "import torch, torch.distributed as d; d.init_process_group('gloo'); one = lambda: torch.ones(1)",
    "paddle": "import paddle, paddle.distributed as d; d.init_parallel_env(); one = lambda: paddle.ones([1])",
}


@pytest.mark.stack
@pytest.mark.parametrize("name", REAL)
@pytest.mark.usefixtures("either_executor")
def test_the_real_launchers_listen_on_loopback_and_report_a_killed_rank(real_stacks, name):
    bench, code = real_stacks, "\ntotal = one(); d.all_reduce(total); print('pid', os.getpid()); progress(total.item())"
    code += "\nwhile True: d.all_reduce(one()); time.sleep(0.05)"
    overrides = [f"sides.{name}.parallel={{dp: 2}}", f"sides.{name}.device=cpu", "launch.env.A_TOKEN=hush-hush"]
    cancel, log = threading.Event(), bench.logs / "workerlog.1"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(bench.run, bench.prepare(name, *overrides), REAL[name] + code, timeout=300, cancel=cancel)
        try:
            bench.eventually(lambda: running.done() or (bench.progress and "pid" in log.read_text()))
            assert bench.progress == ["2.0"], running.exception()
            sockets = [socket for process in bench.survivors() for socket in process.net_connections()]
            assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
            pid = int(log.read_text().partition("pid ")[2].split()[0])
            psutil.Process(pid).kill()
            message = str(running.exception())
        finally:
            cancel.set()
    assert "rank 1 of 2 was killed by SIGKILL" in message
    assert f"pid {pid}" in message
    assert "hush" not in bench.everything_written()
    assert not bench.survivors()
