"""`align doctor [CASE]` and `align doctor --diff RUN RUN`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from alignment.case.load import load_case
from alignment.case.schema import Case, Side
from alignment.cli.launch_flags import add_launch_arguments, launch_choices
from alignment.errors import AlignError, ExitStatus
from alignment.launch.doctor import Health, SideHealth, Variable, examine
from alignment.launch.run_diff import diff_runs

# Without a case: the two backends that need the most of their environments.
_BOTH_STACKS = Case(model={}, sides={"torch": Side(backend="megatron"), "paddle": Side(backend="paddleformers")})
_WIDEST_COLUMN = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", nargs="?", metavar="CASE", help="a name in configs/, or a path (default: both stacks)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the case")
    parser.add_argument("--backend", help="the backend of a side that names none")
    parser.add_argument("--diff", nargs=2, type=Path, metavar="RUN", help="compare the environments of two runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_launch_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    if args.diff:
        if args.case or args.set:
            raise AlignError("--diff compares two finished runs, and takes no case")
        return _diff(*args.diff, as_json=args.json)
    if not args.case and (args.set or args.backend):
        raise AlignError("--set and --backend need a case")
    case = load_case(args.case, args.set, args.backend).case if args.case else _BOTH_STACKS
    health = examine(case, launch_choices(args))
    print(health.model_dump_json() if args.json else "\n".join(_lines(health)), flush=True)
    for problem in health.problems:
        print(f"align: {problem}", file=sys.stderr)
    return ExitStatus.ERROR if health.problems else 0


def _diff(a: Path, b: Path, *, as_json: bool) -> int:
    differences = diff_runs(a, b)
    if as_json:
        print(json.dumps({"differences": [difference._asdict() for difference in differences]}))
    elif differences:
        rows = [
            (side, name, *("(none)" if v is None else _shown(v) for v in pair)) for side, name, *pair in differences
        ]
        print("\n".join(_table([("side", "what", str(a), str(b)), *rows], indent="")))
    else:
        print("the two runs recorded the same variables, interpreters and packages")
    return int(bool(differences))


def _lines(health: Health) -> Iterator[str]:
    yield f"align {health.align.version} from {health.align.location}, run by {health.python}"
    for name, side in health.sides.items():
        yield ""
        yield from _side_lines(name, side)
    yield ""
    yield f"problems: {len(health.problems)}" if health.problems else "no problems found"


def _side_lines(name: str, side: SideHealth) -> Iterator[str]:
    if not side.device:
        yield f"{name}: {side.backend} cannot start"
        return
    yield f"{name}: {side.backend} on {', '.join(side.devices) or side.device}, platform {side.platform}"
    rows = [("container", "", side.container)] if side.container else []
    rows += [("python", side.python_version, side.python)] if side.python else []
    rows += [(module, found.version or "?", found.location) for module, found in side.packages.items()]
    yield from _table(rows)
    yield ""
    yield from _table([(variable, _origin(found), _shown(found.value)) for variable, found in side.variables.items()])
    yield from (f"  note: {note}" for note in side.notes)


def _origin(variable: Variable) -> str:
    return f"{variable.layer}, over {variable.overrides}" if variable.overrides else variable.layer


def _shown(value: str | None) -> str:
    if value is None:
        return "(removed)"
    return value if value.strip() == value != "" and value.isprintable() else json.dumps(value)


def _table(rows: Sequence[Sequence[str]], indent: str = "  ") -> Iterator[str]:
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        yield (indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))).rstrip()
