"""Time `align diff` on large logs, as a whole process, beside merely reading the same files. See docs/performance.md.

python benchmarks/large_inputs.py [--scale 0.1] [--only bytes steps] [--scratch DIR]

Exits 1 if a target is missed. The targets hold at scale 1, on idle cores.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from process_cost import run_once

LOG_BYTES, LOG_STEPS, LOG_SECONDS = 10**9, 2_000, 15
STEPS, STEPS_SECONDS, STEPS_MEGABYTES = 200_000, 10, 300

READ_LINES = "import sys\nfor name in sys.argv[1:]:\n    for line in open(name, encoding='utf-8'): pass"
CHATTER = (
    "node3:4021:4188 [2] NCCL INFO Channel 03/0 : 2[2] -> 3[3] via P2P/CUMEM/read comm 0x55d0c8a1f2b0 nranks 8\n"
    "\x1b[32m[2026-01-02 03:04:05,678] [    INFO]\x1b[0m - loss_scale is fixed; saving the data loader's state\x1b[0m\n"
    "[rank2]:[W102 03:04:05.678901234 ProcessGroupNCCL.cpp:4561] Warning: using GPU 2 to perform barrier (operator())\n"
    "[rank2] iteration 41 microbatch 3: forward done, aux_loss: 0.0123, tokens per expert between 118 and 141\n"
    "Loading shards:  50%|█████     | 4/8 [00:03<00:03,  1.21it/s]\r"
)


def loss_at(step: int, drift: float) -> float:
    return (2 + 9 / math.sqrt(step) + 0.1 * math.sin(step)) * (1 + drift)


def megatron(step: int, last: int, loss: float) -> str:
    return (
        f" [2026-01-02 03:04:05.678901] iteration {step:8d}/{last:8d} | consumed samples: {8 * step:12d} |"
        f" elapsed time per iteration (ms): 812.4 | learning rate: {1e-4 * (1 - step / 2 / last):.6E} |"
        f" global batch size:     8 | lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: {loss / 3:.3f} |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def paddleformers(step: int, last: int, loss: float) -> str:
    return (
        f"\x1b[32m[2026-01-02 03:04:05,678] [    INFO]\x1b[0m - loss: {round(loss, 8)},"
        f" learning_rate: {1e-4 * (1 - step / 2 / last):.3e}, global_step: {step}, interval_runtime: 0.8124,"
        f" interval_samples_per_second: 9.8473, interval_steps_per_second: 1.2309, global_norm: {loss / 3},"
        f" progress_or_epoch: {step / last:.4f}, cpu_used_memory: 20.51, cpu_available_memory: 480.2\x1b[0m\n"
    )


def json_line(step: int, last: int, loss: float) -> str:
    record = {"loss": round(loss, 8), "grad_norm": round(loss / 3, 8), "learning_rate": 1e-5}
    return json.dumps(record | {"iteration": f"{step}/{last}", "elapsed_time": "1h 2m 3s", "memory(GiB)": 61.2}) + "\n"


def anchors(step: int, last: int, loss: float) -> str:
    bits = struct.pack("<f", loss)
    tokens, final = (hashlib.md5(data).hexdigest() for data in (bits * 8, bits))
    return (
        f"per_token_loss: rank=0 shape=[1, 8] md5={tokens}\n"
        f"final_loss: rank=0 val={struct.unpack('<f', bits)[0]} md5={final}\n"
    )


class Case(NamedTuple):
    title: str
    line: Callable[[int, int, float], str]
    steps: int
    seconds: float
    megabytes: float = math.inf
    size: int = 0  # the lines between the records fill the file up to this
    drift: float = 2e-6  # of the second side's losses
    status: int = 0
    terms: int = 3  # the loss, the norm and the learning rate


def cases(scale: float, only: Sequence[str]) -> Iterator[Case]:
    if "bytes" in only:
        size = int(LOG_BYTES * scale)
        yield Case(f"{size / 1e9:g} GB Megatron logs", megatron, LOG_STEPS, LOG_SECONDS, size=size)
    if "steps" in only:
        steps = int(STEPS * scale)
        for name, line in (("Megatron", megatron), ("PaddleFormers", paddleformers), ("logging.jsonl", json_line)):
            yield Case(f"{steps:,} steps, {name}", line, steps, STEPS_SECONDS, STEPS_MEGABYTES)
        yield Case(f"{steps:,} steps, anchors", anchors, steps, STEPS_SECONDS, STEPS_MEGABYTES, drift=0, terms=2)
        yield Case(f"{steps:,} steps that differ", megatron, steps, STEPS_SECONDS, STEPS_MEGABYTES, 0, 0.01, 1)


def write(path: Path, case: Case, drift: float) -> None:
    filler = CHATTER * math.ceil(case.size / case.steps / len(CHATTER.encode()))
    with path.open("w", encoding="utf-8", newline="") as file:
        for step in range(1, case.steps + 1):
            file.write(filler + case.line(step, case.steps, loss_at(step, drift)))


def measure(case: Case, folder: Path) -> bool:
    a, b = folder / "a.log", folder / "b.log"
    write(a, case, 0.0)
    write(b, case, case.drift)
    yardstick, _ = run_once([sys.executable, "-c", READ_LINES, a, b])
    cost, output = run_once([sys.executable, "-m", "alignment", "diff", a, b], case.status)
    if f" {case.terms * case.steps:,} tensors" not in output:
        raise SystemExit(f"{case.title}: not every step was compared\n{output}")
    met = cost.seconds <= case.seconds and cost.mebibytes * 2**20 <= case.megabytes * 1e6
    target = f"{case.seconds:g} s" + (f" and {case.megabytes:g} MB" if math.isfinite(case.megabytes) else "")
    print(f"{case.title}\n  reading the lines {yardstick}\n  align diff        {cost}", end="")
    print(f"  {'met' if met else 'MISSED'}: {target}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="of the files' sizes")
    parser.add_argument("--only", nargs="+", choices=("bytes", "steps"), default=("bytes", "steps"))
    parser.add_argument("--scratch", type=Path, help="where to write the files, which take 2 GB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        results = [measure(case, Path(folder)) for case in cases(args.scale, args.only)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
