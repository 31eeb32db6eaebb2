"""Capturing from torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from alignment.capture import current
from alignment.capture.adapter import Call, Transform
from alignment.capture.copies import leave_taps_behind, marked
from alignment.capture.device_digest import Digest, Integers, mixed_digest
from alignment.capture.frameworks.torch_arrays import TorchArrays
from alignment.capture.frameworks.torch_lift import lift_model, widen
from alignment.patches.registry import wrap

_BITS = {"bfloat16": torch.uint16, "float8_e4m3fn": torch.uint8, "float8_e5m2": torch.uint8}
_MAX_USES = 16


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class _Cut(torch.autograd.Function):
    """Stands in the graph for a tensor, and shows its gradient to `on_grad`.

    If a module uses its input twice and a residual uses it too, autograd adds `(residual + second) + first`. A plain
    identity node would make that `residual + (second + first)`, which rounds differently. So this node has several
    edges to the same tensor, and hands each use's gradient on by itself.
    """

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, on_grad: Transform, *edges: torch.Tensor) -> torch.Tensor:
        ctx.on_grad, ctx.shares, ctx.edges = on_grad, [], len(edges)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        passed, shares = ctx.on_grad(grad), ctx.shares.copy()
        ctx.shares.clear()
        # They do not add up if isolation changed the gradient, or if a use bypasses the module's main output.
        if not 0 < len(shares) <= ctx.edges or not torch.equal(functools.reduce(torch.add, shares), passed):
            shares = [passed]
        elif (session := current.session()) and session.recorder.tracer:
            session.recorder.tracer.pass_on_parts(shares)
        return None, None, *shares, *[None] * (ctx.edges - len(shares))


def _uses(cut: Any, results: set[Any]) -> Iterator[tuple[Any, int]]:
    """The edges by which the nodes between `cut` and `results` reach `cut`."""
    born, pending, seen = cut._sequence_nr(), list(results), set(results)
    while pending:
        node = pending.pop()
        for edge, (source, _) in enumerate(node.next_functions):
            if source is cut:
                yield node, edge
            elif source is not None and source not in seen and source._sequence_nr() > born:
                seen.add(source)
                pending.append(source)


def _keep_share(shares: list[torch.Tensor], edge: int, grads: tuple[torch.Tensor | None, ...], _: Any) -> None:
    if (grad := grads[edge]) is not None:
        shares.append(grad)


def _keep_uses_apart(tapped: torch.Tensor, *outputs: torch.Tensor) -> None:
    """Let a module's input tap hand on the gradient of each use of `tapped` by itself."""
    cut, results = tapped.grad_fn, {output.grad_fn for output in outputs} - {None}
    uses = list(_uses(cut, results)) if hasattr(cut, "shares") else []
    if len(uses) > 1:  # another tap's spare edges are among them, and bring no gradient
        for node, edge in uses:
            node.register_hook(functools.partial(_keep_share, cut.shares, edge))


def device_digest(tensor: torch.Tensor) -> Digest:
    flat, shape, dtype = tensor.detach().reshape(-1).contiguous(), tuple(tensor.shape), dtype_name(tensor)
    bits = flat.view(getattr(torch, f"int{8 * flat.element_size()}"))
    integers = Integers(int, functools.partial(torch.arange, device=flat.device), torch.Tensor.long)
    digest = mixed_digest(bits, shape, dtype, integers)
    return Digest(shape, dtype, digest, bool((flat.float() if dtype.startswith("float8") else flat).isfinite().all()))


def _top_k(listener: Callable[[Any, Any], Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result, scores = original(*args, **kwargs), args[0] if args else kwargs["input"]
    axis = args[2] if len(args) > 2 else kwargs.get("dim", -1)
    if axis not in (-1, scores.ndim - 1) or (indices := listener(scores, result.indices)) is result.indices:
        return result
    return torch.return_types.topk((scores.gather(-1, indices), indices))


@functools.cache
def _follow_top_k(listener: Callable[[Any, Any], Any]) -> None:
    for owner in (torch, torch.Tensor):
        wrap(owner, "topk")(functools.partial(_top_k, listener))


class TorchAdapter:
    tensor_type, all_input_gradients = torch.Tensor, True
    dtype, lift_model, follow_top_k = staticmethod(dtype_name), staticmethod(lift_model), staticmethod(_follow_top_k)
    widen = staticmethod(widen)

    def strides(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tensor.stride()

    def needs_gradient(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def digest(self, tensor: torch.Tensor, select: Transform) -> Digest | None:
        return None if tensor.is_cpu else device_digest(select(tensor.detach()))

    def arrays(self, tensor: torch.Tensor | None) -> TorchArrays:
        return TorchArrays(torch.device("cpu") if tensor is None else tensor.device)

    def export(self, tensor: torch.Tensor) -> tuple[np.ndarray, str]:
        dtype, values = dtype_name(tensor), tensor.detach().cpu()
        return (values.view(_BITS[dtype]) if dtype in _BITS else values).numpy(), dtype

    def restore(self, values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
        # The same strides as `like`, since they decide which kernel reads it.
        return torch.empty_like(like).copy_(torch.from_numpy(np.ascontiguousarray(values).reshape(like.shape)))

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.data.copy_(source)

    def intercept(self, tensor: Any, forward: Transform, backward: Transform, *, shared: bool = False) -> Any:
        value = forward(tensor)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return value
        return _Cut.apply(value.detach(), backward, *[tensor] * (_MAX_USES if shared else 1))

    def leave(self, entered: torch.Tensor, output: torch.Tensor, *others: torch.Tensor) -> None:
        _keep_uses_apart(entered, output, *others)

    def idle(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def before_backward(self, roots: Iterable[Any]) -> None:
        pass

    def in_backward(self) -> bool:
        return torch._C._current_graph_task_id() != -1

    def hook(self, module: torch.nn.Module, before: Callable[[Call], Call] | None, after: Transform | None) -> None:
        leave_taps_behind(torch.nn.Module)
        if before:
            module.register_forward_pre_hook(marked(lambda _, *call: before(call)), prepend=True, with_kwargs=True)
        if after:
            module.register_forward_hook(marked(lambda _, __, result: after(result)))

    def modules(self, model: torch.nn.Module) -> dict[str, Any]:
        return dict(model.named_modules())
