"""Capturing on Paddle."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import paddle

from alignment.capture.adapter import Transform
from alignment.capture.device_digest import Digest, Integers, mixed_digest
from alignment.capture.paddle_arrays import PaddleArrays
from alignment.dump.sketch.arrays import NUMPY, Arrays


def dtype_name(tensor: paddle.Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


class _Intercept(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, forward: Transform, backward: Transform) -> paddle.Tensor:
        ctx.transform = backward
        result = forward(tensor)
        # Paddle takes a PyLayer that returns its argument for an in-place op, and routes every other user through it.
        return result.clone() if result is tensor else result

    @staticmethod
    def backward(ctx: Any, grad: paddle.Tensor) -> paddle.Tensor:
        return ctx.transform(grad)


def intercept(tensor: paddle.Tensor, forward: Transform, backward: Transform) -> paddle.Tensor:
    """`forward(tensor)`, whose gradient goes through `backward` on its way to `tensor`."""
    if tensor.stop_gradient or not paddle.is_grad_enabled():
        return forward(tensor)
    return _Intercept.apply(tensor, forward, backward)


def through(transform: Transform, tensor: paddle.Tensor) -> paddle.Tensor:
    """`transform(tensor)`, as one node of the graph even where it does nothing.

    Paddle sums a tensor's gradients in the order in which a breadth-first walk finds them. A tap that was there only
    on captured steps would change that order, and with it the last bits of the result.
    """
    result = transform(tensor)
    return tensor.clone() if result is tensor and not tensor.stop_gradient else result


def device_digest(tensor: paddle.Tensor) -> Digest:
    flat, shape, dtype = tensor.detach().contiguous().reshape([-1]), tuple(tensor.shape), dtype_name(tensor)
    bits = flat.view(f"int{8 * flat.element_size()}")
    digest = mixed_digest(
        bits, shape, dtype, Integers(paddle.to_tensor, paddle.arange, lambda block: block.astype("int64"))
    )
    finite = "float" not in dtype or bool((flat if dtype == "float64" else flat.astype("float32")).isfinite().all())
    return Digest(shape, dtype, digest, finite)


class PaddleAdapter:
    def digest(self, tensor: paddle.Tensor, select: Transform) -> Digest | None:
        return None if tensor.place.is_cpu_place() else device_digest(select(tensor.detach()))

    def arrays(self, tensor: paddle.Tensor | None) -> Arrays:
        return NUMPY if tensor is None else PaddleArrays(tensor.place)

    def export(self, tensor: paddle.Tensor) -> tuple[np.ndarray, str]:
        raw, dtype = tensor.numpy(), dtype_name(tensor)
        return (raw.view(np.uint8) if dtype.startswith("float8") else raw), dtype

    def restore(self, values: np.ndarray, like: paddle.Tensor) -> paddle.Tensor:
        return paddle.to_tensor(values, place=like.place).astype(like.dtype)

    def assign(self, target: paddle.Tensor, source: paddle.Tensor) -> None:
        target.detach().copy_(source, True)

    def intercept(self, tensor: paddle.Tensor, forward: Transform, backward: Transform) -> paddle.Tensor:
        return intercept(tensor, forward, backward)

    def hook(self, module: paddle.nn.Layer, before: Transform | None, after: Transform | None) -> None:
        """The main input is the first parameter of `forward`; the main output is the result, or its first item."""
        if before:
            first = next(iter(inspect.signature(type(module).forward.__get__(module)).parameters))

            def on_input(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                if args:
                    return (through(before, args[0]), *args[1:]), kwargs
                return args, {**kwargs, first: through(before, kwargs[first])}

            module.register_forward_pre_hook(on_input, prepend=True, with_kwargs=True)
        if after:

            def on_output(_: Any, __: Any, output: Any) -> Any:
                if isinstance(output, tuple | list):
                    return (through(after, output[0]), *output[1:])
                return through(after, output)

            module.register_forward_post_hook(on_output)
