"""The lift on Paddle: every request for float32 becomes a request for float64, without editing the model.

Paddle's loaders have no float64, so a model is lifted once it is built. A layer with float32 constants, such as RoPE's
frequencies, is then built a second time under the lift, and its constants are taken from that. Norms get all the digits
of their epsilon. As on Torch, float32 data is widened where a plain model is given it, and as the target of the
framework's regression and binary losses.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import PipelineParallel

from alignment.capture.float_data import LOSSES, with_wide_data
from alignment.patches.registry import patch, wrap

# Paddle has no hook on its dispatcher, so each function that takes a dtype is listed. `Tensor.view` is left out
# because it reinterprets bytes. The recorder refuses an activation that a missing entry has left in float32.
_REDUCTIONS = "cast cumprod cumsum mean prod sum"
_TAKE_A_DTYPE = (
    (paddle, f"{_REDUCTIONS} arange create_parameter eye linspace rand randn set_default_dtype to_tensor uniform"),
    (paddle, "empty empty_like full full_like ones ones_like zeros zeros_like"),
    (paddle.Tensor, f"{_REDUCTIONS} astype new_empty new_full new_ones new_zeros to"),
    (paddle.nn.Layer, "astype create_parameter to"),
    (paddle.nn.functional, "log_softmax softmax"),
)
_EPSILON_AT = {"layer_norm": 3, "instance_norm": 3, "batch_norm": 7}  # among a kernel's arguments
_ROUNDED = 1e-3  # a float32 table of sines is this far off at a position of some thousands

_arguments: dict[int, tuple[tuple[Any, ...], dict[str, Any]]] = {}  # by the id of the layer that they built
_missed: list[str] = []


def _widened(value: Any) -> Any:
    if isinstance(value, str | np.dtype):
        return "float64" if value == "float32" else value
    if isinstance(value, paddle.dtype | paddle.base.core.VarDesc.VarType):
        return paddle.float64 if value == paddle.float32 else value
    return "float64" if value is np.float32 else value


def _call_widened(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def widen(value: Any) -> Any:
    return value.astype("float64") if isinstance(value, paddle.Tensor) and value.dtype == paddle.float32 else value


def _with_whole_epsilon(name: str, kernel: Callable[..., Any], *args: Any) -> Any:
    """These kernels round epsilon to float32. Scaling the input by c is the same as dividing epsilon by c squared."""
    x, epsilon = args[0], args[_EPSILON_AT[name]]
    by_running_statistics = name == "batch_norm" and (args[5] or args[9])
    if x.dtype != paddle.float64 or by_running_statistics or not np.float32(epsilon) > 0:
        return kernel(*args)
    factor = np.sqrt(float(np.float32(epsilon)) / epsilon)
    return kernel(x * paddle.to_tensor(factor, "float64", x.place), *args[1:])


@patch
def lift() -> None:
    """Lasts as long as the process. Requests for narrower types, such as bfloat16, stay as they are."""
    paddle.set_default_dtype("float64")
    for owner, names in _TAKE_A_DTYPE:
        for name in names.split():
            wrap(owner, name)(_call_widened)
    paddle.Tensor.float = paddle.Tensor.double
    for name in _EPSILON_AT:
        wrap(paddle._C_ops, name)(functools.partial(_with_whole_epsilon, name))
    for name in LOSSES:
        wrap(paddle.nn.functional, name)(functools.partial(with_wide_data, widen))

    # An optimizer keeps its rate in the dtype that the weights had when it was made, which may be before the lift.
    @wrap(paddle.optimizer.Optimizer, "_create_global_learning_rate")
    def create(original: Callable[..., None], optimizer: Any) -> None:
        optimizer._dtype = paddle.float64
        original(optimizer)

    # A pipeline's earlier stages receive the loss as float16, unless the last stage finds that it is float32.
    @wrap(PipelineParallel, "_broadcast_final_loss")
    def broadcast(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(paddle, "float32", paddle.float64):
            return original(*args, **kwargs)


@patch
def remember_arguments() -> None:
    """Paddle's loaders have no float64, so a model is built before the lift. Its constants are made again after it."""

    def new(kind: type, *args: Any, **kwargs: Any) -> Any:
        layer: Any = object.__new__(kind)
        _arguments[id(layer)] = args, kwargs
        return layer

    paddle.nn.Layer.__new__ = staticmethod(new)


def lift_model(model: paddle.nn.Layer) -> list[str]:
    lift()
    for native, layer in model.named_sublayers(include_self=True):
        if constants := _constants(layer):
            # A buffer that is loaded, as a router's bias is, has no more digits than it was saved with.
            made = {name: each for name, each in constants.items() if not name.endswith("_bias")}
            inexact = {name: each for name, each in made.items() if not _is_short(each.numpy())}
            again = _constants_again(layer, inexact) if inexact else {}
            for name, tensor in constants.items():
                _hold(tensor, again.get(name, tensor))
            _missed.extend(f"{native}.{name}".lstrip(".") for name in sorted(inexact.keys() - again.keys()))
    for parameter in model.parameters():
        if parameter.dtype == paddle.float32:
            _hold(parameter, parameter)
    _arguments.clear()
    return list(_missed)


def _constants(layer: paddle.nn.Layer, dtype: Any = paddle.float32) -> dict[str, paddle.Tensor]:
    held = [*vars(layer).items(), *layer.named_buffers(include_sublayers=False)]
    return {name: each for name, each in held if type(each) is paddle.Tensor and each.dtype == dtype}


def _is_short(values: np.ndarray) -> bool:
    """Whether the values have so few digits that float32 has not rounded them."""
    return not (np.ascontiguousarray(values).view(np.uint32) & 0xFF).any()


def _constants_again(layer: paddle.nn.Layer, old: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """The constants of a copy that is built under the lift, if they are the old ones with more digits."""
    states = paddle.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        args, kwargs = _arguments[id(layer)]
        with paddle.utils.unique_name.guard(), paddle.LazyGuard():  # its parameters get no memory
            new = _constants(type(layer)(*args, **kwargs), paddle.float64)
    except Exception:  # it is the user's constructor, and the constants are then named as missed
        return {}
    finally:
        for restore, state in zip((paddle.set_rng_state, np.random.set_state, random.setstate), states, strict=True):
            restore(state)
    pairs = {name: (old[name].numpy(), new[name].numpy()) for name in old.keys() & new.keys()}
    return {
        name: new[name]
        for name, (narrow, wide) in pairs.items()
        if narrow.shape == wide.shape and np.allclose(narrow, wide, _ROUNDED, _ROUNDED) and (narrow != wide).any()
    }


def _hold(tensor: paddle.Tensor, values: paddle.Tensor) -> None:
    """In place, since an optimizer may hold the tensor already."""
    wide = values.detach().astype("float64")  # it has to outlive the handle that `get_tensor` gives
    tensor.get_tensor()._share_data_with(wide.get_tensor())
