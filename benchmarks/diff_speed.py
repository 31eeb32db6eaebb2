"""Time `align diff` as a whole process, beside numpy's and torch's assert-close. See docs/performance.md.

python benchmarks/diff_speed.py [--scale 0.05] [--only peers scaling small ranks startup] [--scratch DIR]

It needs 20 GiB of disk at scale 1. The dumps hold float32 tensors of 16 MiB, and B is A with relative noise of 1e-6, so
no digest matches and every element is read. A time is the median of three runs from a warm page cache, start-up
included, and memory is the peak resident set. The peers load the same files through the safetensors library, one tensor
at a time, and their memory includes the mapped pages. The dumps of 512 ranks hold 40 small tensors, half of which
differ by noise that no cause fits, so every cause is tried. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from process_cost import Cost, run_once

TENSOR_SHAPE = (2048, 2048)  # 16 MiB of float32
RANK_TENSORS = 40
ALIGN = (sys.executable, "-m", "alignment")

# The peers get the same files, one mapped tensor at a time, and a tolerance that passes.
PEER = """
import pathlib, sys
from safetensors import safe_open
from {library}.testing import {function} as check
for ours in sorted(pathlib.Path(sys.argv[1]).glob("*.safetensors")):
    with safe_open(ours, "{framework}") as a, safe_open(pathlib.Path(sys.argv[2], ours.name), "{framework}") as b:
        for name in a.keys():
            check(b.get_tensor(name), a.get_tensor(name), rtol=5e-5, atol=0)
"""


class Line(NamedTuple):
    text: str
    met: bool | None = None  # None: a figure that has no target


def cost_of(command: Sequence[object], repeats: int, expected_status: int = 0) -> Cost:
    times, cpu_times, sizes = zip(*(run_once(command, expected_status)[0] for _ in range(repeats)), strict=True)
    return Cost(statistics.median(times), statistics.median(cpu_times), max(sizes))


def diff_cost(pair: Sequence[Path], tensors: int, repeats: int, *flags: str) -> Cost:
    """The first run warms the page cache, and shows that every tensor was really measured."""
    command = [*ALIGN, "diff", *pair, "--json", *flags]
    result = json.loads(run_once(command)[1])
    if (result["verdict"], result["compared"]) != ("rounding", tensors):
        raise SystemExit(f"expected {tensors} tensors within rounding: {result}")
    return cost_of(command, repeats)


def _write_pair(a: Path, b: Path, tensors: int, shape: tuple[int, ...]) -> None:
    import numpy as np

    from alignment.dump.keys import Key
    from alignment.dump.writer import DumpWriter, Label

    rng = np.random.default_rng(0)
    values = rng.standard_normal(shape, np.float32)
    noise = 1 + 1e-6 * rng.standard_normal(shape, np.float32)
    writers = DumpWriter(a), DumpWriter(b)
    for number in range(tensors):
        label = Label(Key(1, 0, "output", f"model.layers.{number}.mlp"), "float32")
        scaled = values * np.float32(1 + number / tensors)
        writers[0].add(label, scaled)
        writers[1].add(label, scaled * noise)
    for writer in writers:
        writer.finish({})
    os.sync()


def write_pair(folder: str, tensors: int, shape: tuple[int, ...] = TENSOR_SHAPE) -> tuple[Path, Path]:
    """Written by another process, since a child's peak memory starts from its parent's."""
    pair = Path(folder, "a"), Path(folder, "b")
    with ProcessPoolExecutor(1) as pool:
        pool.submit(_write_pair, *pair, tensors, shape).result()
    return pair


def tensors_in(gibibytes: float) -> int:
    return max(1, round(gibibytes * 64))


def peers(args: argparse.Namespace) -> Iterator[Line]:
    tensors = tensors_in(2 * args.scale)
    commands = {
        "numpy assert_allclose": (sys.executable, "numpy", "assert_allclose", "np"),
        "torch assert_close": (args.torch_python, "torch", "assert_close", "pt"),
    }
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        pair = write_pair(folder, tensors)
        ours = diff_cost(pair, tensors, args.repeats)
        yield Line(f"{f'align diff, 2 x {tensors * 16} MiB':32}{ours}", ours.mebibytes < 400)
        yield Line(f"{'align diff --verify':32}{diff_cost(pair, tensors, args.repeats, '--verify')}")
        costs = []
        for name, (python, library, function, framework) in commands.items():
            code = PEER.format(library=library, function=function, framework=framework)
            costs.append(cost_of([python, "-c", code, *pair], args.repeats))
            yield Line(f"{name:32}{costs[-1]}")
    ratio = min(cost.seconds for cost in costs) / ours.seconds
    yield Line(f"{ratio:.1f} times as fast as the faster peer (target: 5)", ratio >= 5)


def scaling(args: argparse.Namespace) -> Iterator[Line]:
    costs = []
    for tensors in (tensors_in(args.scale), 10 * tensors_in(args.scale)):
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
            costs.append(diff_cost(write_pair(folder, tensors), tensors, args.repeats))
        yield Line(f"{f'align diff, 2 x {tensors * 16} MiB':32}{costs[-1]}")
    seconds, _, memory = (large / small for small, large in zip(*costs, strict=True))
    yield Line(
        f"ten times the data: {seconds:.1f} times the time, {memory:.2f} the memory", seconds < 11 and memory < 1.2
    )


def small(args: argparse.Namespace) -> Iterator[Line]:
    tensors = max(1, round(50_000 * args.scale))
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        cost = diff_cost(write_pair(folder, tensors, (16, 16)), tensors, args.repeats)
    yield Line(f"{f'align diff, {tensors:,} tensors':32}{cost}", cost.seconds < 10)


def _write_ranks(a: Path, b: Path, ranks: int, layout: str) -> None:
    """From the middle layer on, B differs by noise of each rank's own. No cause fits that, so all are tried."""
    import numpy as np

    from alignment.dump.keys import Key
    from alignment.dump.writer import DumpWriter, Label, Place

    rng = np.random.default_rng(0)
    values = rng.standard_normal((RANK_TENSORS, 1 if layout == "replicated" else ranks, 4, 16), np.float32)
    for rank in range(ranks):
        writers = [DumpWriter(path, rank=rank, world_size=ranks) for path in (a, b)]
        places = {"sharded": Place((4 * ranks, 16), (4 * rank, 0)), "summed": Place((4, 16), (0, 0), rank, ranks)}
        for number, piece in enumerate(values[:, rank % values.shape[1]]):
            label = Label(Key(1, 0, "output", f"model.layers.{number}.mlp"), "float32", place=places.get(layout))
            writers[0].add(label, piece)
            noise = 1 + 0.1 * rng.standard_normal(piece.shape, np.float32)
            writers[1].add(label, piece if number < RANK_TENSORS // 2 else piece * noise)
        for writer in writers:
            writer.finish({})


def ranks(args: argparse.Namespace) -> Iterator[Line]:
    count = max(2, round(512 * args.scale))
    for name in ("sharded", "replicated", "summed"):
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder, ProcessPoolExecutor(1) as pool:
            pair = Path(folder, "a"), Path(folder, "b")
            pool.submit(_write_ranks, *pair, count, name).result()
            command = [*ALIGN, "diff", *pair, "--json"]
            result = json.loads(run_once(command, 1)[1])
            if result["differing"] != RANK_TENSORS // 2 or not result["findings"]:
                raise SystemExit(f"expected {RANK_TENSORS // 2} differing tensors and a finding: {result}")
            cost = cost_of(command, args.repeats, 1)
        yield Line(f"{f'diverged, {count} ranks, {name}':32}{cost}", cost.seconds < 5)


def startup(args: argparse.Namespace) -> Iterator[Line]:
    cost = cost_of([*ALIGN, "--help"], args.repeats)
    yield Line(f"{'align --help':32}{cost}", cost.seconds < 0.4)


def main() -> int:
    parts = {part.__name__: part for part in (peers, scaling, small, ranks, startup)}
    parser = argparse.ArgumentParser(description="Time align diff beside its peers. Exits 1 if a target is missed.")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size; 1 needs 20 GiB of disk")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", help="where the dumps go (default: the temporary directory)")
    parser.add_argument(
        "--torch-python",
        default=os.environ.get("ALIGN_TORCH_PYTHON") or Path(__file__).parents[1] / ".envs/torch/bin/python",
    )
    args = parser.parse_args()
    missed = False
    for name in args.only:
        for line in parts[name](args):
            print(line.text + {True: "  ok", False: "  MISSED", None: ""}[line.met], flush=True)
            missed |= line.met is False
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
