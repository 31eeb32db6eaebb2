"""What capturing costs: plain steps against digests-only and full capture, on a model whose step takes a second.

.venv/bin/python benchmarks/capture_cost.py [--device cuda] [--rounds N]

The same training script runs under each mode, taking turns, and times its own steps.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from alignment.launch.setup import Environment

TRAIN = """
import json, resource, sys, time, torch
from transformers import LlamaConfig, LlamaForCausalLM
device, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
config = LlamaConfig(vocab_size=4096, hidden_size=512, intermediate_size=1408, num_hidden_layers=4)
config.num_attention_heads, config.num_key_value_heads, config.head_dim = 8, 8, 64
model = LlamaForCausalLM(config).to(device).train()
optimizer = torch.optim.AdamW(model.parameters())
ids, times = torch.randint(4096, (4, 512), device=device), []
for _ in range(steps):
    start = time.perf_counter()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    times.append(time.perf_counter() - start)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
open(sys.argv[3], "w").write(json.dumps({"times": times[1:], "peak": peak}))
"""
MODES = {"plain": None, "digests only": ["--digests-only"], "full": []}
TARGET = 1.2


def train(flags, device, steps):
    torch = Environment("torch")
    with tempfile.TemporaryDirectory(prefix="align-cost-") as folder:
        Path(folder, "train.py").write_text(TRAIN)
        command = [os.environ.get(torch.variable) or str(torch.python), "train.py", device, str(steps), "times.json"]
        if flags is not None:
            command = [sys.executable, "-m", "alignment", "capture", "--out", "dump", *flags, "--", *command]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "times.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=2, help="round N trains 4 N steps, to show that memory is flat")
    args = parser.parse_args()
    runs = {mode: [] for mode in MODES}
    for number in range(1, args.rounds + 1):
        for mode, flags in MODES.items():
            runs[mode].append(train(flags, args.device, 4 * number))
    step = {mode: statistics.median(t for run in runs[mode] for t in run["times"]) for mode in MODES}
    print("| Mode | Step | Against plain | Peak memory by round |\n|---|---|---|---|")
    for mode in MODES:
        peaks = ", ".join(f"{run['peak']:,}" for run in runs[mode])
        print(f"| {mode} | {step[mode]:.2f} s | {step[mode] / step['plain']:.2f} | {peaks} MiB |")
    return int(step["digests only"] > TARGET * step["plain"])


if __name__ == "__main__":
    sys.exit(main())
