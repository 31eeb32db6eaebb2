"""hipBLASLt's tuning stages: 0 tunes online, 1 records shapes, 2 tunes them offline, 3 trains with the result.

- Stage 0 acts in Transformer Engine only: TE_HIPBLASLT_TUNING_RUN_COUNT=10 and TE_HIPBLASLT_TUNING_ALGO_COUNT=50.
- Stage 1: HIPBLASLT_LOG_MASK=32 and HIPBLASLT_LOG_FILE=DIR/shapes/SIDE.nodeN.%i.txt.
- Stage 2 runs `hipblaslt-bench`, from the first side's PATH, on each distinct shape, with HIPBLASLT_TUNING_FILE.
- Stage 3: HIPBLASLT_TUNING_OVERRIDE_FILE=DIR/solutions.txt, which must exist.

Each stage removes the other stages' variables. A note names each side for which a stage does nothing: one on the CPU,
and in stage 0 one without Transformer Engine.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from alignment.case.launch_options import LaunchOptions
from alignment.case.schema import Side
from alignment.errors import AlignError
from alignment.files import read_text, write_atomic
from alignment.launch.profiles import Platform
from alignment.launch.side import PreparedSide

BENCH = "hipblaslt-bench"
LOG_FILE, OVERRIDE_FILE = "HIPBLASLT_LOG_FILE", "HIPBLASLT_TUNING_OVERRIDE_FILE"
NODE = "{node}"  # in LOG_FILE, filled in as each node starts


class Skipped(AlignError):
    """Training was left out on purpose, so nothing is aligned."""


def _shapes(options: LaunchOptions) -> Path:
    return Path(options.tuning_dir or "", "shapes")


def _solutions(options: LaunchOptions) -> Path:
    return Path(options.tuning_dir or "", "solutions.txt")


def variables(options: LaunchOptions, side: str) -> dict[str, str | None]:
    online = {"TE_HIPBLASLT_TUNING_RUN_COUNT": "10", "TE_HIPBLASLT_TUNING_ALGO_COUNT": "50"}
    # hipBLASLt puts the process id for %i, so a node's ranks do not overwrite each other. A level would mute the mask.
    log = str(_shapes(options) / f"{side}.{NODE}.%i.txt")
    recording = {"HIPBLASLT_LOG_MASK": "32", "HIPBLASLT_LOG_LEVEL": None, LOG_FILE: log}
    stages: list[Mapping[str, str | None]] = [online, recording, {}, {OVERRIDE_FILE: str(_solutions(options))}]
    if options.tuning is None:
        return {}
    # What the shell keeps from another stage would mix two of them.
    return {**dict.fromkeys(name for stage in stages for name in stage), **stages[options.tuning]}


def check(options: LaunchOptions, platform: Platform, *, deterministic: bool) -> None:
    if options.tuning is None:
        return
    stage = f"hipBLASLt tuning stage {options.tuning}"
    if not platform.hipblaslt:
        raise AlignError(f"{stage} needs the rocm platform, and this is {platform.name}; pass --platform rocm")
    if deterministic:
        raise AlignError(
            f"{stage} and deterministic_mode exclude each other: tuning picks GEMM kernels by timing them, so two "
            "runs may sum in different orders. Leave out tuning, or --set deterministic_mode=false"
        )
    if options.tuning > 0 and not options.tuning_dir:
        raise AlignError(f"{stage} needs --tuning-dir, the folder that stages 1 to 3 share")
    if options.tuning == 3 and not _solutions(options).is_file():
        raise AlignError(f"{_solutions(options)}: no such file; {stage} needs stages 1 and 2 to have run")


def notes(options: LaunchOptions, name: str, side: Side, device: str) -> Iterator[str]:
    """Where the stage does nothing for a side, or may not."""
    nothing = f"hipBLASLt tuning stage {options.tuning} does nothing for {name}"
    if options.tuning is not None and device == "cpu":
        yield f"{nothing}, which runs on the CPU"
    elif options.tuning == 0:
        reason = "only Transformer Engine tunes online. Stages 1 to 3 work without it"
        if side.command and not side.options.get("te_off"):
            yield f"{nothing} unless its command uses Transformer Engine: {reason}"
        else:
            yield f"{nothing}, which runs without Transformer Engine: {reason}"


def begin(options: LaunchOptions, side: PreparedSide) -> None:
    """Do what the stage needs before training. Stage 2 never gets that far."""
    if options.tuning == 1:
        _shapes(options).mkdir(parents=True, exist_ok=True)
    elif options.tuning == 2:
        count = _tune(options, side)
        raise Skipped(
            f"skipped: hipBLASLt tuning stage 2 trains nothing, so nothing was compared. "
            f"It tuned {count} shapes into {_solutions(options)}, which --tuning 3 uses"
        )


def _recorded_shapes(folder: Path) -> list[list[str]]:
    """The arguments of each distinct GEMM, without the solution that hipBLASLt happened to pick for it."""
    shapes: dict[str, None] = {}
    for path in sorted(folder.glob("*.txt")):
        for line in read_text(path, 1 << 32).splitlines():
            if line.startswith(f"{BENCH} "):
                shapes[re.sub(r" --(algo_method|solution_index) +\S+", "", line.removeprefix(BENCH))] = None
    if not shapes:
        raise AlignError(f"{folder}: no recorded shapes; run hipBLASLt tuning stage 1 first")
    return [shape.split() for shape in shapes]


def _tune(options: LaunchOptions, side: PreparedSide) -> int:
    shapes = _recorded_shapes(_shapes(options))
    # The tool appends to its file, and a failure half way must not pass for a finished one.
    found = side.run_dir / "hipblaslt-solutions.txt"
    found.unlink(missing_ok=True)
    for shape in shapes:
        command = side.command([BENCH, *shape], side.run_dir, {"HIPBLASLT_TUNING_FILE": str(found)})
        side.call(shlex.join([BENCH, *shape]), command)
    if not found.is_file():
        raise AlignError(f"{BENCH} wrote no solutions; this hipBLASLt may be too old to know HIPBLASLT_TUNING_FILE")
    write_atomic(_solutions(options), found.read_bytes())
    return len(shapes)
