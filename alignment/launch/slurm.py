"""Placing workers on the nodes of the Slurm allocation that the harness runs in.

The job runs `align run CASE --out RUN_DIR --nodes N` on its first node. For each side in turn, that starts one step a
node: srun, then the container if there is one, then torchrun or paddle.distributed.launch, then the ranks. A single
rank or a command uses one node. The checkout comes first on PYTHONPATH, in a container too.

The run directory is made absolute once, at submission. Its path may hold spaces, quotes, `$` and `%`, but Slurm cannot
write its log under a backslash or a line break, so those are refused. An argument that holds a secret is not written to
the script, and travels as ALIGN_SECRET_N in the job's environment.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from alignment.errors import AlignError
from alignment.launch.processes import Command


def _call(*argv: str) -> str:
    """The output of one of Slurm's commands."""
    try:
        done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    except OSError as error:
        raise AlignError(f"{argv[0]}: {error.strerror}; is Slurm installed on this machine?") from None
    if done.returncode:
        raise AlignError(f"{argv[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def nodes_used(world_size: int, nodes: int) -> int:
    """The most nodes that hold the same number of ranks each."""
    return max(count for count in range(1, min(nodes, world_size) + 1) if world_size % count == 0)


def allocated_hosts(nodes: int) -> list[str]:
    if not (names := os.environ.get("SLURM_JOB_NODELIST")):
        raise AlignError("--nodes needs a Slurm allocation: use `align submit`, or run inside sbatch or salloc")
    hosts = _call("scontrol", "show", "hostnames", names).split()
    if len(hosts) < nodes:
        raise AlignError(f"--nodes {nodes}: the allocation has only {len(hosts)} ({names})")
    return hosts[:nodes]


def address_of(host: str) -> str:
    """A node's name in Slurm need not be one that resolves."""
    found = re.search(r"\bNodeAddr=(\S+)", _call("scontrol", "show", "node", host))
    return found[1] if found else host


def on_host(host: str, command: Command) -> Command:
    """One step a node, so that each is given its own node rank and files even inside a container."""
    # --overlap: the two sides share the allocation. --export: a job submitted with NONE would pass on nothing.
    srun = ["srun", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--overlap", "--cpu-bind=none", "--export=ALL"]
    return Command([*srun, *command.argv], command.env, command.cwd)


@contextlib.contextmanager
def submitted(script: Path, variables: Mapping[str, str], *, wait: bool) -> Iterator[tuple[str, Callable[[], int]]]:
    """The new job's id, and a function that waits for sbatch's exit status: with `wait`, that of the job."""
    argv = ["sbatch", "--parsable", *(["--wait"] if wait else []), str(script)]
    try:
        sbatch = subprocess.Popen(argv, env={**os.environ, **variables}, stdout=subprocess.PIPE, text=True)
    except OSError as error:
        raise AlignError(f"sbatch: {error.strerror}; is Slurm installed on this machine?") from None
    with sbatch:
        try:
            assert sbatch.stdout
            if not (job := sbatch.stdout.readline().partition(";")[0].strip()).isdigit():
                raise AlignError(f"{script}: sbatch did not accept the job")
            yield job, sbatch.wait
        finally:
            sbatch.terminate()
