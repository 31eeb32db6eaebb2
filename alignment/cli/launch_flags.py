"""The flags that say where and how workers start, shared by the commands that start them."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import get_args

from alignment.case.launch_options import Executor, Runtime, anchored
from alignment.errors import AlignError
from alignment.launch.choices import EVERY_SIDE, LaunchChoices

_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)


def add_launch_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("launching").add_argument
    add("--platform", metavar="NAME", help="cpu, cuda, rocm, kunlunxin or your own FILE.yaml (default: detected)")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="set a variable for both sides")
    add("--hooks", metavar="DIR", help="a folder of hooks, with one folder for each backend")
    add("--tuning", type=int, choices=range(4), metavar="STAGE", help="hipBLASLt tuning stage, 0 to 3")
    add("--tuning-dir", metavar="DIR", help="where tuning stages 1 to 3 keep shapes and solutions")
    add("--container", action="append", default=[], metavar="[SIDE=]IMAGE", help="run workers in this image")
    add("--runtime", choices=get_args(Runtime), help="default: apptainer for FILE.sif or a URL, else docker")
    add("--mount", action="append", default=[], metavar="PATH", help="show this path to containers too")
    add("--passthrough", action="append", default=[], metavar="PATTERN", help="let these variables into containers")
    add("--nodes", type=int, metavar="N", help="spread each side's ranks over up to N Slurm nodes, with srun")
    add("--executor", choices=get_args(Executor), help="process: start each worker anew, through the real launcher")


def launch_choices(args: argparse.Namespace) -> LaunchChoices:
    if args.nodes is not None and args.nodes < 1:
        raise AlignError(f"--nodes {args.nodes}: expected 1 or more")
    return LaunchChoices(
        platform=anchored("platform", args.platform, Path.cwd()),
        env=tuple(map(_variable, args.env)),
        hooks=anchored("hooks", args.hooks, Path.cwd()),
        tuning=args.tuning,
        tuning_dir=anchored("tuning_dir", args.tuning_dir, Path.cwd()),
        container=tuple(map(_image, args.container)),
        runtime=args.runtime,
        mounts=tuple(anchored("mounts", args.mount, Path.cwd())),
        passthrough=tuple(args.passthrough),
        nodes=args.nodes,
        executor=args.executor,
    )


def _variable(text: str) -> tuple[str, str]:
    if not (found := _ASSIGNMENT.fullmatch(text)):
        raise AlignError(f"--env {text.partition('=')[0]}: expected NAME=VALUE, such as NCCL_DEBUG=INFO")
    return found[1], found[2]


def _image(text: str) -> tuple[str, str]:
    found = _ASSIGNMENT.fullmatch(text)
    side, image = (found[1], found[2]) if found else (EVERY_SIDE, text)
    return side, anchored("container", image, Path.cwd())
