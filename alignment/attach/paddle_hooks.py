"""Following a loop on Paddle."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import paddle
from paddle.distributed.fleet.layers.mpu import ParallelCrossEntropy
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import HybridParallelOptimizer
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

from alignment.attach import follower
from alignment.attach.session import Session
from alignment.attach.subject import Parameters, Subject, architecture_of
from alignment.capture.adapter import Transform
from alignment.capture.paddle_adapter import PaddleAdapter, through
from alignment.capture.paddle_lift import lift
from alignment.patches.registry import patch, wrap
from alignment.reference.architecture import Architecture
from alignment.spec.capture import CaptureOptions

_KNOWN = ("Glm4MoeForCausalLMDeprecated", "LlamaForCausalLM")
_MAIN_INPUT = "hidden_states"  # PaddleFleet's layers pass a dict
_CROSS_ENTROPY = inspect.signature(paddle.nn.functional.cross_entropy)


def search(options: CaptureOptions) -> None:
    """Called as soon as a captured command's process has imported paddle."""
    follow_paddle()  # now, before the trainer binds any of these functions to a name of its own
    finder, call = follower.Search(options, subject_of), paddle.nn.Layer.__call__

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

    # The pipeline's schedule calls `forward` itself. Once the model is found, the call starts again, through its taps.
    @wrap(PipelineLayer, "forward")
    def look_at_stage(original: Callable[..., Any], layer: PipelineLayer, /, *args: Any, **kwargs: Any) -> Any:
        return layer.forward(*args, **kwargs) if is_found(layer) else original(layer, *args, **kwargs)


def subject_of(model: paddle.nn.Layer, *, mapped: bool) -> Subject:
    """Parallel wrappers are no part of a model's names."""
    follow_paddle()
    follow_optimizers()
    while isinstance(inner := getattr(model, "_layers", None), paddle.nn.Layer):
        model = inner
    return PaddleSubject(model, mapped=mapped)


def _descendants(kind: Any) -> Iterator[type]:
    yield kind
    for each in kind.__subclasses__():
        yield from _descendants(each)


@patch
def follow_optimizers() -> None:
    """They clip inside their step. Each has a `step` of its own, so this waits until the trainer's class exists."""
    for kind in {*_descendants(paddle.optimizer.Optimizer), MixPrecisionOptimizer}:
        if "step" in vars(kind):
            wrap(kind, "step")(follower.step)
    wrap(HybridParallelOptimizer, "_step")(follower.step)  # its `step` first sums the gradients over ranks


@patch
def follow_paddle() -> None:
    """Hear of each loss and backward pass."""
    wrap(paddle.Tensor, "backward")(follower.backward)
    wrap(paddle.autograd, "backward")(follower.backward)
    wrap(paddle.nn.functional, "cross_entropy")(_cross_entropy)
    wrap(ParallelCrossEntropy, "forward")(_parallel_cross_entropy)


@patch
def lift_learning_rate() -> None:
    """An optimizer keeps its rate in the dtype that the weights had when it was made, which was before the lift."""

    @wrap(paddle.optimizer.Optimizer, "_create_global_learning_rate")
    def create(original: Callable[..., None], optimizer: Any) -> None:
        optimizer._dtype = paddle.float64
        original(optimizer)


def _session_for(logits: paddle.Tensor, labels: paddle.Tensor) -> Session | None:
    session = follower.training()
    if session is None or not isinstance(session.subject, PaddleSubject) or labels.is_floating_point():
        return None
    return session if session.in_forward or not logits.stop_gradient else None


def _cross_entropy(original: Callable[..., paddle.Tensor], *args: Any, **kwargs: Any) -> paddle.Tensor:
    result = per_token = original(*args, **kwargs)
    if "target" in kwargs:  # torch's word for it, which Paddle takes too
        kwargs["label"] = kwargs.pop("target")
    call = _CROSS_ENTROPY.bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if (session := _session_for(given["input"], given["label"])) is None:
        return result
    if given["reduction"] != "none":
        with paddle.no_grad():
            per_token = original(**given | {"reduction": "none"})
    return session.losses.cross_entropy(result, per_token, given["label"], given["ignore_index"], given["reduction"])


def _parallel_cross_entropy(original: Callable[..., Any], layer: Any, input: Any, label: Any) -> paddle.Tensor:
    result, session = original(layer, input, label), _session_for(input, label)
    return session.losses.cross_entropy(result, result, label, layer.ignore_index, "none") if session else result


def _with_main(transform: Transform, value: Any) -> Any:
    """`value`, with its main tensor passed through `transform`: itself, its first member, or its hidden states."""
    if isinstance(value, paddle.Tensor):
        return through(transform, value)
    if type(value) in (tuple, list) and value:
        return type(value)([_with_main(transform, value[0]), *value[1:]])
    if type(value) is dict and _MAIN_INPUT in value:
        return value | {_MAIN_INPUT: _with_main(transform, value[_MAIN_INPUT])}
    return value


def _innermost(optimizer: Any) -> Any:
    while (inner := vars(optimizer).get("_inner_opt")) is not None:
        optimizer = inner
    return optimizer


class PaddleSubject(Subject):
    framework, adapter, tensor_type = "paddle", PaddleAdapter(), paddle.Tensor

    def __init__(self, model: paddle.nn.Layer, *, mapped: bool) -> None:
        self.rank, self.world_size = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
        self.stage = model._stage_id if isinstance(model, PipelineLayer) else 0
        super().__init__(model, mapped=mapped)
        self._layers = dict(model.named_sublayers(include_self=True))

    @property
    def _is_known_class(self) -> bool:
        return type(self.model).__module__.startswith("paddleformers.") and type(self.model).__name__ in _KNOWN

    def _architecture(self) -> Architecture | None:
        return architecture_of(self.model.config) if self._is_known_class and self.world_size == 1 else None

    def attach_known(self, session: Session) -> Parameters:
        from alignment.drivers.paddle.names import Names
        from alignment.drivers.paddleformers.taps import LibraryTaps
        from alignment.reference.mesh import Mesh

        assert self.architecture
        names = Names(self.architecture, Mesh())
        LibraryTaps(session.recorder, names).attach(self.model)
        return list(names.parameters(self.model))

    def lift(self) -> None:
        """Only now, because Paddle's loaders have no float64."""
        from alignment.drivers.paddleformers.library import lift_loaded

        lift_learning_rate()
        if self._is_known_class:
            lift_loaded(self.model)
        else:
            lift()
            self.model.to(dtype="float64")

    def modules(self) -> Iterable[tuple[str, Any]]:
        return self._layers.items()

    def hook(self, module: Any, before: Transform | None, after: Transform | None) -> None:
        def on_input(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            assert before
            return (_with_main(before, args), kwargs) if args else (args, _with_main(before, kwargs))

        if before:
            module.register_forward_pre_hook(on_input, prepend=True, with_kwargs=True)
        if after:
            module.register_forward_post_hook(lambda _, __, output: _with_main(after, output))

    def renumbered(self) -> Mapping[str, str]:
        """A pipeline numbers its layers, and keeps a table for its parameters. Their modules' names follow from it."""
        if getattr(self.model, "_pp_to_single_mapping", {}) is None:
            self.model._set_pipeline_name_mapping()
        names = {}
        for staged, single in getattr(self.model, "_pp_to_single_mapping", {}).items():
            names[staged] = single
            while "." in staged and "." in single and staged.rpartition(".")[2] == single.rpartition(".")[2]:
                staged, single = staged.rpartition(".")[0], single.rpartition(".")[0]
                names[staged] = single
        return names

    def first_expert(self, native: str, count: int) -> int:
        block = self._layers[".".join(native.split(".")[:-2])]
        return count * getattr(block, "moe_rank", 0)

    def is_transposed(self, native: str) -> bool:
        return isinstance(self._layers[native.rpartition(".")[0]], paddle.nn.Linear)

    def is_training(self) -> bool:
        return self.model.training and paddle.is_grad_enabled()

    def as_int64(self, tensor: Any) -> Any | None:
        return None if tensor.is_floating_point() else tensor.astype("int64")

    def gradient(self, tensor: Any) -> Any | None:
        if tensor.stop_gradient or not hasattr(tensor, "trainable"):
            return None
        if (grad := tensor.main_grad if hasattr(tensor, "main_grad") else tensor.grad) is not None:
            return grad
        return paddle.zeros(tensor.shape, "float32" if hasattr(tensor, "main_grad") else tensor.dtype)

    def master(self, tensor: Any, optimizer: Any) -> Any:
        master = getattr(_innermost(optimizer), "_master_weights", {}).get(tensor.name)
        return master if master is not None and master.shape == tensor.shape else tensor

    def optimizer_settings(self, optimizer: Any) -> dict[str, Any]:
        inner = _innermost(optimizer)
        names = {
            "weight_decay": "_weight_decay",
            "adam_beta1": "_beta1",
            "adam_beta2": "_beta2",
            "adam_eps": "_epsilon",
        }
        found = {name: getattr(inner, attribute, None) for name, attribute in names.items()}
        found["clip_grad"] = getattr(inner._grad_clip, "clip_norm", None) if inner._grad_clip else 0.0
        settings: dict[str, Any] = {name: each for name, each in found.items() if isinstance(each, int | float)}
        if type(inner).__module__.startswith("paddle."):  # its kernels take them as C floats
            settings["scalar_dtype"] = "float32"
        return {"lr": inner.get_lr(), **settings}

    def optimized(self, optimizer: Any) -> Iterable[Any]:
        for each in _innermost(optimizer)._parameter_list or ():
            yield from each["params"] if isinstance(each, dict) else [each]

    def facts(self) -> dict[str, Any]:
        device = paddle.get_device().partition(":")[0]
        return {"device": "cuda" if device == "gpu" else device}
