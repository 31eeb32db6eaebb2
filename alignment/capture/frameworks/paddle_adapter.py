"""Capturing on Paddle."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from alignment.capture.adapter import Call, Transform
from alignment.capture.copies import leave_taps_behind, marked
from alignment.capture.device_digest import Digest, Integers, mixed_digest
from alignment.capture.frameworks.paddle_arrays import PaddleArrays
from alignment.capture.frameworks.paddle_lift import lift_model, widen
from alignment.dump.sketch.arrays import NUMPY, Arrays
from alignment.patches.registry import wrap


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


def device_digest(tensor: paddle.Tensor) -> Digest:
    flat, shape, dtype = tensor.detach().contiguous().reshape([-1]), tuple(tensor.shape), dtype_name(tensor)
    bits = flat.view(f"int{8 * flat.element_size()}")
    digest = mixed_digest(
        bits, shape, dtype, Integers(paddle.to_tensor, paddle.arange, lambda block: block.astype("int64"))
    )
    finite = "float" not in dtype or bool((flat if dtype == "float64" else flat.astype("float32")).isfinite().all())
    return Digest(shape, dtype, digest, finite)


def _top_k(listener: Callable[[Any, Any], Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result, scores = original(*args, **kwargs), args[0] if args else kwargs["x" if "x" in kwargs else "input"]
    axis = args[2] if len(args) > 2 else kwargs.get("axis", kwargs.get("dim"))
    if axis not in (None, -1, scores.ndim - 1) or (indices := listener(scores, result[1])) is result[1]:
        return result
    return getattr(type(result), "_make", tuple)([scores.take_along_axis(indices, -1, broadcast=False), indices])


@functools.cache
def _follow_top_k(listener: Callable[[Any, Any], Any]) -> None:
    for owner in (paddle, paddle.Tensor):
        wrap(owner, "topk")(functools.partial(_top_k, listener))


class PaddleAdapter:
    """Each tap is a node of the graph, also while it records nothing.

    Paddle sums a tensor's gradients in the order in which a breadth-first walk finds them. A node that was there only
    on captured steps would change that order, and with it the last bits of the result.
    """

    tensor_type, all_input_gradients = paddle.Tensor, True
    dtype, lift_model, follow_top_k = staticmethod(dtype_name), staticmethod(lift_model), staticmethod(_follow_top_k)
    widen = staticmethod(widen)

    def strides(self, tensor: paddle.Tensor) -> tuple[int, ...]:
        return tuple(tensor.get_strides())

    def needs_gradient(self, tensor: paddle.Tensor) -> bool:
        return not tensor.stop_gradient

    def digest(self, tensor: paddle.Tensor, select: Transform) -> Digest | None:
        return None if tensor.place.is_cpu_place() else device_digest(select(tensor.detach()))

    def arrays(self, tensor: paddle.Tensor | None) -> Arrays:
        return NUMPY if tensor is None else PaddleArrays(tensor.place)

    def export(self, tensor: paddle.Tensor) -> tuple[np.ndarray, str]:
        raw, dtype = tensor.numpy(), dtype_name(tensor)
        return (raw.view(np.uint8) if dtype.startswith("float8") else raw), dtype

    def restore(self, values: np.ndarray, like: paddle.Tensor) -> paddle.Tensor:
        return paddle.to_tensor(np.ascontiguousarray(values).reshape(like.shape), place=like.place).astype(like.dtype)

    def assign(self, target: paddle.Tensor, source: paddle.Tensor) -> None:
        target.detach().copy_(source, True)

    def intercept(self, tensor: Any, forward: Transform, backward: Transform, *, shared: bool = False) -> Any:
        if tensor.stop_gradient or not paddle.is_grad_enabled():
            return forward(tensor)
        return _Intercept.apply(tensor, forward, backward)

    def leave(self, entered: paddle.Tensor, output: paddle.Tensor, *others: paddle.Tensor) -> None:
        pass

    def idle(self, tensor: paddle.Tensor) -> paddle.Tensor:
        return tensor if tensor.stop_gradient else tensor.clone()

    def before_backward(self, roots: Iterable[Any]) -> None:
        pass

    def in_backward(self) -> bool:
        return False

    def hook(self, module: paddle.nn.Layer, before: Callable[[Call], Call] | None, after: Transform | None) -> None:
        leave_taps_behind(paddle.nn.Layer)
        if before:
            module.register_forward_pre_hook(marked(lambda _, *call: before(call)), prepend=True, with_kwargs=True)
        if after:
            module.register_forward_post_hook(marked(lambda _, __, result: after(result)))

    def modules(self, model: paddle.nn.Layer) -> dict[str, Any]:
        return dict(model.named_sublayers(include_self=True))


def _edges(roots: Iterable[Any], stop: int | None = None) -> collections.Counter[int]:
    """How many edges lead to each node, from the nodes that can be reached without going through `stop`."""
    pending = [node for root in roots if (node := root.grad_fn) is not None and node.node_ptr() != stop]
    edges: collections.Counter[int] = collections.Counter()
    while pending:
        for node in filter(None, pending.pop().next_functions):
            edges[at := node.node_ptr()] += 1
            if edges[at] == 1 and at != stop:
                pending.append(node)
    return edges


class WatchingAdapter(PaddleAdapter):
    """It adds no node, so it changes no bit. It cannot isolate, nor see one module's part of a tensor's gradient."""

    all_input_gradients = False

    def __init__(self) -> None:
        self._entered: list[tuple[paddle.Tensor, list[int]]] = []
        self._awaited = 0  # gradients of inputs that have not arrived yet
        self._all_edges: collections.Counter[int] = collections.Counter()

    def intercept(self, tensor: Any, forward: Transform, backward: Transform, *, shared: bool = False) -> Any:
        forward(tensor)
        if tensor.stop_gradient or not paddle.is_grad_enabled() or (shared and tensor.grad_fn is None):
            return tensor
        node, own_edges = tensor.grad_fn.node_ptr() if shared else 0, list[int]()
        if shared:
            self._entered.append((tensor, own_edges))

        def watch(grad: paddle.Tensor) -> None:
            self._awaited -= len(own_edges)
            if not shared or own_edges == [self._all_edges[node]]:
                backward(grad)

        tensor.register_hook(watch)
        return tensor

    def leave(self, entered: paddle.Tensor, output: paddle.Tensor, *others: paddle.Tensor) -> None:
        if found := [at for at, (tensor, _) in enumerate(self._entered) if tensor is entered]:
            node = entered.grad_fn.node_ptr()
            self._entered.pop(found[-1])[1].append(_edges([output], node)[node])
            self._awaited += 1

    def idle(self, tensor: paddle.Tensor) -> paddle.Tensor:
        return tensor

    def before_backward(self, roots: Iterable[Any]) -> None:
        self._entered.clear()
        if self._awaited:
            self._all_edges = collections.Counter({**self._all_edges, **_edges(roots)})
