"""The lift for torch: every request for float32 becomes one for float64, with no change to the model's code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from alignment.capture.float_data import LOSSES, with_wide_data
from alignment.patches.registry import patch, wrap

# Their dtype says how to read existing bytes, not how to compute.
_REINTERPRETING = (torch.Tensor.view, torch.frombuffer)


_missed: list[str] = []
_loaded: set[int] = set()  # the ids of parameters that came from a state dict


def _widened(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


def widen(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) and value.dtype is torch.float32 else value


class _Lift(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # This runs for every operation and attribute of every tensor, so the usual case allocates nothing.
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        for value in args:
            if value is torch.float32 and func not in _REINTERPRETING:
                args = tuple(map(_widened, args))
                break
        if not kwargs:
            return func(*args)
        if func not in _REINTERPRETING:
            kwargs = {name: _widened(each) for name, each in kwargs.items()}
        return func(*args, **kwargs)


@patch
def lift() -> None:
    """Lift this thread and its backward passes permanently. Casts to bf16 and fp16 are not changed."""
    torch.set_default_dtype(torch.float64)
    _Lift().__enter__()
    wrap(torch, "set_default_dtype")(lambda original, dtype: original(_widened(dtype)))  # loaders set it as they build
    for name in LOSSES:
        wrap(torch.nn.functional, name)(functools.partial(with_wide_data, widen))

    @wrap(torch.nn.Module, "load_state_dict")
    def load(original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        _loaded.update(map(id, module.parameters()))
        return result

    # `backward` is itself an operation, so the mode is off inside it: in custom gradients and recomputed layers.
    @wrap(torch.autograd, "_engine_run_backward")
    def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _Lift():
            return original(*args, **kwargs)


def round_first_weights(model: torch.nn.Module) -> None:
    """A float32 recipe starts from float32 weights, as Paddle's lift does. A run that resumes keeps its digits."""
    for parameter in model.parameters():
        if parameter.dtype is torch.float64 and id(parameter) not in _loaded and not is_lazy(parameter):
            with torch._C.DisableTorchFunction():
                parameter.data.copy_(parameter.data.float())


def lift_model(model: torch.nn.Module) -> list[str]:
    """For what was loaded as it is, made from numpy, or made by threads that the lift does not reach."""
    stored = set(model.state_dict(keep_vars=True))
    for native, module in model.named_modules():
        for name, tensor in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            if isinstance(tensor, torch.Tensor) and tensor.dtype is torch.float32:
                path = f"{native}.{name}".lstrip(".")
                setattr(module, name, tensor.double())
                if path not in stored and not torch.equal(tensor.bfloat16().double(), tensor.double()):
                    _missed.append(path)
    for parameter in model.parameters():
        if parameter.dtype is torch.float32:
            parameter.data = parameter.data.double()
    return list(_missed)
