"""What capturing costs: plain steps against each kind of capture, on a model whose step takes a second.

.venv/bin/python benchmarks/capture_cost.py [--device cuda] [--rounds N] [--cpu-time]

The same training script runs under each mode, taking turns, and times its own steps. A dump's size is given
as a share of all its tensors' bytes, which is what version 1 of the format stores. Exits 1 if a target is missed.

The model is a four-layer transformers llama (hidden size 512, 2,048 tokens a step, float32), with every step captured.
A time is the median step without the first, and varies by about a tenth from run to run. A fifth of this model's bytes
repeat an earlier tensor and are stored once. The rest have random low bits, so compressing them would cost time and
still leave about two thirds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from alignment.dump.dtypes import DTYPES
from alignment.dump.reader import open_dump
from alignment.launch.setup import Environment

TRAIN = """
import json, resource, sys, time, torch
from transformers import LlamaConfig, LlamaForCausalLM
device, steps, clock = sys.argv[1], int(sys.argv[2]), getattr(time, sys.argv[4])
torch.manual_seed(0)
config = LlamaConfig(vocab_size=4096, hidden_size=512, intermediate_size=1408, num_hidden_layers=4)
config.num_attention_heads, config.num_key_value_heads, config.head_dim = 8, 8, 64
model = LlamaForCausalLM(config).to(device).train()
optimizer = torch.optim.AdamW(model.parameters())
ids, times = torch.randint(4096, (4, 512), device=device), []
for _ in range(steps):
    start = clock()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    times.append(clock() - start)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
open(sys.argv[3], "w").write(json.dumps({"times": times[1:], "peak": peak}))
"""
MODES = {"plain": None, "digests only": ["--digests-only"], "sketch": ["--sketch"], "full": []}
TIME_TARGETS = {"digests only": 1.2, "sketch": 1.2, "full": 1.6}
SIZE_TARGETS = {"sketch": 0.01, "full": 0.5}


def train(flags, device, steps, cpu_time):
    torch, threads = Environment("torch"), {"OMP_NUM_THREADS": "1"} if cpu_time else {}
    with tempfile.TemporaryDirectory(prefix="align-cost-") as folder:
        Path(folder, "train.py").write_text(TRAIN)
        command = [os.environ.get(torch.variable) or str(torch.python), "train.py", device, str(steps), "times.json"]
        command.append("process_time" if cpu_time else "perf_counter")
        if flags is not None:
            command = [sys.executable, "-m", "alignment", "capture", "--out", "dump", *flags, "--", *command]
        subprocess.run(command, cwd=folder, env=os.environ | threads, check=True, stdout=subprocess.DEVNULL)
        run = json.loads(Path(folder, "times.json").read_text())
        if flags is not None:
            tensors = open_dump(Path(folder, "dump")).tensors.values()
            run["tensor bytes"] = sum(tensor.size * DTYPES[tensor.dtype].storage.itemsize for tensor in tensors)
            run["bytes"] = sum(file.stat().st_size for file in Path(folder, "dump").iterdir())
        return run


def against(value, target, spec):
    if target is None:
        return format(value, spec)
    return f"{value:{spec}} (target: {target:{spec}}{', MISSED' if value > target else ''})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=2, help="round N trains 4 N steps, to show that memory is flat")
    parser.add_argument("--cpu-time", action="store_true", help="train on one thread and count CPU time, if busy")
    args = parser.parse_args()
    runs = {mode: [] for mode in MODES}
    for number in range(1, args.rounds + 1):
        for mode, flags in MODES.items():
            runs[mode].append(train(flags, args.device, 4 * number, args.cpu_time))
    step = {mode: statistics.median(t for run in runs[mode] for t in run["times"]) for mode in MODES}
    ratio = {mode: step[mode] / step["plain"] for mode in MODES}
    last = {mode: runs[mode][-1] for mode in TIME_TARGETS}
    share = {mode: run["bytes"] / run["tensor bytes"] for mode, run in last.items()}
    print("| Mode | Step | Against plain | Dump | Of its tensors' bytes | Peak memory by round |\n" + "|---" * 6 + "|")
    for mode in MODES:
        cells = [mode, f"{step[mode]:.2f} s", against(ratio[mode], TIME_TARGETS.get(mode), ".2f"), "", ""]
        if mode in last:
            cells[3:] = f"{last[mode]['bytes'] / 2**20:,.1f} MiB", against(share[mode], SIZE_TARGETS.get(mode), ".2%")
        peaks = ", ".join(f"{run['peak']:,}" for run in runs[mode])
        print(f"| {' | '.join(cells)} | {peaks} MiB |")
    slow = any(ratio[mode] > target for mode, target in TIME_TARGETS.items())
    return int(slow or any(share[mode] > target for mode, target in SIZE_TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
