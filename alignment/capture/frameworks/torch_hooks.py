"""Following a trainer on Torch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from alignment.capture import current, follower
from alignment.capture.frameworks.torch_adapter import TorchAdapter, dtype_name
from alignment.capture.frameworks.torch_lift import lift
from alignment.capture.frameworks.torch_sharding import is_dtensor, refuse_closed_wrappers, whole
from alignment.capture.frameworks.torch_stack import TorchStack
from alignment.capture.frameworks.wrappers import without_adapters
from alignment.capture.imports import after_import, before_import
from alignment.capture.session import Session
from alignment.capture.stack import Stack
from alignment.capture.stacks import stack_for
from alignment.patches.megatron import (
    accuracy,
    dtype_checks,
    float32,
    local_attention,
    local_lora,
    no_te,
    optimizer_types,
    stack,
)
from alignment.patches.registry import patch, wrap
from alignment.spec.capture import CaptureOptions

_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "_clip_grads_with_norm_")
_CROSS_ENTROPY = inspect.signature(torch.nn.functional.cross_entropy)

_steps: list[contextlib.ExitStack] = []  # of the optimizers whose step is under way
_computing_loss: list[bool] = []


def search(options: CaptureOptions) -> None:
    """Called as soon as a captured process has imported torch."""
    if options.te_off or options.lift:  # Transformer Engine has no float64
        no_te.hide_packages()
        if "megatron" not in sys.modules:
            before_import(["megatron", "mcore_bridge"], functools.partial(_prepare_megatron, options))
        after_import(float32.TRAINER, float32.fit_trainer)
        after_import(float32.TRAINER, local_lora.when_asked_for)
    after_import("swift.megatron.model", local_attention.watch_padding_free)
    if options.pad_multiple:
        after_import("swift.megatron.utils", functools.partial(accuracy.padding, options.pad_multiple))
    if options.lift:
        after_import("megatron.core", optimizer_types.float64_as_float32)
        for name in dtype_checks.MODULES:
            after_import(name, functools.partial(dtype_checks.accept_float64, name))
        lift()
    follow_torch()  # now, before the trainer binds any of these functions to a name of its own
    finder, call = follower.Search(options, stack_of), torch.nn.Module.__call__

    @wrap(torch.nn.Module, "__call__")
    def look(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if finder.is_new(module) and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
            finder.found(module, module.modules())
        if finder.over:
            torch.nn.Module.__call__ = call
        return original(module, *args, **kwargs)


def _prepare_megatron(options: CaptureOptions) -> None:
    with follower.reporting(options):
        stack.prepare(device="cuda" if torch.cuda.is_available() else "cpu", accurate=False, compiled=not options.lift)


def stack_of(root: torch.nn.Module, options: CaptureOptions) -> Stack:
    """Data-parallel, half-precision and compiling wrappers are no part of a model."""
    follow_torch()
    refuse_closed_wrappers(root)
    replicas = None
    while (names := [name for name, _ in root.named_children()]) in (["module"], ["_orig_mod"]):
        if next(root.parameters(recurse=False), None) is not None:
            break
        if isinstance(root, torch.nn.parallel.DistributedDataParallel):
            replicas = root.process_group
        root = getattr(root, names[0])
    model = without_adapters(root)
    found = stack_for(model, TorchStack)(root, model, TorchAdapter())
    if replicas is not None and found.data_size == 1:
        found.data_rank, found.data_size = replicas.rank(), replicas.size()
    return found


@patch
def follow_torch() -> None:
    """Hear of each loss, backward pass, clipping and optimizer step."""
    optimizers.register_optimizer_step_pre_hook(_before_step)
    optimizers.register_optimizer_step_post_hook(lambda *_: _steps.pop().close())
    wrap(torch.autograd, "backward")(follower.backward)
    wrap(torch.nn.functional, "cross_entropy")(_cross_entropy)
    for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
        for name in _CLIPPING:
            if hasattr(owner, name):
                wrap(owner, name)(_clip)


def _before_step(optimizer: Any, *_: Any) -> None:
    _steps.append(step := contextlib.ExitStack())
    step.enter_context(follower.stepping(optimizer))
    if session := current.training():
        session.update.kernel_starts()


def _clip(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (session := current.training()) is None:
        return original(*args, **kwargs)
    session.update.before_clipping()
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if "max_norm" in given:
        session.update.clip_limit = float(given["max_norm"]) if math.isfinite(given["max_norm"]) else 0.0
    if "total_norm" in given:
        _record_norm(session, given["total_norm"])
    norm = original(*args, **kwargs)
    if isinstance(norm, torch.Tensor):
        _record_norm(session, norm)
    return norm


def _record_norm(session: Session, norm: torch.Tensor) -> None:
    """A DTensor may still be each rank's part of the norm, and only all ranks together can add those up."""
    if not is_dtensor(norm) or session.options.ranks is None:
        session.update.norm(float(whole(norm)), dtype_name(norm))


def _cross_entropy(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    call = _CROSS_ENTROPY.bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if _computing_loss or not (session := follower.session_of_loss("torch", given["input"], given["target"])):
        return original(*args, **kwargs)

    def compute(labels: torch.Tensor, reduction: str) -> torch.Tensor:
        _computing_loss.append(True)  # under the lift, the function hands itself to the mode by name
        try:
            with contextlib.nullcontext() if reduction == given["reduction"] else torch.no_grad():
                return original(**given | {"target": labels, "reduction": reduction})
        finally:
            _computing_loss.pop()

    return session.objective.cross_entropy(compute, given["target"], given["ignore_index"], given["reduction"])
