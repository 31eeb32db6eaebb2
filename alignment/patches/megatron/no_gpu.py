"""Patches for a run on the CPU, since Megatron, mcore-bridge and ms-swift hard-code CUDA.

None changes any arithmetic.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from alignment.patches.megatron import optimizer_types
from alignment.patches.registry import patch, wrap

_CPU = torch.device("cpu")
_FACTORIES = ("tensor", "zeros", "ones", "empty", "empty_like", "full", "arange", "rand")


def install() -> None:
    current_device()
    cuda_literals()
    random_state()
    seed_tracker()
    streams()
    split_sizes()
    optimizer_types.cpu_as_cuda()


@patch
def current_device() -> None:
    """Tensors are made on `torch.cuda.current_device()`."""
    torch.cuda.current_device = lambda: _CPU


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _on_cpu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _is_cuda(kwargs.get("device")):
        kwargs["device"] = _CPU
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    return original(*args, **kwargs)


@patch
def cuda_literals() -> None:
    """`device="cuda"`, `.to("cuda")`, `.cuda()`, and pinned memory, which needs a GPU's driver."""
    from torch.jit._builtins import _register_builtin
    from torch.utils._device import _device_constructors

    # `with torch.device(...)` knows the factories from a cached set, which has to hold the originals.
    _device_constructors()
    for name in _FACTORIES:
        wrap(torch, name)(_on_cpu)
        _register_builtin(getattr(torch, name), f"aten::{name}")  # ms-swift scripts functions as it is imported

    @wrap(torch.Tensor, "to")
    def to(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and _is_cuda(args[0]):
            args = (_CPU, *args[1:])
        return _on_cpu(original, tensor, *args, **kwargs)

    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor


@patch
def random_state() -> None:
    """Megatron's tracker saves and restores the CUDA generator."""
    from megatron.core.tensor_parallel import random

    wrap(random, "_get_cuda_rng_state")(lambda *args, **kwargs: torch.get_rng_state())
    wrap(random, "_set_cuda_rng_state")(lambda _, state, *args, **kwargs: torch.set_rng_state(state))
    torch.cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    torch.cuda.manual_seed = torch.default_generator.manual_seed


@patch
def seed_tracker() -> None:
    """ms-swift seeds that tracker only on a GPU, but attention forks it even when there is no dropout."""
    from megatron.core import parallel_state, tensor_parallel

    @wrap(parallel_state, "initialize_model_parallel")
    def initialize(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed() % 2**32)


class _InOrder:
    """A stream or an event. Work on the CPU is done when its call returns, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record_event(self, *args: Any) -> _InOrder:
        return self

    record = synchronize = wait = wait_event = wait_stream = record_event


@patch
def streams() -> None:
    """The DDP wrapper, the MoE dispatcher and the pipeline order their work with streams and events."""
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = _InOrder
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.synchronize = torch.Tensor.record_stream = lambda *args: None


@patch
def split_sizes() -> None:
    """The MoE dispatcher turns split sizes into numbers only if they were on a GPU, and gloo takes no tensors."""

    @wrap(torch.distributed, "all_to_all_single")
    def all_to_all(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if isinstance(kwargs.get(name), torch.Tensor):
                kwargs[name] = kwargs[name].tolist()
        return original(*args, **kwargs)
