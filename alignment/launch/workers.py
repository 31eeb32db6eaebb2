"""Running a side's workers to their end. However that comes, it comes promptly and leaves no process behind."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from alignment.errors import AlignError
from alignment.files import read_json_object, write_atomic
from alignment.launch import slurm, tuning
from alignment.launch.agents import trainer
from alignment.launch.agents.loopback import reserved_port
from alignment.launch.agents.orders import ARGUMENT_DEFAULTS, LOOPBACK, ORDERS, Orders
from alignment.launch.processes import KEEPER, POLL_SECONDS, Command, Process, started, tail
from alignment.launch.ranks import Rank, describe_failure, describe_hang
from alignment.launch.side import PreparedSide

WORKER = "alignment.backends.worker"
# After the first sign of failure: time for the rank that failed to finish its log, and for an earlier one to be heard.
_SETTLE_SECONDS = 1.0
_STACK_SECONDS = 3.0


class Cancelled(AlignError):
    """The caller stopped this side, usually because the other one failed."""


def run_worker(
    side: PreparedSide,
    job_file: Path,
    log_dir: Path,
    *,
    timeout: float,
    on_progress: Callable[[str], None],
    cancel: threading.Event,
) -> None:
    """Run a job on every rank. `timeout` is seconds without a progress line. The job's paths must be absolute."""
    job_file, log_dir = job_file.absolute(), log_dir.absolute()
    argv = [side.python, "-m", trainer.__name__, "-m", WORKER, str(job_file)]
    paths = list(_job_paths(job_file)) if side.container else []
    # `python -m` looks in the working folder first, where the caller's might hold a stale copy of anything.
    with _launched(side, argv, side.framework, log_dir, log_dir, {}, paths) as launch:
        launch.supervise(timeout, on_progress, cancel)


def run_command(
    side: PreparedSide,
    argv: Sequence[str],
    extra_env: Mapping[str, str],
    log_dir: Path,
    *,
    timeout: float,
    on_progress: Callable[[str], None],
    cancel: threading.Event,
    cwd: Path | None = None,
) -> None:
    """Run a user's command once; it starts its own ranks. `timeout` is seconds without any output."""
    if ARGUMENT_DEFAULTS in side.environment.values():
        argv = _through_trainer(argv)
    with _launched(side, argv, None, log_dir.absolute(), cwd or Path.cwd(), extra_env, []) as launch:
        launch.supervise(timeout, on_progress, cancel)


def _through_trainer(argv: Sequence[str]) -> list[str]:
    """Put our wrapper in the script's place, in `python SCRIPT` or `torchrun ... SCRIPT`."""
    scripts = [index for index, word in enumerate(argv) if index and word.endswith(".py")]
    if not scripts or not re.fullmatch(r"python[\d.]*|torchrun", Path(argv[0]).name):
        return list(argv)
    if "-m" in argv[: scripts[0]] and "torch.distributed.run" not in argv[: scripts[0]]:
        return list(argv)
    return [*argv[: scripts[0]], trainer.__file__, *argv[scripts[0] :]]


def _job_paths(job_file: Path) -> Iterator[Path]:
    """What a container must see of the host: the job's files, and each hop from its checkpoint's links."""
    job = read_json_object(job_file)
    yield job_file.parent
    if out := job.get("out"):
        yield next(folder for folder in Path(out).parents if folder.exists())
    yield from (Path(job[key]) for key in ("checkpoint", "reference") if job.get(key))
    yield from (Path(job[key]).parent for key in ("batches", "patch") if job.get(key))
    for link in Path(job["checkpoint"]).iterdir() if job.get("checkpoint") else ():
        if link.is_symlink():
            yield from ((link.parent / link.readlink()).parent, link.resolve().parent)


@contextlib.contextmanager
def _launched(
    side: PreparedSide,
    argv: Sequence[str],
    framework: str | None,
    log_dir: Path,
    cwd: Path,
    extra_env: Mapping[str, str],
    paths: list[Path],
) -> Iterator[_Launch]:
    nodes = len(side.hosts) if framework and side.hosts else 1
    address = slurm.address_of(side.hosts[0]) if nodes > 1 else LOOPBACK
    per_node = side.world_size // nodes if framework else 1
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        orders = Orders(list(argv), framework, side.device, str(log_dir), address, port, per_node, nodes)
        shutil.rmtree(orders.mailbox, ignore_errors=True)  # what a killed run left must not speak for this one
        orders.mailbox.mkdir(parents=True)
        stack.callback(shutil.rmtree, orders.mailbox, ignore_errors=True)
        launch = _Launch(side, orders, side.environment.redactor(extra_env))
        for rank in launch.ranks:
            rank.log.unlink(missing_ok=True)
        for node in range(nodes):
            command = _node_command(side, dataclasses.replace(orders, node=node), cwd, extra_env, [log_dir, *paths])
            launch.nodes.append(stack.enter_context(started(command)))
        stack.callback(launch.stop)
        yield launch


def _node_command(
    side: PreparedSide, orders: Orders, cwd: Path, extra_env: Mapping[str, str], paths: list[Path]
) -> Command:
    env = {**extra_env, ORDERS: orders.to_json()}
    if shapes := side.environment.values().get(tuning.LOG_FILE):
        env[tuning.LOG_FILE] = shapes.replace(tuning.NODE, f"node{orders.node}")
    argv = [side.python, str(Path(KEEPER).with_name("node.py"))]
    if side.hosts and not side.container:
        argv = [side.python, "-I", "-S", KEEPER, *argv]
    command = side.command(argv, cwd, env, paths)
    return slurm.on_host(side.hosts[orders.node], command) if side.hosts else command


class _Launch:
    def __init__(self, side: PreparedSide, orders: Orders, redact: Callable[[str], str]) -> None:
        self.side, self.orders, self.redact = side, orders, redact
        self.ranks = [Rank(rank, orders.events(rank), orders.log(rank)) for rank in range(orders.world_size)]
        self.nodes: list[Process] = []

    def supervise(self, timeout: float, on_progress: Callable[[str], None], cancel: threading.Event) -> None:
        heard, printed, launcher_ended = time.monotonic(), 0, math.inf
        while True:
            statuses = [node.status() for node in self.nodes]  # first, so that no rank's last word is missed
            news = [rank.update() for rank in self.ranks]
            for line in news[0]:
                on_progress(line)
            now = time.monotonic()
            if any(news) or (self.orders.framework is None and printed != (printed := self.ranks[0].log_size())):
                heard = now
            if any(rank.failed for rank in self.ranks):
                self._wait_until(lambda: all(rank.ended for rank in self.ranks), _SETTLE_SECONDS)
                raise self._error(describe_failure(self.ranks))
            if all(rank.ended for rank in self.ranks):
                return
            if cancel.is_set():
                raise Cancelled(f"side {self.side.name}: cancelled")
            if any(statuses) or None not in statuses:
                launcher_ended = min(launcher_ended, now)
                if not self.side.hosts or now - launcher_ended > _SETTLE_SECONDS:
                    raise self._error(self._describe_lost_launcher())
            if now - heard > timeout:
                raise self._error(self._describe_hang(timeout))
            cancel.wait(POLL_SECONDS)

    def stop(self) -> None:
        for node in self.nodes:
            node.ask_to_stop()
        # Read before the stop takes effect: a launcher's complaints about being stopped would only mislead.
        output = self._launcher_output()
        if output and not all(rank.status == 0 for rank in self.ranks):
            with contextlib.suppress(AlignError):
                write_atomic(Path(self.orders.log_dir, "launcher.log"), output)

    def _wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for rank in self.ranks:
                rank.update()

    def _describe_hang(self, timeout: float) -> str:
        if self.orders.framework is None:  # a user's command has no handler for the signal, and would die of it
            return describe_hang(self.ranks, timeout)
        running = [dataclasses.replace(rank) for rank in self.ranks]  # the signal may end a rank that is starting
        self.orders.stack_request.touch()
        self._wait_until(lambda: all(rank.ended or rank.stack() for rank in self.ranks), _STACK_SECONDS)
        time.sleep(0.1)  # for the rest of the last stack
        return describe_hang(running, timeout)

    def _describe_lost_launcher(self) -> str:
        status = next((status for node in self.nodes if (status := node.status())), 0)
        waiting = ", ".join(str(rank.number) for rank in self.ranks if not rank.ended)
        return f"the launcher ended with status {status} before rank {waiting} did{tail(self._launcher_output())}"

    def _launcher_output(self) -> str:
        return self.redact("".join(node.output() for node in self.nodes))

    def _error(self, message: str) -> AlignError:
        return AlignError(self.redact(f"side {self.side.name}: {message}"))
