"""Data parallel for a transformers model, with torch's own wrappers. Both average the ranks' gradients."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

from alignment.spec.job import Job


@contextlib.contextmanager
def joined(job: Job) -> Iterator[int]:
    """Gives this rank's number."""
    if job.parallel.dp == 1:
        yield 0
        return
    if job.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if job.device == "cuda" else "gloo")
    yield torch.distributed.get_rank()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def spread(model: torch.nn.Module, job: Job) -> torch.nn.Module:
    """The module to call. FSDP2 replaces the model's parameters, so make the optimizer afterwards."""
    if not job.parallel.sharded_optimizer:
        alone = job.parallel.dp == 1
        return model if alone else torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    from torch.distributed import device_mesh, fsdp

    mesh = device_mesh.init_device_mesh(job.device, (job.parallel.dp,))
    policy = fsdp.MixedPrecisionPolicy(reduce_dtype=torch.float32 if job.dtype == "bfloat16" else None)
    layers = [each for each in model.modules() if type(each).__name__ in (model._no_split_modules or ())]
    for module in (*reversed(layers), model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
        module.set_force_sum_reduction_for_comms(True)  # and then it divides. gloo has no mean
    return model
