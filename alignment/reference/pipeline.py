"""The model under Paddle's pipeline engine. Each rank builds the whole model, and then keeps its own stage of it.

As in PaddleFleet, stages pass on a dict: the batch, the hidden states, and the sum of the further losses so far.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, PipelineParallel, SharedLayerDesc
from paddle.distributed.fleet.meta_parallel.pipeline_parallel import PipelineParallelMicroStepLocations

from alignment.errors import AlignError
from alignment.reference.model.decoder import CausalLM
from alignment.reference.model.losses import TokenLoss
from alignment.spec.job import Batch

Tensors = dict[str, paddle.Tensor]
_HIDDEN, _FURTHER = "hidden_states", "further_losses"


def keep_own_stage(model: CausalLM) -> None:
    """Other stages' modules become None. The last stage keeps a copy of the embedding if MTP or the head needs it."""
    decoder, stage = model.model, model.mesh.pp
    is_first, is_last, count = stage.rank == 0, stage.rank == stage.size - 1, decoder.depth // stage.size
    decoder.held = range(stage.rank * count, (stage.rank + 1) * count)
    for number in range(len(decoder.layers)):
        if number not in decoder.held and not (is_last and number >= decoder.depth):
            decoder.layers[number] = None
    table = decoder.embedding.embed_tokens.weight
    model.shares_embedding = bool(model.mtp_depth) or decoder.lm_head.weight is table
    table.is_firstly_shared = is_first  # Paddle's tag for the copy that counts in the gradient norm
    if not (is_first or (is_last and model.shares_embedding)):
        decoder.embedding = None  # type: ignore[assignment]
    if not is_last:
        decoder.norm = decoder.lm_head = None  # type: ignore[assignment]
    if all(each.stop_gradient for each in model.parameters()):
        raise AlignError(f"pipeline stage {stage.rank} has nothing to train, which Paddle's engine cannot run")
    for parameter in model.parameters():  # the engine copies all others from the first data-parallel rank
        parameter.no_sync = getattr(parameter, "is_expert", False)


class Stage(nn.Layer):
    def __init__(self, model: CausalLM, reported: list[TokenLoss]) -> None:
        super().__init__()
        self.model, self.reported = model, reported

    @property
    def embedding_weight(self) -> paddle.Tensor:
        return self.model.model.embedding.embed_tokens.weight

    def forward(self, given: Tensors) -> Tensors | paddle.Tensor:
        """The last stage returns the objective."""
        batch = {name: each for name, each in given.items() if name not in (_HIDDEN, _FURTHER)}
        result = self.model(*batch.values(), **({"received": given[_HIDDEN]} if _HIDDEN in given else {}))
        objective = result.objective + given[_FURTHER] if _FURTHER in given else result.objective
        if self.model.model.lm_head is not None:
            self.reported.append(result.main)
            return objective
        # The engine frees what it has sent, and the backward pass still needs the batch.
        onward = {_HIDDEN: result.hidden} | {name: each.clone() for name, each in batch.items()}
        return onward | ({_FURTHER: objective} if isinstance(objective, paddle.Tensor) else {})


class Pipeline(PipelineLayer):
    def __init__(self, model: CausalLM, reported: list[TokenLoss]) -> None:
        arguments = {"model": model, "reported": reported}
        stages = [LayerDesc(Stage, **arguments)] * model.mesh.pp.size
        if model.shares_embedding:
            stages[0] = stages[-1] = SharedLayerDesc("ends", Stage, None, "embedding_weight", **arguments)
        super().__init__(stages, topology=fleet.get_hybrid_communicate_group().topology(), loss_fn=_objective)

    @property
    def own_part(self) -> CausalLM:
        return self.run_function[0].model


def _objective(objective: paddle.Tensor, _: Any) -> paddle.Tensor:
    return objective


class Schedule:
    """Paddle's 1F1B schedule. It backpropagates each microbatch's objective as it is, and steps no optimizer."""

    def __init__(self, model: CausalLM, microbatches: int, after_backward: Callable[[], None]) -> None:
        strategy = fleet.DistributedStrategy()
        strategy.pipeline_configs = {"accumulate_steps": microbatches, "enable_partial_send_recv": False}
        shapes = {"clear_every_step_cache": True, "enable_dynamic_shape": model.packing}
        strategy.hybrid_configs = {"pp_configs": {"delay_scale_loss": True, **shapes}}
        self._reported: list[TokenLoss] = []
        self._engine = PipelineParallel(Pipeline(model, self._reported), fleet.get_hybrid_communicate_group(), strategy)
        moment = PipelineParallelMicroStepLocations.BACKWARD_END
        self._engine.callbacks.register_hook(moment, lambda **_: after_backward())

    def __call__(self, inputs: Sequence[Sequence[paddle.Tensor]]) -> list[TokenLoss]:
        """Run a step's microbatches. Only the last stage has their losses."""
        self._reported.clear()
        self._engine.forward_backward_pipeline((dict(zip(Batch._fields, each, strict=False)), None) for each in inputs)
        return self._reported
