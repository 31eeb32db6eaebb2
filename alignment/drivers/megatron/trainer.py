"""The training loop of `megatron sft`, on prepared batches: ms-swift's builder, Megatron's schedule and optimizer."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from swift.megatron import get_mcore_model
from swift.megatron import utils as swift_utils
from transformers import AutoConfig

from alignment.drivers.anchors import print_anchors
from alignment.drivers.failures import done_by
from alignment.drivers.megatron.arguments import field_names, swift_arguments
from alignment.drivers.megatron.balance import RouterPadding
from alignment.drivers.megatron.checkpoints import resuming
from alignment.drivers.megatron.trace import Trace
from alignment.drivers.megatron.weights import load_weights
from alignment.drivers.progress import Ready, steps
from alignment.patches.megatron import accuracy, local_attention, no_te, token_count
from alignment.spec.job import IGNORED_LABEL, Batch, Job
from alignment.spec.model import ModelConfig


def run(job: Job, ready: Ready) -> None:
    if job.recipe.pad_multiple:
        accuracy.padding(job.recipe.pad_multiple)
    if job.recipe.packing:
        local_attention.padding_free_kept()
    model = ModelConfig(job.config())
    with done_by("ms-swift", f"set up Megatron for {model.model_type}"):
        args = swift_arguments(job, model)
    with done_by("Megatron", f"build {model.model_type} without Transformer Engine"):
        chunks = get_mcore_model(args, AutoConfig.from_pretrained(job.checkpoint))
    with done_by("mcore-bridge", f"load {model.model_type}"):
        load_weights(chunks, Path(job.checkpoint), model)
    for chunk in chunks:
        ready(chunk)
        no_te.audit(chunk)
    trainer = _Trainer(job, args, chunks)
    with resuming(job, args, trainer.wrapped, trainer.optimizer, trainer.scheduler):
        trainer.train()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


class _Trainer:
    def __init__(self, job: Job, args: Any, chunks: list[torch.nn.Module]) -> None:
        self.job, self.args = job, args
        self.padding = RouterPadding(job, chunks)
        self.wrapped = swift_utils.wrap_model(args, chunks)
        for wrapper in self.wrapped:
            wrapper.train()
            wrapper.ddp_config.check_for_nan_in_grad = False  # a NaN is to be located, which a crash would prevent
        shared = field_names(OptimizerConfig) & field_names(args) - {"loss_scale"}
        settings = OptimizerConfig(**{name: getattr(args, name) for name in shared})
        self.optimizer = get_megatron_optimizer(settings, self.wrapped)
        self.scheduler = swift_utils.get_optimizer_param_scheduler(args, self.optimizer)
        chunks[0].config.grad_scale_func = self.optimizer.scale_loss
        if args.overlap_grad_reduce:  # only the last microbatch starts the reduction
            holds = [wrapper.no_sync for wrapper in self.wrapped]
            chunks[0].config.no_sync_func = holds if len(holds) > 1 else holds[0]
        self.labels = 0  # of the step at hand, on all ranks
        finalize = token_count.completed(finalize_model_grads, self.wrapped, lambda: self.labels)
        chunks[0].config.finalize_model_grads_func = finalize

    def train(self) -> None:
        trace = Trace(Path(self.job.out).parent, self.args.rank) if self.job.parallel.pp > 1 else None
        chunks = 2 * self.job.parallel.cp if self.job.parallel.cp > 1 else 1  # of each row
        multiple = math.lcm(swift_utils.get_padding_to(self.args) or 1, chunks)
        for step in steps(self.job):
            with trace.step(step) if trace else contextlib.nullcontext():
                self._step(self.job.step_batches(step, multiple))

    def _step(self, everyone: list[Batch]) -> None:
        self.labels = sum(int((batch.labels != IGNORED_LABEL).sum()) for batch in everyone)
        batches = everyone[parallel_state.get_data_parallel_rank() :: self.args.data_parallel_size]
        for wrapper in self.wrapped:
            wrapper.zero_grad_buffer()
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[iter(batches) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=len(batches),
            seq_length=batches[0].input_ids.shape[1],
            micro_batch_size=self.args.micro_batch_size,
            forward_only=False,
        )
        self.optimizer.step()
        self.scheduler.step(increment=self.args.global_batch_size)

    def _forward(self, batches: Iterator[Batch], model: torch.nn.Module) -> tuple[torch.Tensor, Callable[..., Any]]:
        device = torch.cuda.current_device()
        batch: dict[str, Any]
        batch = {name: torch.from_numpy(array).to(device) for name, array in next(batches)._asdict().items()}
        rows, length = batch["input_ids"].shape
        self.padding.real = batch["attention_mask"]
        if self.job.recipe.packing:
            packed = swift_utils.get_packed_seq_params(self.args, batch["position_ids"])
            batch |= {"attention_mask": None, "packed_seq_params": packed}
        else:  # causal only. Each microbatch needs a tensor of its own: DSA keeps its shared choices on it
            future = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
            batch["attention_mask"] = future.expand(rows, 1, length, length)
        if self.job.parallel.cp > 1:
            batch = swift_utils.get_batch_on_this_cp_rank(self.args, batch)
        return model(**batch), functools.partial(self._loss, batch["labels"])

    def _loss(self, labels: torch.Tensor, per_token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """ms-swift's: the sum to differentiate, the count that will divide the gradients, and both for the log."""
        per_token, counted = per_token.float(), labels != IGNORED_LABEL
        print_anchors(self.args.rank, per_token.detach().cpu().numpy(), labels.cpu().numpy())
        total, count = (per_token * counted).sum(), counted.sum()
        return total.clone(), count.int(), torch.stack([total.detach(), count.to(total.dtype)])
