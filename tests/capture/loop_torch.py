"""A small training loop as a user might write it. loop_paddle.py computes the same. Arguments switch on mishaps."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(11, 6), nn.Linear(6, 6), nn.Linear(6, 11)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data.copy_(torch.from_numpy(np.random.default_rng(seed).normal(size=parameter.shape).astype("f")))

    def forward(self, input_ids):
        hidden = self.mix(self.embed(input_ids)).tanh()
        return self.head(self.mix(hidden * (1.5 if "fault" in sys.argv else 1)).tanh())


def train(model, record=lambda name, tensor: tensor, rank=0, ranks=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    rows = torch.from_numpy(np.random.default_rng(0).integers(11, size=(6, 2, 5)))
    for step in range(3):
        for ids in rows[2 * step : 2 * step + 2][rank::ranks]:
            labels = torch.cat([ids[:, 1:], torch.full((2, 1), -100)], dim=1)
            logits = record("logits", model(ids))
            if "by_hand" in sys.argv:
                (-logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum() / 16).backward()
                continue
            (nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) * ranks / 2).backward()
        if step == 1 and "killed" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 1 and "unfinished" in sys.argv:
            return
        if "clipped" in sys.argv:
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        if "idle" not in sys.argv:
            optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            nn.functional.cross_entropy(model(rows[0]).flatten(0, 1), rows[0].flatten())


def train_on_rank(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    train(nn.parallel.DistributedDataParallel(Model()), rank=rank, ranks=2)
    torch.distributed.destroy_process_group()


if __name__ == "__main__" and "rank" in sys.argv:
    train_on_rank(int(sys.argv[2]), Path("store").absolute())
elif __name__ == "__main__":
    train(Model().bfloat16() if "bf16" in sys.argv else Model())
    if "raises" in sys.argv:
        raise RuntimeError("the disk is full")
    sys.exit(3 if "fails" in sys.argv else 0)
