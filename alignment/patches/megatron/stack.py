"""The order in which the patch sets are applied. Call `prepare` before anything has imported Megatron."""

from __future__ import annotations

import torch

from alignment.patches.megatron import accuracy, bridge_limits, no_gpu, no_te, sharded_checkpoint
from alignment.patches.registry import patch, wrap


def prepare(*, device: str, accurate: bool, compiled: bool = True) -> None:
    """Import Megatron and mcore-bridge, and make them run without Transformer Engine on `device`."""
    if device == "cpu" or not compiled:
        no_compile()
    no_te.hide_packages()
    import megatron.core  # noqa: F401  (it has to see torch as it is while it looks for a GPU)

    if device == "cpu":
        no_gpu.install()
    no_te.install()
    sharded_checkpoint.install()
    bridge_limits.refuse_unsupported()
    if accurate:
        accuracy.install()


@patch
def no_compile() -> None:
    """Megatron's fused functions use torch.compile, which needs a C++ build on a CPU and bypasses the lift."""
    # Switching dynamo off instead would still import the whole compiler, which takes two seconds.
    wrap(torch, "compile")(lambda _, function=None, **options: (lambda each: each) if function is None else function)
