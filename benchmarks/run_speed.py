"""How long runs take, in units of one import of torch, Megatron and ms-swift. Exits 1 if a target is missed.

.venv/bin/python benchmarks/run_speed.py [--rounds 3] [--only readme|glm|bits]

It also checks that forked workers give the same bits as new processes. Run it on idle cores.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from alignment import locations
from alignment.compare.diff import diff_dumps
from alignment.dump.reader import open_dump
from alignment.launch.setup import Environment

ROOT = Path(__file__).resolve().parents[1]
README = ("glm52", "--set", "train.steps=2", "--set", "sides.paddle.patch=examples/wrong_epsilon.py")
GLM_CASES = ("glm45_air", "glm45_air_ep2", "glm52", "glm52_bf16", "glm52_ep2_pp2", "glm52_fp32", "glm52_tp2_sp")
# A run's arguments and its exit status. Between them they cover one rank and several, lifted and native.
BOTH_WAYS = {
    "the README's run": (README, 1),
    "glm45_air": (("glm45_air",), 0),
    "glm52_bf16": (("glm52_bf16",), 0),
    "glm52_ep2_pp2": (("glm52_ep2_pp2",), 0),
    "glm52_tp2_sp": (("glm52_tp2_sp", "--set", "prove_determinism=false"), 0),
}


class Timing(NamedTuple):
    wall: float
    cpu: float


def timed(command: Sequence[object], status: int, scratch: str) -> tuple[Timing, str]:
    """Dumps are reused only between commands with the same `scratch`."""
    cpu, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    words = list(map(str, command))
    env = {**os.environ, "XDG_CACHE_HOME": scratch, "ALIGN_ENVS": str(locations.environments())}
    done = subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    timing = Timing(time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu)
    if done.returncode != status:
        raise SystemExit(f"{' '.join(words)} exited with {done.returncode}, not {status}:\n{done.stdout}{done.stderr}")
    return timing, done.stdout


def align_run(arguments: Sequence[str], status: int, scratch: str, name: str) -> tuple[Timing, dict[str, Any]]:
    command = [sys.executable, "-m", "alignment", "run", *arguments, "--json", "--out", Path(scratch, name)]
    timing, printed = timed(command, status, scratch)
    result = json.loads(printed)
    if unforked := [note for note in result["notes"] if "was not forked" in note]:
        raise SystemExit(unforked[0])
    return timing, result


def unit() -> Timing:
    torch = Environment("torch")
    python = os.environ.get(torch.variable) or torch.python
    with tempfile.TemporaryDirectory() as scratch:
        return timed([python, "-c", "import torch, megatron.core, swift"], 0, scratch)[0]


def readme_run() -> Iterator[Timing]:
    """Fresh, and then with the Torch dump reused."""
    with tempfile.TemporaryDirectory(prefix="align-speed-") as scratch:
        for reused in (False, True):
            timing, result = align_run(README, 1, scratch, f"reused-{reused}")
            causes = [finding["cause"] for finding in result["findings"]]
            if result["sides"]["torch"]["reused"] != reused or len(causes) != 1 or "norm epsilon" not in causes[0]:
                raise SystemExit(f"this is not the README's run: {causes}, {result['notes']}")
            yield timing


def glm_cases() -> Timing:
    with tempfile.TemporaryDirectory(prefix="align-speed-") as scratch:
        tests = [f"alignment/suite.py::{case}" for case in GLM_CASES]
        return timed([sys.executable, "-m", "pytest", *tests, "--align-out", Path(scratch, "runs")], 0, scratch)[0]


def same_bits(title: str, arguments: Sequence[str], status: int) -> bool:
    with tempfile.TemporaryDirectory(prefix="align-speed-") as scratch:
        dumps, results = [], []
        for executor in ("fork", "process"):
            result = align_run([*arguments, "--fresh", "--executor", executor], status, scratch, executor)[1]
            results.append([result[key] for key in ("verdict", "compared", "max_error", "findings", "checks")])
            dumps.append({path.parent.name: open_dump(path) for path in Path(scratch, executor).glob("*/dump")})
        forked, new = dumps
        same = len(forked) >= 2 and forked.keys() == new.keys() and results[0] == results[1]
        same = same and all(diff_dumps(new[name], forked[name]).verdict == "bitwise" for name in new)
        tensors = sum(len(dump.tensors) for dump in new.values())
    print(f"| {title} | {len(new)} | {tensors:,} | {'yes' if same else 'NO'} |", flush=True)
    return same


def row(title: str, timings: Sequence[Timing], one_unit: float, target: float | None = None) -> bool:
    wall, cpu = (statistics.median(each) for each in zip(*timings, strict=True))
    met = target is None or wall <= target * one_unit
    goal = "" if target is None else f"{target:g}{'' if met else ', MISSED'}"
    print(f"| {title} | {wall:.1f} s | {cpu:.1f} s | {wall / one_unit:.2f} | {goal} |", flush=True)
    return met


def speed(rounds: int, only: str | None) -> list[bool]:
    unit()  # fills the page cache
    units, readme = [], []
    for _ in range(rounds):  # in turns, so that a change in the machine's speed meets both
        units.append(unit())
        readme += [tuple(readme_run())] if only != "glm" else []
    one_unit = statistics.median(each.wall for each in units)
    print("| Work | Time | CPU time | Units | Target |\n|---|---|---|---|---|")
    met = [row("`import torch, megatron.core, swift`", units, one_unit)]
    if readme:
        fresh, reused = zip(*readme, strict=True)
        met.append(row("the README's failing run, fresh", fresh, one_unit, 2))
        met.append(row("the same, with the Torch dump reused", reused, one_unit, 1))
    if only != "readme":
        met.append(row("seven glm cases, in one pytest session", [glm_cases()], one_unit, 24))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="the unit and the README's run are medians of this many")
    parser.add_argument("--only", choices=("readme", "glm", "bits"))
    args = parser.parse_args()
    met = speed(args.rounds, args.only) if args.only != "bits" else []
    if args.only in (None, "bits"):
        print("\n| Forked against `--executor process` | Dumps | Tensors | Same bits |\n|---|---|---|---|")
        met += [same_bits(title, *run) for title, run in BOTH_WAYS.items()]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
