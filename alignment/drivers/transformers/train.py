"""Training a transformers model as the library ships it. Its differences from other stacks are there to be found."""

from __future__ import annotations

import math
from typing import Any

import torch

from alignment.drivers import torch_runtime
from alignment.drivers.anchors import print_anchors
from alignment.drivers.aux_loss import AuxiliaryLoss
from alignment.drivers.failures import done_by
from alignment.drivers.progress import Ready
from alignment.drivers.transformers import ranks
from alignment.drivers.transformers.checkpoints import resumed_steps
from alignment.errors import AlignError
from alignment.patches.torch_topk import replace_topk, stable_topk
from alignment.spec.job import IGNORED_LABEL, Batch, Job, Recipe
from alignment.spec.model import ModelConfig

with torch_runtime.importing():
    import transformers.modeling_layers  # noqa: F401  (most of what any model's own module imports)
    from transformers import AutoModelForCausalLM


def train(job: Job, ready: Ready) -> dict[str, Any]:
    if job.options:
        raise AlignError(f"sides.{job.side}.options: the transformers backend takes none; found {min(job.options)}")
    torch_runtime.configure(job)
    with ranks.joined(job) as rank:
        _run(job, ready, rank)
    return {}


def _run(job: Job, ready: Ready, rank: int) -> None:
    model = _load(job)
    aux_loss = AuxiliaryLoss(model, job.recipe.aux_loss_weight)
    ready(model)
    for name, module in model.named_modules() if job.use_accuracy_compatible else ():
        if name.endswith((".gate", ".router", ".indexer")):
            replace_topk(module, "forward", stable_topk)
    wrapped, dp = ranks.spread(model, job), job.parallel.dp
    optimizer = _Optimizer(model, job.recipe)
    for step in resumed_steps(job, rank, model=model, optimizer=optimizer):
        batches = job.step_batches(step, job.recipe.pad_multiple or 1)
        for batch in batches[rank::dp]:
            _summed_loss(wrapped, batch, aux_loss, rank).backward()
            optimizer.accumulate()
        labels = sum(int((batch.labels != IGNORED_LABEL).sum()) for batch in batches)
        optimizer.step(max(labels, 1) / dp, job.recipe.lr_at(step))


def _load(job: Job) -> torch.nn.Module:
    config = ModelConfig(job.config())
    with done_by("transformers", f"build {config.model_type}"):
        model, report = AutoModelForCausalLM.from_pretrained(
            job.checkpoint,
            dtype=getattr(torch, job.dtype),
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise AlignError(f"{job.checkpoint}: transformers needs {min(report['missing_keys'])}, which it lacks")
    if unused := [name for name in report["unexpected_keys"] if not config.why_skipped(name)]:
        raise AlignError(f"{job.checkpoint}: transformers has no place for the tensor {min(unused)}")
    return model.to(job.device).train()


def _summed_loss(model: torch.nn.Module, batch: Batch, aux_loss: AuxiliaryLoss, rank: int) -> torch.Tensor:
    device = next(model.parameters()).device
    ids, labels, positions, aux_loss.real = (torch.from_numpy(array).to(device) for array in batch)
    result = model(input_ids=ids, position_ids=positions, use_cache=False)
    logits = result.logits.float()
    per_token = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED_LABEL, reduction="none"
    ).view_as(labels)
    print_anchors(rank, per_token.detach().cpu().numpy(), batch.labels)
    counted = labels != IGNORED_LABEL
    return aux_loss.added_to((per_token * counted).sum(), int(counted.sum()), result)


class _Optimizer:
    """torch's clipping and AdamW, on float32 master weights and gradients under Megatron's names for them."""

    def __init__(self, model: torch.nn.Module, recipe: Recipe) -> None:
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        for each in self._parameters:
            each.main_param = each.detach().float()  # a float32 weight shares its memory with this
            each.main_grad = each.main_param.grad = torch.zeros_like(each.main_param)
        self._masters, self._limit = [each.main_param for each in self._parameters], recipe.clip_grad or math.inf
        decayed = {id(each) for name, each in model.named_parameters() if each.ndim > 1 and not name.endswith("bias")}
        groups = [
            {"params": [each.main_param for each in self._parameters if id(each) in decayed]},
            {"params": [each.main_param for each in self._parameters if id(each) not in decayed], "weight_decay": 0.0},
        ]
        betas = (recipe.adam_beta1, recipe.adam_beta2)
        self._adam = torch.optim.AdamW(groups, betas=betas, eps=recipe.adam_eps, weight_decay=recipe.weight_decay)

    def state_dict(self) -> dict[str, Any]:
        """A wide weight is its own master, and is saved with the model."""
        masters = [each.main_param for each in self._parameters if each.main_param.dtype != each.dtype]
        return {"adam": self._adam.state_dict(), "masters": masters}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for own, master in zip(self.state_dict()["masters"], saved["masters"], strict=True):
            own.copy_(master)
        self._adam.load_state_dict(saved["adam"])

    def accumulate(self) -> None:
        for each in self._parameters:
            if each.grad is not None:
                each.main_grad += each.grad
                each.grad = None

    def step(self, labels: float, lr: float) -> None:
        """`labels` is the step's number of them, for each rank."""
        for each in self._parameters:
            each.main_grad /= labels
        torch.nn.utils.clip_grad_norm_(self._masters, self._limit)
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        self._adam.zero_grad(set_to_none=False)
        for each in self._parameters:
            each.data.copy_(each.main_param)
