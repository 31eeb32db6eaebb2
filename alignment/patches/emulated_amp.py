"""`paddle.amp` on a CPU, where Paddle turns it off. On a GPU it decides which ops run in bfloat16."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from alignment.patches.registry import patch, wrap

_AMP = importlib.import_module("paddle.amp.auto_cast")  # the package has a function of the same name
# Paddle's lists name kernels. These Python functions have other names than their kernels.
_KERNELS = {
    "linear": "matmul_v2",
    "matmul": "matmul_v2",
    "mm": "matmul_v2",
    "mul": "elementwise_mul",
    "sum": "reduce_sum",
    "mean": "reduce_mean",
    "embedding": "lookup_table_v2",
    "cross_entropy": "softmax_with_cross_entropy",
}

_MASTER_AT, _USES_MASTER_AT = 6, 16  # among the AdamW kernel's arguments after the gradient

_lists: list[tuple[set[str], set[str]]] = []  # for each open `auto_cast`: the ops in bfloat16, and those in float32


def dtype_for(function: str) -> Any:
    """The dtype that `auto_cast` gives an op's inputs, or None where it leaves them as they are."""
    if not _lists:
        return None
    kernel, (narrow, wide) = _KERNELS.get(function, function), _lists[-1]
    return paddle.bfloat16 if kernel in narrow else paddle.float32 if kernel in wide else None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    with _using(set(), set()):
        yield


@contextlib.contextmanager
def _using(narrow: set[str], wide: set[str]) -> Iterator[None]:
    _lists.append((narrow, wide))
    try:
        yield
    finally:
        _lists.pop()


def _arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


@patch
def emulate_amp() -> None:
    """On a CPU `auto_cast` and `decorate` do nothing. Follow their own lists, and cast the weights as they would."""

    @wrap(_AMP, "amp_guard")
    def amp_guard(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = _arguments(original, *args, **kwargs)
        if not given["enable"] or given["dtype"] != "bfloat16":
            return suspended()
        lists = given["custom_white_list"], given["custom_black_list"]
        return _using(*_AMP._update_list(*lists, given["level"].upper(), "bfloat16"))

    @wrap(_AMP, "amp_decorate")
    def amp_decorate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = _arguments(original, *args, **kwargs)
        if given["level"] == "O2" and given["dtype"] == "bfloat16":
            models = given["models"] if isinstance(given["models"], list) else [given["models"]]
            _AMP.amp_initialize(models, "bfloat16", given["excluded_layers"])
        return original(*args, **kwargs)


@patch
def adamw_on_master_weights() -> None:
    """The CPU kernel has no bfloat16. A GPU's updates the float32 master weight, and then rounds it into the weight."""

    @wrap(paddle._C_ops, "adamw_")
    def adamw(original: Callable[..., Any], weight: Any, grad: Any, *args: Any) -> Any:
        master = args[_MASTER_AT]
        if weight.dtype != paddle.bfloat16 or master is None:
            return original(weight, grad, *args)
        rest = list(args)
        rest[_MASTER_AT], rest[_USES_MASTER_AT] = None, False
        result = original(master, grad.astype("float32"), *rest)
        weight.copy_(master.astype("bfloat16"), False)
        return result
