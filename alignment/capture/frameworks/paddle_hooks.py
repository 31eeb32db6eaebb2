"""Following a trainer on Paddle."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import paddle
from paddle.distributed.fleet.layers.mpu import ParallelCrossEntropy
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

from alignment.capture import current, follower
from alignment.capture.frameworks.paddle_adapter import PaddleAdapter, WatchingAdapter, dtype_name
from alignment.capture.frameworks.paddle_lift import remember_arguments
from alignment.capture.frameworks.paddle_sharding import refuse_later_stage
from alignment.capture.frameworks.paddle_stack import PaddleStack, innermost
from alignment.capture.frameworks.wrappers import without_adapters
from alignment.capture.stack import Stack
from alignment.capture.stacks import stack_for
from alignment.patches.registry import patch, wrap
from alignment.spec.capture import CaptureOptions

_CROSS_ENTROPY = inspect.signature(paddle.nn.functional.cross_entropy)


def search(options: CaptureOptions) -> None:
    """Called as soon as a captured process has imported paddle."""
    if options.lift:
        remember_arguments()
    follow_paddle()  # now, before the trainer binds any of these functions to a name of its own
    finder, call = follower.Search(options, stack_of), paddle.nn.Layer.__call__

    def is_found(layer: paddle.nn.Layer) -> bool:
        if finder.is_new(layer) and paddle.is_grad_enabled() and not all(p.stop_gradient for p in layer.parameters()):
            finder.found(layer, layer.sublayers(include_self=True))
            return True
        return False

    @wrap(paddle.nn.Layer, "__call__")
    def look(original: Callable[..., Any], layer: paddle.nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
        is_found(layer)
        if finder.over:
            paddle.nn.Layer.__call__ = call
        return original(layer, *args, **kwargs)

    # The pipeline's schedule calls `forward` itself, and PaddleFormers hands it a copy of the model with this method
    # bound to the original. So a call that has not come through the session starts again.
    @wrap(PipelineLayer, "forward")
    def look_at_stage(original: Callable[..., Any], layer: PipelineLayer, /, *args: Any, **kwargs: Any) -> Any:
        is_found(layer)
        session = current.session()
        if session and session.stack.root is layer and not (session.in_forward or session.recorder.recomputing):
            return layer.forward(*args, **kwargs)
        return original(layer, *args, **kwargs)


def stack_of(root: paddle.nn.Layer, options: CaptureOptions) -> Stack:
    """Parallel wrappers are not part of a model."""
    follow_paddle()
    follow_optimizers()
    ranks = paddle.distributed.get_world_size()
    replicated = ranks > 1 and isinstance(root, paddle.DataParallel) and root.group.nranks == ranks
    refuse_later_stage(root)
    while isinstance(inner := getattr(root, "_layers", None), paddle.nn.Layer):
        refuse_later_stage(root := inner)
    model = without_adapters(root)
    # The lift and isolation change a run's bits anyway.
    adapter = WatchingAdapter() if options.keep_bits and not (options.lift or options.isolate) else PaddleAdapter()
    found = stack_for(model, PaddleStack)(root, model, adapter)
    if replicated:
        found.data_rank, found.data_size = found.rank, found.world_size
    return found


def _descendants(kind: Any) -> Iterator[type]:
    yield kind
    for each in kind.__subclasses__():
        yield from _descendants(each)


@patch
def follow_optimizers() -> None:
    """They clip inside their step. Each has a `step` of its own, so this waits until the trainer's class exists."""
    for kind in {*_descendants(paddle.optimizer.Optimizer), MixPrecisionOptimizer}:
        if "step" in vars(kind):
            wrap(kind, "step")(_step)
    for kind in _descendants(HybridParallelOptimizer):
        if "_step" in vars(kind):  # its `step` first sums the gradients over ranks
            wrap(kind, "_step")(_step)


@patch
def follow_paddle() -> None:
    """Hook each loss, backward pass and clipping."""
    wrap(paddle.Tensor, "backward")(follower.backward)
    wrap(paddle.autograd, "backward")(follower.backward)
    wrap(paddle.nn.functional, "cross_entropy")(_cross_entropy)
    wrap(ParallelCrossEntropy, "forward")(_parallel_cross_entropy)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        wrap(paddle.nn.utils, name)(_clip_in_place)


def _step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    with follower.stepping(optimizer):
        if clip := innermost(optimizer)._grad_clip:
            _follow_clipping(clip.__class__)
        elif session := current.training():
            session.update.kernel_starts()
        return original(optimizer, *args, **kwargs)


@functools.cache
def _follow_clipping(kind: Any) -> None:
    wrap(kind, "__call__")(_clip)


def _clip(original: Callable[..., Any], clip: Any, gradients: Any) -> Any:
    """Clipping by the global norm does not return that norm.

    It is read from the only square root, which a logger may repeat.
    """
    if (session := current.training()) is None or not session.in_step or not isinstance(session.stack, PaddleStack):
        return original(clip, gradients)
    # Fleet's clipping sorts the gradients by dtype, and would leave float64 out of the norm.
    is_fleets = session.options.lift and type(clip).__name__.endswith("HybridParallelClipGrad")
    sqrt, roots = paddle.sqrt, []

    def root(*args: Any, **kwargs: Any) -> paddle.Tensor:
        roots.append(sqrt(*args, **kwargs))
        return roots[-1]

    paddle.sqrt = root
    try:
        with mock.patch.object(paddle, "float32", paddle.float64 if is_fleets else paddle.float32):
            clipped = original(clip, gradients)
    finally:
        paddle.sqrt = sqrt
    if roots and all(math.prod(each.shape) == 1 for each in roots) and len(set(map(float, roots))) == 1:
        session.update.norm(float(roots[0]), dtype_name(roots[0]))
    session.update.clipped(session.stack.clipped(clipped))
    return clipped


def _clip_in_place(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (session := current.training()) is None:
        return original(*args, **kwargs)
    session.update.before_clipping()
    session.update.clip_limit = inspect.signature(original).bind(*args, **kwargs).arguments.get("max_norm")
    norm = original(*args, **kwargs)
    if isinstance(norm, paddle.Tensor):
        session.update.norm(float(norm), dtype_name(norm))
    return norm


def _cross_entropy(original: Callable[..., paddle.Tensor], *args: Any, **kwargs: Any) -> paddle.Tensor:
    named = {"label" if name == "target" else name: each for name, each in kwargs.items()}  # torch's word for it
    call = _CROSS_ENTROPY.bind(*args, **named)
    call.apply_defaults()
    given = call.arguments
    if not (session := follower.session_of_loss("paddle", given["input"], given["label"])):
        return original(*args, **kwargs)

    def compute(labels: paddle.Tensor, reduction: str) -> paddle.Tensor:
        with contextlib.nullcontext() if reduction == given["reduction"] else paddle.no_grad():
            return original(**given | {"label": labels, "reduction": reduction})

    return session.objective.cross_entropy(compute, given["label"], given["ignore_index"], given["reduction"])


def _parallel_cross_entropy(original: Callable[..., Any], layer: Any, input: Any, label: Any) -> paddle.Tensor:
    if not (session := follower.session_of_loss("paddle", input, label)):
        return original(layer, input, label)
    return session.objective.cross_entropy(
        lambda labels, _: original(layer, input, labels), label, layer.ignore_index, "none"
    )
