"""bfloat16 on Paddle's CPU build, which can store and cast it but lacks most kernels.

Tensors really are bfloat16. Each listed op widens its arguments to float32 and rounds its result, as a GPU kernel
does; the two casts round its gradients in the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from alignment.patches.registry import patch, wrap

_OPS = (
    (paddle, "add concat gather index_add matmul multiply subtract where"),
    (paddle.Tensor, "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__ __matmul__"),
    (paddle.Tensor, "expand mean sum"),
    (paddle.nn.functional, "embedding linear relu sigmoid silu softmax"),
)


def _emulated(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    dtypes = set()

    def widened(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(widened, value))
        if not (isinstance(value, paddle.Tensor) and value.is_floating_point()):
            return value
        dtypes.add(value.dtype)
        return value.astype("float32") if value.dtype == paddle.bfloat16 else value

    result = original(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
    return result.astype("bfloat16") if dtypes == {paddle.bfloat16} else result


@patch
def emulate_bfloat16() -> None:
    """The CPU build has no bfloat16 matmul, add or activation."""
    for owner, names in _OPS:
        for name in names.split():
            wrap(owner, name)(_emulated)
