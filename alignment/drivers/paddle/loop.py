"""The training loop of both Paddle backends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from alignment.capture.paddle_adapter import dtype_name
from alignment.capture.recorder import Recorder
from alignment.drivers import session
from alignment.drivers.anchors import print_anchors
from alignment.drivers.paddle.names import Names
from alignment.pairing.sites import BATCH_FIRST, Site
from alignment.reference.gradients import Gradients
from alignment.reference.model.losses import Losses
from alignment.reference.optimizer import AdamW
from alignment.spec.job import Batch, Job

# (input_ids, labels, position_ids) -> a microbatch's losses
Forward = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], Losses]


class Trainer:
    def __init__(self, job: Job, recorder: Recorder, names: Names, model: paddle.nn.Layer, forward: Forward) -> None:
        self.job, self.recorder, self.mesh, self.forward = job, recorder, names.mesh, forward
        self.weights = list(names.parameters(model))
        self.buffers = [(tensor, sites) for tensor, sites in self.weights if not _is_parameter(tensor)]
        parameters = [tensor for tensor, _ in self.weights if _is_parameter(tensor)]
        self.sites = [sites for tensor, sites in self.weights if _is_parameter(tensor)]
        self.gradients, self.optimizer = Gradients(parameters, self.mesh), AdamW(parameters, job.recipe)
        settings = recorder.settings["optimizer"]
        settings.update({name: getattr(self.optimizer, name) for name in settings})

    def run(self, info: dict[str, Any]) -> None:
        parallel = self.job.parallel
        multiple = self.job.recipe.pad_multiple or (2 * parallel.tp if parallel.sp else 1)
        for step in session.steps(self.job, self.recorder):
            batches = self.job.step_batches(step, multiple)
            info.setdefault("padded_length", batches[0].input_ids.shape[1])
            self.recorder.parameters("weight", self.weights)
            self._update(step, self._backpropagate(batches))

    def _backpropagate(self, batches: list[Batch]) -> list[paddle.Tensor]:
        dp, total, labels = self.mesh.dp, paddle.zeros([], "float32"), 0
        for micro in range(dp.rank, len(batches), dp.size):
            self.recorder.micro = micro
            batch = {name: self._receive(name, values) for name, values in batches[micro]._asdict().items()}
            objective, main = self.forward(batch["input_ids"], batch["labels"], batch["position_ids"])
            print_anchors(self.mesh.world.rank, main.per_token.numpy(), batch["labels"].numpy())
            objective.backward()
            self.gradients.accumulate()
            total, labels = total + main.total.detach(), labels + main.labels
        self.recorder.micro = None
        labels = dp.sum(paddle.to_tensor(labels)).item()
        loss = dp.sum(total) / max(labels, 1)
        self.recorder.scalar("loss", "loss", loss.item(), dtype_name(loss))
        return self.gradients.finish(labels)

    def _receive(self, name: str, values: Any) -> paddle.Tensor:
        return self.recorder.observe("batch", paddle.to_tensor(values), Site(name, name, BATCH_FIRST))

    def _update(self, step: int, grads: list[paddle.Tensor]) -> None:
        recorder, optimizer = self.recorder, self.optimizer
        recorder.parameters("grad", zip(grads, self.sites, strict=True))
        measured = self.gradients.norm(grads)
        dtype = dtype_name(measured)
        norm = recorder.scalar("optimizer", "optimizer.grad_norm", measured.item(), dtype)
        clip_factor = recorder.scalar("optimizer", "optimizer.clip_factor", optimizer.clip_factor(norm), dtype)
        lr = recorder.scalar("optimizer", "optimizer.lr", self.job.recipe.lr_at(step), "float64")
        optimizer.step(grads, clip_factor, lr)
        masters = (state.master for state in optimizer.states)
        recorder.parameters("updated", [*zip(masters, self.sites, strict=True), *self.buffers])
        optimizer.publish()


def _is_parameter(tensor: paddle.Tensor) -> bool:
    return isinstance(tensor, paddle.base.framework.EagerParamBase)
