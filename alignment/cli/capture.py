"""`align capture --out DIR -- COMMAND...`"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence

from alignment.errors import AlignError, ExitStatus
from alignment.launch.capturing import capture_environment, finish_capture
from alignment.launch.processes import KEEPER
from alignment.pairing.name_maps import BUNDLED
from alignment.spec.capture import CaptureOptions

_MAX_NUMBERS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="a new directory for the dump")
    add("--side", default="", metavar="NAME", help="what `align diff` calls this run (default: its framework)")
    add("--steps", type=_steps, metavar="1,3-5", help="the steps whose tensors are kept (default: all)")
    add("--last-step", type=_positive, metavar="N", help="record nothing after this step, not even losses")
    state = "keep Adam's state as these steps find it, to compare with a run that was resumed there"
    add("--optimizer-state", type=_steps, default=(), metavar="STEPS", help=state)
    add(
        "--ranks",
        type=_numbers,
        metavar="0,2-3",
        help="keep only these ranks' shards, with names that start with `rankN.`",
    )
    add("--include", action="append", metavar="GLOB", help="keep only these names; may be repeated")
    add("--exclude", action="append", default=[], metavar="GLOB", help="leave these names out; may be repeated")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--digests-only", action="store_true", help="keep only a hash of each tensor, which can prove equal bits")
    instead("--sketch", action="store_true", help="keep only a short sketch of each tensor, to judge rounding")
    add("--lift", action="store_true", help="compute in float64; the command's recipe must be float32")
    add("--isolate", metavar="DUMP", help="give each module the inputs that it has in this dump")
    add(
        "--te-off",
        action="store_true",
        help="build Megatron without Transformer Engine, and without a GPU if there is none",
    )
    add("--pad-multiple", type=_positive, metavar="N", help="make ms-swift pad to a multiple of N")
    maps = f"a name map of your own, or one of {', '.join(BUNDLED)}; may be repeated"
    add("--names", action="append", default=[], metavar="FILE", help=maps)
    add("--checkpoint", default="", metavar="DIR", help="name each parameter after its equal in this checkpoint")
    add("command", nargs="+", metavar="COMMAND", help="the training command, after --")


def execute(args: argparse.Namespace) -> int:
    same = ("out", "side", "steps", "last_step", "ranks", "digests_only", "lift", "isolate", "te_off", "pad_multiple")
    options = CaptureOptions(
        **{name: getattr(args, name) for name in same},
        include=tuple(args.include or ("*",)),
        exclude=tuple(args.exclude),
        names=tuple(args.names),
        sketch=args.sketch,
        state_steps=args.optimizer_state,
        checkpoint=args.checkpoint,
    )
    with capture_environment(options, os.environ) as variables:
        if status := _run(args.command, {**os.environ, **variables}):
            raise AlignError(f"{args.command[0]} ended with status {status}, so {args.out} is not a complete dump")
    dump = finish_capture(options)
    for note in dump.info["notes"]:
        print(f"note: {note}", file=sys.stderr)
    print(f"captured {len(dump.tensors):,} tensors up to step {dump.steps[-1]}", file=sys.stderr)
    print(f"list them with: align show {shlex.quote(args.out)}", file=sys.stderr)
    return ExitStatus.ALIGNED


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The keeper ends the command's processes when its standard input closes, however we come to end."""
    argv = [sys.executable, "-I", "-S", KEEPER, *command]
    with subprocess.Popen(argv, env=environment, stdin=subprocess.PIPE, start_new_session=True) as keeper:
        try:
            return keeper.wait()
        finally:
            assert keeper.stdin
            keeper.stdin.close()
            keeper.wait()


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, found {text!r}")
    return int(text)


def _numbers(text: str) -> tuple[int, ...]:
    numbers: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        run = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not 0 < len(run) <= _MAX_NUMBERS - len(numbers):
            raise argparse.ArgumentTypeError(f"expected numbers and ranges such as 1,3-5, found {text!r}")
        numbers.update(run)
    return tuple(sorted(numbers))


def _steps(text: str) -> tuple[int, ...]:
    if 0 in (steps := _numbers(text)):
        raise argparse.ArgumentTypeError("steps are counted from 1")
    return steps
