"""Running `megatron sft` in this process. align changes only its batches and when it stops."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from swift.cli.main import parse_yaml_args
from swift.megatron import MegatronSftArguments, megatron_sft_main
from swift.megatron.trainers import MegatronTrainer
from swift.megatron.utils import get_padding_to

from alignment.drivers.failures import done_by
from alignment.drivers.megatron.checkpoints import require_position
from alignment.drivers.progress import Ready
from alignment.drivers.recipes import data
from alignment.drivers.recipes.copy import OVERRULED, Copy, defaults_of
from alignment.drivers.swift_sft.changes import adapt, is_half_precision
from alignment.errors import AlignError
from alignment.patches.megatron import float32, local_attention, no_te
from alignment.patches.registry import wrap
from alignment.spec.drawn import Row
from alignment.spec.job import IGNORED_LABEL, Batch, Job


def run(job: Job, ready: Ready) -> list[dict[str, Any]]:
    """Returns what was changed in the recipe."""
    copy = Copy(job.options, defaults_of(MegatronSftArguments))
    copy.require_known_keys("ms-swift", job.recipe_file)
    _cache_in_the_run(job)
    widened = is_half_precision(copy, job.config()) and job.dtype == "float32"
    adapt(copy, job)
    local_attention.padding_free_kept()
    argv = [str(copy.write(Path(job.out).parent))]
    parse_yaml_args(argv)
    if job.draw_to:
        wrap(MegatronTrainer, "train_step")(lambda _, trainer, batches: _draw(job, trainer, batches))
    else:
        _train_on_shared_batches(job, functools.partial(_keep_settings, copy, ready) if widened else ready)
    with done_by("ms-swift", "run this recipe"), contextlib.suppress(data.Enough):
        megatron_sft_main(argv)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return copy.changes


def _cache_in_the_run(job: Job) -> None:
    """ms-swift caches tokenised data. That goes in the run's folder, unless the data comes from a hub."""
    names = job.options.get("dataset") or []
    if all(str(name).startswith("/") for name in ([names] if isinstance(names, str) else names)):
        os.environ["MODELSCOPE_CACHE"] = str(Path(job.batches).with_name("cache"))


def _keep_settings(copy: Copy, ready: Ready, chunk: Any) -> None:
    for name, value in float32.keep_half_precision_settings(chunk.config).items():
        copy.note(OVERRULED, name, None, value)
    ready(chunk)


def _draw(job: Job, trainer: Any, batches: Iterator[dict[str, Any]]) -> None:
    scheduler = trainer.opt_param_scheduler

    def rate_after(steps: int) -> Any:
        scheduler.num_steps = steps * trainer.args.global_batch_size
        return scheduler.get_lr({})

    data.draw(job, _own(trainer, batches), trainer.args.train_iters, rate_after)


def _own(trainer: Any, batches: Iterator[dict[str, Any]]) -> Iterator[Row]:
    decode = trainer.template.tokenizer.decode
    for batch in batches:
        if "loss_scale" in batch and set(batch["loss_scale"][batch["labels"] != IGNORED_LABEL].tolist()) - {1}:
            raise AlignError("its `loss_scale` gives tokens unequal weights, and a shared batch cannot carry those")
        fields = batch["input_ids"].tolist(), batch["labels"].roll(-1, -1).tolist(), batch["position_ids"].tolist()
        yield from [
            Row(ids[:size], labels[:size], positions[:size], data.pieces(ids[:size], decode), ids[size:])
            for ids, labels, positions, size in zip(*fields, batch["seq_lens"], strict=True)
        ]


def _samples(job: Job, trainer: Any, batch: Batch, multiple: int) -> list[dict[str, Any]]:
    """ms-swift shifts the labels by rolling each row, so the last one travels in the first place.

    Packed samples lose their padding, unless the run counts tokens: the other side's would then count more.
    """
    rows, width = batch.labels.shape
    if not trainer.args.padding_free:
        labels, sizes = np.roll(batch.labels, 1, 1).reshape(-1), np.full(rows, width)
    else:
        whole = job.whole_rows or _counts_tokens(trainer.config)
        batch = batch.packed(width if whole else math.lcm(multiple, job.recipe.pad_multiple or 1))
        labels = np.roll(batch.labels[0], 1)
        sizes = np.diff([*np.flatnonzero(batch.position_ids[0] == 0), len(labels)])
    samples = zip(*(np.split(each, sizes.cumsum()[:-1]) for each in (batch.input_ids.reshape(-1), labels)), strict=True)
    return [{"input_ids": ids.tolist(), "labels": own.tolist(), "length": len(ids)} for ids, own in samples]


def _counts_tokens(config: Any) -> bool:
    balances = np.any(config.moe_aux_loss_coeff) or config.moe_z_loss_coeff
    moves_bias = config.moe_router_enable_expert_bias and config.moe_router_bias_update_rate
    return bool((config.num_moe_experts and (balances or moves_bias)) or getattr(config, "dsa_indexer_loss_coeff", 0))


def _train_on_shared_batches(job: Job, ready: Ready) -> None:
    done = itertools.count(job.first_step)

    @functools.cache
    def batches(trainer: Any) -> Iterator[dict[str, Any]]:
        args, cp = trainer.args, job.parallel.cp
        multiple = math.lcm(get_padding_to(args) or 1, 2 * cp if cp > 1 else 1)
        for batch in data.shared(job, parallel_state.get_data_parallel_rank(), args.data_parallel_size, multiple):
            yield trainer.data_collator(_samples(job, trainer, batch, multiple))

    @wrap(MegatronTrainer, "_prepare_peft_model")
    def loaded(original: Callable[..., Any], trainer: Any, chunks: list[torch.nn.Module]) -> Any:
        result = original(trainer, chunks)
        for chunk in chunks:
            ready(chunk)
            no_te.audit(chunk)
        return result

    @wrap(MegatronTrainer, "train_step")
    def train_step(original: Callable[..., Any], trainer: Any, _: Any) -> Any:
        step = next(done)
        if job.load_from and step == job.first_step:
            require_position(job, trainer.state.iteration)
        for wrapper in trainer.wrapped_models:
            wrapper.ddp_config.check_for_nan_in_grad = False  # a NaN is to be located, which a crash would prevent
        result = original(trainer, batches(trainer))
        if step == job.recipe.steps:
            raise data.Enough
        return result

    @wrap(MegatronTrainer, "save_checkpoint")
    def save(original: Callable[..., None], trainer: Any) -> None:
        original(trainer)
        if job.save_to and trainer.state.iteration == job.last_step:
            raise data.Enough
