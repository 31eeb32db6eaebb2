"""Following a loop on Torch."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from alignment.attach import follower
from alignment.attach.imports import after_import, before_import
from alignment.attach.session import Session
from alignment.attach.subject import Parameters, Subject, architecture_of
from alignment.capture.adapter import Transform
from alignment.capture.torch_adapter import TorchAdapter
from alignment.capture.torch_lift import lift
from alignment.drivers import torch_runtime
from alignment.drivers.transformers.names import parameter_sites
from alignment.drivers.transformers.taps import attach_taps
from alignment.patches.megatron import accuracy, no_te, stack
from alignment.patches.registry import patch, wrap
from alignment.reference.architecture import Architecture
from alignment.spec.capture import CaptureOptions

_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "_clip_grads_with_norm_")
_CROSS_ENTROPY = inspect.signature(torch.nn.functional.cross_entropy)


def search(options: CaptureOptions) -> None:
    """Called as soon as a captured command's process has imported torch."""
    if options.te_off or options.lift:  # Transformer Engine has no float64
        no_te.hide_packages()
        before_import(["megatron", "mcore_bridge"], functools.partial(_prepare_megatron, options))
    if options.pad_multiple:
        after_import("swift.megatron.utils", functools.partial(accuracy.padding, options.pad_multiple))
    after_import("megatron.core", lambda: _megatron().follow_megatron())
    if options.lift:
        lift()
    follow_torch()  # now, before the trainer binds any of these functions to a name of its own
    finder, call = follower.Search(options, subject_of), torch.nn.Module.__call__

    @wrap(torch.nn.Module, "__call__")
    def look(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if finder.is_new(module) and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
            finder.found(module, module.modules())
        if finder.over:
            torch.nn.Module.__call__ = call
        return original(module, *args, **kwargs)


def _prepare_megatron(options: CaptureOptions) -> None:
    with follower.reporting(options):
        stack.prepare(device="cuda" if torch.cuda.is_available() else "cpu", accurate=False, lifted=options.lift)


def _megatron() -> Any:
    return importlib.import_module("alignment.attach.megatron_hooks")


def subject_of(model: torch.nn.Module, *, mapped: bool) -> Subject:
    """Data-parallel, half-precision and compiling wrappers are no part of a model's names."""
    follow_torch()
    while (names := [name for name, _ in model.named_children()]) in (["module"], ["_orig_mod"]):
        if next(model.parameters(recurse=False), None) is not None:
            break
        model = getattr(model, names[0])
    if "megatron.core" in sys.modules and _megatron().is_megatron(model):
        _megatron().follow_megatron()
        return _megatron().MegatronSubject(model, mapped=mapped)
    return TorchSubject(model, mapped=mapped)


@patch
def follow_torch() -> None:
    """Hear of each loss, backward pass, clipping and optimizer step."""
    optimizers.register_optimizer_step_pre_hook(follower.before_step)
    optimizers.register_optimizer_step_post_hook(follower.after_step)
    wrap(torch.autograd, "backward")(follower.backward)
    wrap(torch.nn.functional, "cross_entropy")(_cross_entropy)
    for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
        for name in _CLIPPING:
            if hasattr(owner, name):
                wrap(owner, name)(_clip)


def _clip(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if session := follower.training():
        session.record_gradients()
    return original(*args, **kwargs)


def _cross_entropy(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    if (session := follower.training()) is None or not isinstance(session.subject, TorchSubject):
        return original(*args, **kwargs)
    call = _CROSS_ENTROPY.bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if given["target"].is_floating_point() or not (session.in_forward or given["input"].requires_grad):
        return original(*args, **kwargs)
    # Under the lift, the function hands itself to the mode by name, and would be followed twice.
    session.recorder.paused = True
    try:
        result = per_token = original(*args, **kwargs)
        if given["reduction"] != "none":
            with torch.no_grad():
                per_token = original(**given | {"reduction": "none"})
    finally:
        session.recorder.paused = False
    return session.losses.cross_entropy(result, per_token, given["target"], given["ignore_index"], given["reduction"])


class TorchSubject(Subject):
    framework, adapter, tensor_type = "torch", TorchAdapter(), torch.Tensor

    def __init__(self, model: torch.nn.Module, *, mapped: bool) -> None:
        super().__init__(model, mapped=mapped)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank, self.world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def _architecture(self) -> Architecture | None:
        kind = type(self.model)
        ours = kind.__module__.startswith("transformers.") and kind.__name__.endswith("ForCausalLM")
        return architecture_of(self.model.config) if ours else None

    def attach_known(self, session: Session) -> Parameters:
        attach_taps(self.model, session.recorder)
        return parameter_sites(self.model)

    def lift(self) -> None:
        self.model.double()  # for what was loaded as it is, or by threads that the lift does not reach

    def modules(self) -> Iterable[tuple[str, Any]]:
        return self.model.named_modules()

    def hook(self, module: Any, before: Transform | None, after: Transform | None) -> None:
        if before or after:
            self.adapter.hook(module, before, after)

    def is_training(self) -> bool:
        return self.model.training and torch.is_grad_enabled()

    def as_int64(self, tensor: Any) -> Any | None:
        return None if tensor.is_floating_point() else tensor.long()

    def gradient(self, tensor: Any) -> Any | None:
        if not tensor.requires_grad:
            return None
        grad = getattr(tensor, "main_grad", tensor.grad)
        return torch.zeros_like(tensor) if grad is None else grad.to_dense()

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        groups = optimizer.param_groups
        settings = {"lr": groups[0]["lr"], "weight_decay": max(group.get("weight_decay", 0.0) for group in groups)}
        if betas := groups[0].get("betas"):
            settings |= {"adam_beta1": float(betas[0]), "adam_beta2": float(betas[1]), "adam_eps": groups[0].get("eps")}
        return settings

    def optimized(self, optimizer: Any) -> Iterable[Any]:
        return (tensor for group in optimizer.param_groups for tensor in group["params"])

    def facts(self) -> dict[str, Any]:
        device = "cuda" if next(self.model.parameters()).is_cuda else "cpu"
        return {"device": device, **torch_runtime.facts(device)}
