"""Scores the blind round: python -m benchmarks.blind [NAME...]

Each fault leaves OUT/NAME/score.json, with its catalogue entry and the whole result. Whether a cause tells what to
change, says nothing or is wrong is judged afterwards from those files, against `must_say`.
The exit status is 1 unless every fault is found and, with --clean, every run without a fault passes.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from benchmarks.blind.catalogue import FAULTS, Fault
from benchmarks.blind.scoring import Outcome, run_clean, run_seeded


def main() -> int:
    known = {fault.name: fault for fault in FAULTS}
    parser = argparse.ArgumentParser(
        "python -m benchmarks.blind", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="the faults to run; default all")
    parser.add_argument("--out", type=Path, default=Path("runs/blind"), help="default runs/blind")
    parser.add_argument("--clean", action="store_true", help="run the faults' cases and settings with no fault")
    parser.add_argument("--status-only", action="store_true", help="print no cause or line, so as to stay blind")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"no fault is called {unknown[0]}; there are {', '.join(known)}")
    faults, out = [known[name] for name in dict.fromkeys(arguments.names or known)], arguments.out.resolve()
    passed = _clean(faults, out) if arguments.clean else _score(faults, out, arguments.status_only)
    return 0 if passed else 1


def _clean(faults: list[Fault], out: Path) -> bool:
    statuses = []
    for number, setup in enumerate(dict.fromkeys(fault.setup for fault in faults), 1):
        outcome = run_clean(setup, out / f"clean_{number}")
        _print_status(" ".join((setup.case, *setup.settings)), outcome)
        statuses.append(outcome.status)
    print(f"\n{statuses.count(0)} of {len(statuses)} runs without a fault pass")
    return not any(statuses)


def _score(faults: list[Fault], out: Path, status_only: bool) -> bool:
    found, lines = 0, []
    for fault in faults:
        outcome = run_seeded(fault, out / fault.name)
        line = outcome.finding_with_line(fault.side)
        score = {"fault": dataclasses.asdict(fault), "found": outcome.found, "finding_with_line": line}
        (out / fault.name / "score.json").write_text(json.dumps(score | dataclasses.asdict(outcome), indent=1))
        _print_status(f"{fault.name}: {'found' if outcome.found else 'NOT FOUND'}", outcome)
        if outcome.found and not status_only:
            first, count = outcome.findings[0], len(outcome.findings)
            print(f"  first     {first['phase']} {first['name']} (of {count} findings)")
            print(f"  cause     {first['cause']}")
            print(f"  must say  {fault.must_say}")
            print(f"  line      {f'in finding {line}' if line else 'in no finding'}", flush=True)
        found += outcome.found
        lines.append(line)
    print(f"\n{found} of {len(faults)} found; the results are in {out}")
    if not status_only:
        anywhere = sum(line is not None for line in lines)
        print(
            f"the seeded line is among a finding's places for {anywhere}, and the first finding's for {lines.count(1)}"
        )
    return found == len(faults)


def _print_status(title: str, outcome: Outcome) -> None:
    error = outcome.result.get("error")
    print(f"{title}, exit status {outcome.status}" + (f"\n  error     {error}" if error else ""), flush=True)


if __name__ == "__main__":
    sys.exit(main())
