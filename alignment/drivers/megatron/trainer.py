"""The training loop of `megatron sft`, on prepared batches: ms-swift's builder, Megatron's schedule and optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_attr_wrapped_model
from swift.megatron import get_mcore_model
from swift.megatron import utils as swift_utils
from transformers import AutoConfig

from alignment.capture.recorder import Recorder
from alignment.capture.torch_adapter import TorchAdapter, dtype_name
from alignment.drivers import torch_runtime
from alignment.drivers.anchors import print_anchors
from alignment.drivers.megatron.arguments import field_names, swift_arguments
from alignment.drivers.megatron.schedule import Trace, follow_microbatches
from alignment.drivers.megatron.taps import attach_taps
from alignment.drivers.megatron.update import UpdateTaps
from alignment.drivers.megatron.weights import load_weights
from alignment.drivers.session import apply_user_patch, recording, steps
from alignment.pairing.sites import BATCH_FIRST, Site
from alignment.patches.megatron import accuracy, no_te
from alignment.reference.architecture import Architecture
from alignment.spec.job import IGNORED_LABEL, Batch, Job


def run(job: Job) -> None:
    if job.recipe.pad_multiple:
        accuracy.padding(job.recipe.pad_multiple)
    model = Architecture(job.config())
    args = swift_arguments(job, model)
    chunks = get_mcore_model(args, AutoConfig.from_pretrained(job.checkpoint))
    load_weights(chunks, Path(job.checkpoint), model)
    for chunk in chunks:
        apply_user_patch(job, chunk)
        no_te.audit(chunk)
    info = torch_runtime.facts(job.device)
    info["determinism"]["megatron_deterministic_mode"] = chunks[0].config.deterministic_mode
    stage = parallel_state.get_pipeline_model_parallel_rank()
    with recording(job, TorchAdapter(), info, rank=args.rank, stage=stage) as recorder:
        trainer = _Trainer(job, args, chunks, recorder)
        info["padded_length"] = trainer.batches(1)[0].input_ids.shape[1]
        trainer.train()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


class _Trainer:
    def __init__(self, job: Job, args: Any, chunks: list[torch.nn.Module], recorder: Recorder) -> None:
        self.job, self.args, self.recorder = job, args, recorder
        for chunk in chunks:
            attach_taps(chunk, recorder)
        follow_microbatches(recorder)
        self.wrapped = swift_utils.wrap_model(args, chunks)
        for wrapper in self.wrapped:
            wrapper.train()
            wrapper.ddp_config.check_for_nan_in_grad = False  # a NaN is to be located, which a crash would prevent
        shared = field_names(OptimizerConfig) & field_names(args) - {"loss_scale"}
        settings = OptimizerConfig(**{name: getattr(args, name) for name in shared})
        self.optimizer = get_megatron_optimizer(settings, self.wrapped)
        self.scheduler = swift_utils.get_optimizer_param_scheduler(args, self.optimizer)
        self.update = UpdateTaps(chunks, self.optimizer, recorder)
        chunks[0].config.grad_scale_func = self.optimizer.scale_loss
        chunks[0].config.finalize_model_grads_func = finalize_model_grads

    def batches(self, step: int) -> list[Batch]:
        everyone = self.job.step_batches(step, swift_utils.get_padding_to(self.args) or 1)
        return everyone[parallel_state.get_data_parallel_rank() :: self.args.data_parallel_size]

    def train(self) -> None:
        trace = Trace(Path(self.job.out).parent, self.args.rank, self.recorder) if self.job.parallel.pp > 1 else None
        try:
            for step in steps(self.job, self.recorder):
                self._step(self.batches(step))
                if trace and self.recorder.active:
                    trace.write()  # a rank that is killed never reaches the end
        finally:
            if trace:
                trace.write()

    def _step(self, batches: list[Batch]) -> None:
        self.update.record_weights()
        for wrapper in self.wrapped:
            wrapper.zero_grad_buffer()
        self.optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[iter(batches) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=len(batches),
            seq_length=batches[0].input_ids.shape[1],
            micro_batch_size=self.args.micro_batch_size,
            forward_only=False,
        )
        if reports:  # only the last pipeline stage has them
            totals = torch.stack(reports).sum(dim=0)
            torch.distributed.all_reduce(totals, group=parallel_state.get_data_parallel_group())
            self.recorder.scalar("loss", "loss", (totals[0] / totals[1].clamp(min=1)).item(), dtype_name(totals))
        self.optimizer.step()
        self.scheduler.step(increment=self.args.global_batch_size)

    def _forward(self, batches: Iterator[Batch], model: torch.nn.Module) -> tuple[torch.Tensor, Callable[..., Any]]:
        device = torch.cuda.current_device()
        batch = {name: torch.from_numpy(array).to(device) for name, array in next(batches)._asdict().items()}
        if not get_attr_wrapped_model(model, "vp_stage"):  # a rank's later chunks would only repeat it
            batch = {name: self._observe_batch(name, tensor) for name, tensor in batch.items()}
        rows, length = batch["input_ids"].shape
        # Causal only. Each microbatch needs a tensor of its own: DSA keeps its shared choices on it.
        future = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
        batch["attention_mask"] = future.expand(rows, 1, length, length)
        return model(**batch), functools.partial(self._loss, batch["labels"])

    def _observe_batch(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return self.recorder.observe("batch", tensor, Site(name, name, BATCH_FIRST))

    def _loss(self, labels: torch.Tensor, per_token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """ms-swift's: the sum to differentiate, the count that will divide the gradients, and both for the log."""
        per_token, counted = per_token.float(), labels != IGNORED_LABEL
        print_anchors(self.args.rank, per_token.detach().cpu().numpy(), labels.cpu().numpy())
        total, count = (per_token * counted).sum(), counted.sum()
        return total.clone(), count.int(), torch.stack([total.detach(), count.to(total.dtype)])
