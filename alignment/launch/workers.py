"""Starting a side's workers: forked, or as new processes here, in a container or on Slurm's nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from alignment.files import read_json_object
from alignment.launch import forking, slurm, tuning
from alignment.launch.agents import trainer
from alignment.launch.agents.loopback import reserved_port
from alignment.launch.agents.orders import ARGUMENT_DEFAULTS, LOOPBACK, ORDERS, Orders
from alignment.launch.parents import CannotFork
from alignment.launch.processes import KEEPER, Command, started
from alignment.launch.side import PreparedSide
from alignment.launch.supervisor import Cancelled, Supervisor

WORKER = "alignment.worker.main"


def run_worker(
    side: PreparedSide,
    job_file: Path,
    log_dir: Path,
    *,
    timeout: float,
    on_progress: Callable[[str], None],
    cancel: threading.Event,
    second_start: bool = False,
) -> None:
    """Run a job on every rank. `timeout` is seconds without a progress line. The job's paths must be absolute.

    A job with `second_start` is forked from another parent than those without, so that it can test that they repeat.
    """
    job_file, log_dir = job_file.absolute(), log_dir.absolute()
    argv = [side.python, "-m", trainer.__name__, "-m", WORKER, str(job_file)]
    with _launch(side, argv, side.framework, log_dir, {}) as launch:
        if not (forking.can_fork(side) and _fork_node(launch, timeout, cancel, second=second_start)):
            # `python -m` looks in the working folder first, where the caller's might hold a stale copy of anything.
            _start_nodes(launch, log_dir, {}, list(_job_paths(job_file)) if side.container else [])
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
    with _launch(side, argv, None, log_dir.absolute(), extra_env) as launch:
        _start_nodes(launch, cwd or Path.cwd(), extra_env, [])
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
    yield from (Path(job[key]) for key in ("checkpoint", "isolate") if job.get(key))
    yield from (Path(job[key]).parent for key in ("batches", "patch") if job.get(key))
    for link in Path(job["checkpoint"]).iterdir() if job.get("checkpoint") else ():
        if link.is_symlink():
            yield from ((link.parent / link.readlink()).parent, link.resolve().parent)


@contextlib.contextmanager
def _launch(
    side: PreparedSide, argv: Sequence[str], framework: str | None, log_dir: Path, extra_env: Mapping[str, str]
) -> Iterator[Supervisor]:
    """A supervisor with its orders, and as yet no nodes."""
    nodes = len(side.hosts) if framework and side.hosts else 1
    address = slurm.address_of(side.hosts[0]) if nodes > 1 else LOOPBACK
    per_node = side.world_size // nodes if framework else 1
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        orders = Orders(list(argv), framework, side.device, str(log_dir), address, port, per_node, nodes)
        shutil.rmtree(orders.mailbox, ignore_errors=True)  # what a killed run left must not speak for this one
        orders.mailbox.mkdir(parents=True)
        stack.callback(shutil.rmtree, orders.mailbox, ignore_errors=True)
        for rank in range(orders.world_size):
            orders.log(rank).unlink(missing_ok=True)
        yield stack.enter_context(Supervisor(side, orders, side.environment.redactor(extra_env)))


def _fork_node(launch: Supervisor, timeout: float, cancel: threading.Event, *, second: bool) -> bool:
    """Whether it was forked. If the parent has a problem, new processes start instead and report that problem."""
    side, deadline = launch.side, time.monotonic() + timeout

    def keep_waiting() -> None:
        if cancel.is_set():
            raise Cancelled(f"side {side.name}: cancelled")
        if time.monotonic() > deadline:
            raise CannotFork(f"importing its framework took more than {timeout:g} s")

    env = _node_command(side, launch.orders, Path(), {}, []).env
    try:
        launch.add(forking.forked(side, launch.orders, env, keep_waiting, second=second))
    except CannotFork as reason:
        if (note := launch.redact(f"{side.name} was not forked, which is slower: {reason}")) not in side.notes:
            side.notes.append(note)
        return False
    return True


def _start_nodes(launch: Supervisor, cwd: Path, extra_env: Mapping[str, str], paths: list[Path]) -> None:
    for node in range(launch.orders.nodes):
        orders = dataclasses.replace(launch.orders, node=node)
        launch.add(started(_node_command(launch.side, orders, cwd, extra_env, [Path(orders.log_dir), *paths])))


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
