"""The lift for torch: every request for float32 becomes one for float64, with no change to the model's code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from alignment.patches.registry import patch, wrap

# Their dtype says how to read existing bytes, not how to compute.
_REINTERPRETING = (torch.Tensor.view, torch.frombuffer)


class _Lift(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # This runs for every operation and attribute of every tensor, so the usual case allocates nothing.
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        for value in args:
            if value is torch.float32 and func not in _REINTERPRETING:
                args = tuple(torch.float64 if each is torch.float32 else each for each in args)
                break
        if not kwargs:
            return func(*args)
        if func not in _REINTERPRETING:
            kwargs = {name: torch.float64 if each is torch.float32 else each for name, each in kwargs.items()}
        return func(*args, **kwargs)


@patch
def lift() -> None:
    """Lift this thread, and the backward passes that it starts, for good. Casts to bf16 and fp16 are left alone."""
    torch.set_default_dtype(torch.float64)
    _Lift().__enter__()

    # `backward` is itself an operation, so the mode is off inside it: in custom gradients and recomputed layers.
    @wrap(torch.autograd, "_engine_run_backward")
    def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _Lift():
            return original(*args, **kwargs)
