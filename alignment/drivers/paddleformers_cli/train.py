"""Running `paddleformers-cli train` in this process. align changes only its batches and when it stops."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddleformers  # noqa: F401  (it looks for PaddleFleet at import, and must not find a stand-in)

from alignment.drivers.failures import done_by
from alignment.drivers.paddle import runtime
from alignment.drivers.paddleformers_cli.changes import adapt
from alignment.drivers.progress import Ready
from alignment.drivers.recipes import data
from alignment.drivers.recipes.copy import Copy, defaults_of
from alignment.patches import paddleformers_cli as patches
from alignment.patches.emulated_amp import adamw_on_master_weights, emulate_amp
from alignment.patches.no_fleet import stand_in_for_what_is_absent
from alignment.patches.registry import wrap
from alignment.spec.drawn import Row
from alignment.spec.job import Job

stand_in_for_what_is_absent()

from paddleformers.cli.hparams import parser  # noqa: E402
from paddleformers.cli.train.sft.sft_trainer import SFTTrainer  # noqa: E402
from paddleformers.cli.train.tuner import run_tuner  # noqa: E402
from paddleformers.datasets.SFTDataset import Sequence  # noqa: E402

_LENGTHS = "align_lengths"


def train(job: Job, ready: Ready) -> dict[str, Any]:
    facts = runtime.prepare(job)
    if facts.get("emulated"):
        emulate_amp()
        adamw_on_master_weights()
    copy = Copy(job.options, defaults_of(*parser._TRAIN_ARGS) | {"custom_register_path": None})
    copy.require_known_keys("PaddleFormers", job.recipe_file)
    adapt(copy, job)
    copy.write(Path(job.out).parent)
    mtp = any(int(copy.get(key) or 0) for key in ("num_nextn_predict_layers", "mtp_num_layers"))
    patches.install(copy.note, cpu=job.device == "cpu", lifted=job.lift, mtp=mtp)
    if job.draw_to:
        wrap(SFTTrainer, "train")(lambda _, trainer, **options: _draw(job, trainer))
    else:
        _train_on_shared_batches(job, ready)
    with done_by("PaddleFormers", "run this recipe"), contextlib.suppress(data.Enough):
        run_tuner(dict(copy.keys))
    return facts | {"optimizer": "paddle", "changes": copy.changes}


def _draw(job: Job, trainer: Any) -> None:
    scheduler = trainer.create_scheduler(all_steps := int(trainer.args.max_steps))

    def rate_after(steps: int) -> Any:
        scheduler.last_epoch = steps
        return scheduler.get_lr()

    data.draw(job, _own(trainer), all_steps, rate_after)


def _own(trainer: Any) -> Iterator[Row]:
    collate = trainer.data_collator

    def with_lengths(rows: list[list[Sequence]]) -> dict[str, Any]:
        return collate(rows) | {_LENGTHS: np.array([sum(len(each.token_ids) for each in row) for row in rows])}

    trainer.data_collator = with_lengths
    loader, decode, any_batch = trainer.get_train_dataloader(), trainer.tokenizer.decode, True
    while any_batch:  # one epoch after another
        any_batch = False
        for batch in loader:
            any_batch = True
            fields = (batch[name].tolist() for name in ("input_ids", "labels", "position_ids", _LENGTHS))
            yield from [
                Row(ids[:size], labels[:size], positions[:size], data.pieces(ids[:size], decode), ids[size:])
                for ids, labels, positions, size in zip(*fields, strict=True)
            ]


def _train_on_shared_batches(job: Job, ready: Ready) -> None:
    done = itertools.count(1)

    @functools.cache
    def batches(trainer: Any) -> Iterator[dict[str, paddle.Tensor]]:
        for batch in data.shared(job):
            fields = zip(batch.input_ids.tolist(), batch.position_ids.tolist(), batch.labels.tolist(), strict=True)
            collated = trainer.data_collator([[Sequence(*each, num_examples=1)] for each in fields], max_seq_len=None)
            yield {name: paddle.to_tensor(value) for name, value in collated.items()}

    @wrap(SFTTrainer, "__init__")
    def loaded(original: Callable[..., None], trainer: Any, *, model: paddle.nn.Layer, **options: Any) -> None:
        ready(model)
        original(trainer, model=model, **options)

    @wrap(SFTTrainer, "training_step")
    def microbatch(original: Callable[..., Any], trainer: Any, model: Any, _: Any, **options: Any) -> Any:
        return original(trainer, model, next(batches(trainer)), **options)

    wrap(SFTTrainer, "_check_loss_valid")(lambda *_: None)  # a NaN is to be located, which a crash would prevent

    @wrap(SFTTrainer, "_maybe_log_save_evaluate")
    def after_step(*_: Any, **options: Any) -> None:
        if next(done) == job.recipe.steps:
            raise data.Enough
