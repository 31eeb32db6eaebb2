"""The training loop of both Paddle backends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import paddle

from alignment.drivers.anchors import print_anchors
from alignment.drivers.paddle.checkpoints import resumed_steps
from alignment.drivers.paddle.sharding import ShardedGradients, shard
from alignment.errors import AlignError
from alignment.reference.gradients import Gradients, free_gradient
from alignment.reference.mesh import Mesh
from alignment.reference.model.losses import Losses, TokenLoss
from alignment.reference.model.mlp import update_router_biases
from alignment.reference.optimizer import AdamW, is_decayed
from alignment.reference.pipeline import Schedule
from alignment.spec.job import Job

# (input_ids, labels, position_ids, and attention_mask if the recipe `balances`) -> a microbatch's losses
Forward = Callable[..., Losses]


def run(job: Job, mesh: Mesh, model: paddle.nn.Layer, forward: Forward) -> None:
    recipe, parameters = job.recipe, [each for each in model.parameters() if not each.stop_gradient]
    for name, parameter in model.named_parameters():
        parameter.holds_biases = name.endswith("bias")
    gradients, optimizer = _optimizer(parameters, job, mesh)
    multiple = recipe.pad_multiple or (2 * job.parallel.tp if job.parallel.sp else 1)
    schedule: Callable[..., Iterable[TokenLoss]] = partial(_in_turn, forward, gradients)
    if mesh.pp.size > 1:
        schedule = Schedule(model, recipe.microbatches // mesh.dp.size, gradients.accumulate)
    for step in resumed_steps(job, model, optimizer):
        counted, batches = 0, job.step_batches(step, multiple)[mesh.dp.rank :: mesh.dp.size]
        inputs = [list(map(paddle.to_tensor, batch if recipe.balances else batch[:3])) for batch in batches]
        for main, batch in zip(schedule(inputs), batches, strict=False):
            print_anchors(mesh.world.rank, main.per_token.numpy(), batch.labels)
            counted += main.labels
        grads = gradients.finish(mesh.pp.sum(mesh.dp.sum(paddle.to_tensor(counted))).item())
        for parameter, grad in zip(parameters, grads, strict=True):
            if job.optimizer != "paddle":
                parameter.main_grad = grad
            else:
                parameter._copy_gradient_from(grad)
        update_router_biases(model)
        optimizer.set_lr(recipe.lr_at(step))
        optimizer.step()
        for parameter in parameters:
            free_gradient(parameter)
            vars(parameter).pop("main_grad", None)  # PaddleFleet's layers would add their next gradients to it


def _in_turn(forward: Forward, gradients: Gradients, inputs: Sequence[Sequence[paddle.Tensor]]) -> Iterator[TokenLoss]:
    for each in inputs:
        objective, main = forward(*each)
        objective.backward()
        gradients.accumulate()
        yield main


def _optimizer(parameters: Sequence[paddle.Tensor], job: Job, mesh: Mesh) -> tuple[Gradients, Any]:
    own = _paddles_own(parameters, job) if job.optimizer == "paddle" else None
    if job.parallel.sharded_optimizer:
        return (sharded := ShardedGradients(parameters, mesh)), shard(job, sharded, own)
    gradients = Gradients(parameters, mesh)
    return gradients, own or AdamW(parameters, job.recipe, gradients.norm)


def _paddles_own(parameters: Sequence[paddle.Tensor], job: Job) -> paddle.optimizer.AdamW:
    if job.dtype != "float32":
        raise AlignError(f"side {job.side}: `optimizer: paddle` runs lifted or in float32, not in {job.dtype}")
    recipe, decayed = job.recipe, {each.name for each in parameters if is_decayed(each)}
    return paddle.optimizer.AdamW(
        float(recipe.lr),
        recipe.adam_beta1,
        recipe.adam_beta2,
        recipe.adam_eps,
        parameters=parameters,
        weight_decay=recipe.weight_decay,
        apply_decay_param_fun=decayed.__contains__,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(recipe.clip_grad) if recipe.clip_grad else None,
    )
