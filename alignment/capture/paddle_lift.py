"""The lift on Paddle: every request for float32 becomes a request for float64, without editing the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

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


def _widened(value: Any) -> Any:
    if isinstance(value, str | np.dtype):
        return "float64" if value == "float32" else value
    if isinstance(value, paddle.dtype | paddle.base.core.VarDesc.VarType):
        return paddle.float64 if value == paddle.float32 else value
    return "float64" if value is np.float32 else value


def _call_widened(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


@patch
def lift() -> None:
    """Lasts as long as the process. Requests for narrower types, such as bfloat16, stay as they are."""
    paddle.set_default_dtype("float64")
    for owner, names in _TAKE_A_DTYPE:
        for name in names.split():
            wrap(owner, name)(_call_widened)
    paddle.Tensor.float = paddle.Tensor.double
