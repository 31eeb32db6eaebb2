"""Dispatch to a subcommand, and turn every failure into a message and exit status 2.

A subcommand is a module here with `add_arguments(parser)` and `execute(args) -> int`. Only the one that was asked
for is imported, which keeps start-up short.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from alignment import __version__
from alignment.cli.output import escaping_output
from alignment.errors import AlignError, ExitStatus
from alignment.launch.agents.redact import Redactor, assigned_secrets
from alignment.report.styling import printable

if TYPE_CHECKING:
    from alignment.cli.attempt import Attempt

COMMANDS = {
    "run": "train both sides of a case, compare them, and say where they part",
    "audit": "check each side of a case against itself, to find bugs that both may have",
    "diff": "compare two dumps, logs or tensor files",
    "freeze": "write a case's baseline",
    "show": "list a dump, or print one of its tensors",
    "report": "render a run or a history of runs as HTML, Markdown, JSON and CSV",
    "capture": "dump the tensors of a training command, unchanged",
    "check": "compare a Paddle recipe with an ms-swift recipe",
    "cut": "cut a checkpoint down to some layers and experts",
    "setup": "create the Torch and Paddle environments",
    "doctor": "explain the environment that each side would get",
    "pin": "prepare the environments from pinned sources",
    "submit": "run a case as a Slurm job",
    "prune": "delete old runs",
}


def _path(text: str) -> Path:
    if not text:  # as from an unset shell variable; Path would read it as the working folder
        raise argparse.ArgumentTypeError("expected a path, found an empty string")
    return Path(text)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("type", Path, _path)

    def error(self, message: str) -> NoReturn:
        raise AlignError(f"{message}\n{self.format_usage().rstrip()}")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="align",
        description="Prove that two training stacks compute the same thing.",
        epilog="Exit status: 0 aligned, 1 diverged, 2 could not compare.",
    )
    parser.add_argument("--version", action="version", version=f"align {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv and argv[0] == name:
            module = importlib.import_module(f"alignment.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(execute=module.execute, argv=argv)
    return parser.parse_args(argv)


def _interrupt(signum: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt


def _attempt(argv: Sequence[str]) -> Attempt | None:
    if not argv or argv[0] not in ("run", "audit", "freeze", "submit", "diff", "report"):
        return None
    from alignment.cli.attempt import Attempt

    return Attempt(argv)


def _record_failure(attempt: Attempt | None, argv: Sequence[str], message: str) -> None:
    try:
        if attempt := attempt or _attempt(argv):  # an interrupt may have come before it was made
            attempt.record_failure(message)
    except (Exception, KeyboardInterrupt) as error:
        print(f"align: an earlier result may still be in place, and is not this command's: {error}", file=sys.stderr)


@escaping_output()
def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    # A scheduler's SIGTERM unwinds like Ctrl-C, so that workers are stopped.
    previous = signal.signal(signal.SIGTERM, _interrupt)
    attempt = None
    try:
        attempt = _attempt(argv)
        args = _parse(argv)
        status = int(args.execute(args))
        sys.stdout.flush()
        return status
    except AlignError as error:
        message = str(error)
    except KeyboardInterrupt:
        message = "interrupted"
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitStatus.ERROR
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except Exception as error:
        message = f"internal error, not a verdict (ALIGN_TRACEBACK=1 shows where): {type(error).__name__}: {error}"
        if os.environ.get("ALIGN_TRACEBACK"):
            _record_failure(attempt, argv, message)
            raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    message = Redactor(*assigned_secrets(argv))(message)
    print(f"align: {printable(message)}", file=sys.stderr)
    _record_failure(attempt, argv, message)
    if "--json" in (argv[: argv.index("--")] if "--" in argv else argv):
        print(json.dumps({"verdict": "error", "error": message, "compared": 0, "findings": []}))
    return ExitStatus.ERROR
