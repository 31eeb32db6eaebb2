"""bfloat16 on Paddle's CPU build, which can store and cast it but lacks most kernels.

Tensors really are bfloat16. Each listed op widens its arguments to float32 and rounds its result, as a GPU kernel
does; the two casts round its gradients in the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from alignment.patches import emulated_amp
from alignment.patches.registry import patch, wrap

# Each is wrapped wherever Paddle offers it: as a function, as a method, and in place with a trailing underscore.
_OPS = """
    add subtract multiply divide scale pow square sqrt rsqrt exp log sin cos neg maximum minimum clip where
    matmul bmm mm einsum linear outer sum mean max min cumsum topk softmax log_softmax cross_entropy
    relu gelu sigmoid silu swish swiglu tanh softplus layer_norm
    concat cat expand tile roll gather index_add index_select take_along_axis put_along_axis scatter embedding tril triu
"""
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv pow neg matmul"


def _emulated(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    dtypes, forced = set(), emulated_amp.dtype_for(name)

    def widened(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(widened, value))
        if not (isinstance(value, paddle.Tensor) and value.is_floating_point()):
            return value
        if forced == paddle.bfloat16 and value.dtype == paddle.float32:
            value = value.astype("bfloat16")
        dtypes.add(value.dtype)
        return value.astype("float32") if value.dtype == paddle.bfloat16 else value

    wide_args, wide_kwargs = widened(args), {key: widened(value) for key, value in kwargs.items()}
    with emulated_amp.suspended():  # an op may be written in terms of others
        result = original(*wide_args, **wide_kwargs)
    if dtypes != {paddle.bfloat16} or forced == paddle.float32 or kwargs.get("dtype") not in (None, paddle.bfloat16):
        return result
    return _rounded(result)


def _rounded(result: Any) -> Any:
    if isinstance(result, tuple):
        parts = [_rounded(each) for each in result]
        return type(result)(*parts) if hasattr(result, "_fields") else tuple(parts)
    return result.astype("bfloat16") if isinstance(result, paddle.Tensor) and result.is_floating_point() else result


def _in_place(name: str, original: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(tensor, paddle.Tensor) and tensor.dtype == paddle.bfloat16):
        return original(tensor, *args, **kwargs)
    tensor[...] = getattr(paddle.Tensor, name)(tensor, *args, **kwargs).astype("bfloat16")
    return tensor


@patch
def emulate_bfloat16() -> None:
    """The CPU build has no bfloat16 matmul, add or activation."""
    for name in _OPS.split():
        for owner in (paddle, paddle.Tensor, paddle.nn.functional):
            if callable(getattr(owner, name, None)):
                wrap(owner, name)(functools.partial(_emulated, name))
        if hasattr(paddle.Tensor, f"{name}_") and hasattr(paddle.Tensor, name):
            wrap(paddle.Tensor, f"{name}_")(functools.partial(_in_place, name))
    for name in _OPERATORS.split():
        wrap(paddle.Tensor, f"__{name}__")(functools.partial(_emulated, name))
