"""The entry point. Megatron may be imported only after the stack is prepared."""

from __future__ import annotations

from typing import Any

from alignment.drivers import torch_runtime
from alignment.drivers.megatron.train import start_alone
from alignment.drivers.progress import Ready
from alignment.patches.megatron import local_lora, stack
from alignment.spec.job import Job


def train(job: Job, ready: Ready) -> dict[str, Any]:
    with torch_runtime.importing():
        torch_runtime.configure(job)
        stack.prepare(device=job.device, accurate=False, compiled=not job.lift)  # the library's arithmetic stays
        from alignment.drivers.swift_sft import workflow

    local_lora.when_asked_for()
    if job.parallel.world_size == 1:
        start_alone(job.device)
    return {"changes": workflow.run(job, ready)}
