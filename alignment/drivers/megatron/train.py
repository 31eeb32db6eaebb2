"""The backend's entry point. Megatron may be imported only after the stack is prepared."""

from __future__ import annotations

import os
from typing import Any

import torch

from alignment.drivers import torch_runtime
from alignment.drivers.progress import Ready
from alignment.patches.megatron import stack
from alignment.spec.job import Job


def train(job: Job, ready: Ready) -> dict[str, Any]:
    with torch_runtime.importing():
        torch_runtime.configure(job)
        stack.prepare(device=job.device, accurate=job.use_accuracy_compatible, compiled=not job.lift)
        from alignment.drivers.megatron import trainer

    if job.parallel.world_size == 1:
        start_alone(job.device)
    trainer.run(job, ready)
    return {}


def start_alone(device: str) -> None:
    """One process needs no rendezvous, and so no port."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
