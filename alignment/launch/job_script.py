"""The batch script of `align submit`."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from alignment import locations
from alignment.case.plan import Plan
from alignment.errors import AlignError
from alignment.launch import slurm, tuning
from alignment.launch.agents.node import LAUNCHERS
from alignment.launch.choices import LaunchChoices
from alignment.launch.containers import runtime_for
from alignment.launch.hooks import find_hooks
from alignment.launch.profiles import load_platform
from alignment.spec.backends import BACKENDS

JOB_LOG = "slurm-%j.out"


@dataclass(frozen=True)
class JobScript:
    text: str
    secrets: dict[str, str]  # arguments that belong in no file, and reach the job through sbatch's environment


def check_job(plan: Plan, choices: LaunchChoices) -> None:
    """Refuse now what the job would refuse after its wait in the queue. The nodes' hardware is not known yet."""
    options, nodes = choices.options(plan.case), choices.nodes or 1
    if options.platform != "auto":
        deterministic = any(side.deterministic_mode for side in plan.sides.values())
        tuning.check(options, load_platform(options.platform), deterministic=deterministic)
    find_hooks(options.hooks, None)
    mounts = options.mounts if any(choices.image(plan.case, name) for name in plan.sides) else ()
    if missing := [path for path in (plan.case.data.path, *mounts) if path and not Path(path).exists()]:
        raise AlignError(f"{missing[0]}: no such file or folder, and the job needs it")
    sizes = [side.parallel.world_size for side in plan.sides.values()]
    if all(slurm.nodes_used(size, nodes) < nodes for size in sizes):
        ranks = " and ".join(map(str, sizes))
        raise AlignError(f"--nodes {nodes}: the sides have {ranks} ranks, and neither can be spread evenly over them")


def job_script(
    plan: Plan, choices: LaunchChoices, run_dir: Path, arguments: Sequence[str], sbatch: Mapping[str, str | None]
) -> JobScript:
    """`arguments` follow `align run`. `sbatch` has further options for Slurm, by their long names."""
    nodes, redact = choices.nodes or 1, choices.redactor(plan.case)
    sizes = [side.parallel.world_size for side in plan.sides.values()]
    directives = {
        "job-name": f"align-{plan.loaded.name}",
        "nodes": str(nodes),
        "ntasks-per-node": "1",
        "cpus-per-task": str(max(size // slurm.nodes_used(size, nodes) for size in sizes)),
        "chdir": str(run_dir),
        "output": _log_pattern(run_dir),
        "export": "ALL",
        **sbatch,
    }
    secrets = {f"ALIGN_SECRET_{index}": word for index, word in enumerate(arguments) if redact(word) != word}
    words = [
        f'"$ALIGN_SECRET_{index}"' if f"ALIGN_SECRET_{index}" in secrets else _quoted(word)
        for index, word in enumerate(arguments)
    ]
    checkout = locations.checkout()
    lines = [
        "#!/bin/bash",
        *(_directive(name, value) for name, value in directives.items()),
        "",
        "# The harness runs on the first node, starts each side's workers as below, and ends by comparing them.",
        "# The job's exit status is its verdict: 0 aligned, 1 diverged, 2 could not compare.",
        *(f"#   {' '.join(redact(line).split())}" for line in _how_sides_start(plan, choices)),
        "",
        f"run_dir={_quoted(str(run_dir))}",
        f"python={_quoted(sys.executable)}",
        *([f'export PYTHONPATH={_quoted(str(checkout))}"${{PYTHONPATH:+:$PYTHONPATH}}"'] if checkout else []),
        'export WANDB_DIR="$run_dir"',
        f"cd {_quoted(str(Path.cwd()))} || exit 2",
        "# Python exits with 1 when it cannot import, which would read as a verdict.",
        '"$python" -P -m alignment --version || exit 2',
        " \\\n  ".join(['exec "$python" -P -m alignment run --out "$run_dir"', *words]),
    ]
    return JobScript("\n".join(lines) + "\n", secrets)


def _log_pattern(run_dir: Path) -> str:
    """Slurm expands `%` in the whole path, even a relative one's folder, and drops every backslash."""
    if "\\" in str(run_dir):
        raise AlignError(
            f"{run_dir}: Slurm cannot write a log under a path that holds a backslash; choose another --out"
        )
    return f"{str(run_dir).replace('%', '%%')}/{JOB_LOG}"


def _how_sides_start(plan: Plan, choices: LaunchChoices) -> Iterator[str]:
    options = choices.options(plan.case)
    for name, side in plan.sides.items():
        size = side.parallel.world_size if side.backend else 1
        steps = [f"srun on {slurm.nodes_used(size, choices.nodes or 1)} node(s)"]
        if image := choices.image(plan.case, name):
            steps.append(
                f"{options.runtime or runtime_for(image)} {image}, with {locations.PACKAGE} first on PYTHONPATH"
            )
        if size > 1:
            steps.append(LAUNCHERS[BACKENDS[side.backend].framework])
        yield f"{name}: {' > '.join(steps)} > {size} rank(s) of {side.backend or 'its command'}"


def _quoted(text: str) -> str:
    """As shlex.quote, but in a form that shellcheck does not take for a mistaken `$` or backslash."""
    if not re.search(r"[$`\\~\u2018\u2019\u201c\u201d]", text):
        return shlex.quote(text)
    escapes = {"'": "\\'", "\\": "\\\\"}
    return "$'" + "".join(escapes.get(character, character) for character in text) + "'"


def _directive(name: str, value: str | None) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
        raise AlignError(f"--sbatch {name}: expected the long name of an sbatch option, such as mem=64G")
    if value is None:
        return f"#SBATCH --{name}"
    if "\n" in value or "\r" in value:
        raise AlignError(f"{value!r}: Slurm cannot take a line break in --{name}")
    # sbatch reads quotes as a shell does, but a backslash escapes inside them too.
    return f"#SBATCH --{name}=" + shlex.quote(value).replace("\\", "\\\\")
