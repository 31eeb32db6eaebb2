"""The process's device, kernels and determinism, set before any model is built."""

from __future__ import annotations

import contextlib
import os
import random
from typing import Any

import numpy as np
import paddle

from alignment.errors import AlignError
from alignment.patches.emulation import emulate_bfloat16
from alignment.spec.job import Job

_DETERMINISM_FLAGS = ("FLAGS_cudnn_deterministic", "FLAGS_embedding_deterministic")
_ACCURACY_FLAG = "FLAGS_use_accuracy_compatible_kernel"


def prepare(job: Job) -> dict[str, Any]:
    """Returns the dump's provenance, read back from Paddle."""
    if job.device == "cuda" and not paddle.device.cuda.device_count():
        raise AlignError("device: cuda, but this Paddle sees no GPU")
    paddle.set_device(f"gpu:{paddle.distributed.ParallelEnv().device_id}" if job.device == "cuda" else "cpu")
    for seed in (random.seed, np.random.seed, paddle.seed):
        seed(job.recipe.seed)
    flags = dict.fromkeys(_DETERMINISM_FLAGS, job.deterministic_mode) | {_ACCURACY_FLAG: job.use_accuracy_compatible}
    emulated = job.dtype == "bfloat16" and job.device == "cpu"
    if emulated:
        emulate_bfloat16()
    return {
        "determinism": {"seed": job.recipe.seed, **_set_flags(flags)},
        "optimizer": job.optimizer,
        "threads": _set_threads(),
        "device_name": paddle.device.cuda.get_device_name() if job.device == "cuda" else _instruction_set(),
        **({"emulated": True} if emulated else {}),
    }


def _set_flags(flags: dict[str, bool]) -> dict[str, Any]:
    in_force: dict[str, Any] = {}
    for name, value in flags.items():
        with contextlib.suppress(ValueError):  # a CPU build has no CUDA flags
            kind = type(paddle.get_flags(name)[name])
            paddle.set_flags({name: kind(value)})
            in_force |= paddle.get_flags(name)
    return in_force


def _set_threads() -> int:
    """Paddle's CPU kernels use one thread unless they are told otherwise."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(int(asked), 1) if asked.isdecimal() else 1
    paddle.base.core.set_num_threads(threads)
    return threads


def _instruction_set() -> str:
    core = paddle.base.core
    return "AVX512" if core.supports_avx512f() else "AVX" if core.avx_supported() else "DEFAULT"
