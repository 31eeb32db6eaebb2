"""PaddleFleet always calls a fused RMS norm, whatever its config says."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from alignment.patches.registry import patch, wrap


def _rms_norm(x: Any, weight: Any, epsilon: float, axes: int = 1) -> tuple[Any, Any]:
    mean = x.square().mean(list(range(-axes, 0)), keepdim=True)
    inverse = paddle.rsqrt(mean + paddle.to_tensor(epsilon, "float64", x.place))
    return x * inverse if weight is None else x * inverse * weight, inverse.reshape([-1])


@patch
def rms_norm_in_float64() -> None:
    """The fused kernels have no float64, or round epsilon to float32. So the lift tests their formula, and not them."""

    @wrap(paddle._C_ops, "fused_rms_norm_ext")
    def fused(kernel: Callable[..., Any], x: Any, weight: Any, epsilon: float) -> Any:
        return (_rms_norm if x.dtype == paddle.float64 else kernel)(x, weight, epsilon)

    @wrap(paddle._C_ops, "rms_norm")
    def plain(kernel: Callable[..., Any], x: Any, weight: Any, shape: Any, epsilon: float) -> Any:
        if x.dtype != paddle.float64:
            return kernel(x, weight, shape, epsilon)
        return _rms_norm(x, weight, epsilon, 1 if isinstance(shape, int) else len(shape))
