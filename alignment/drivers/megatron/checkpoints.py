"""Saving and resuming as `megatron sft` does: ms-swift's own functions, and Megatron's distributed checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from swift.megatron import utils as swift_utils

from alignment.drivers.failures import done_by
from alignment.errors import AlignError
from alignment.spec.job import Job


@contextlib.contextmanager
def resuming(job: Job, args: Any, chunks: list[Any], optimizer: Any, scheduler: Any) -> Iterator[None]:
    """Around the steps."""
    state = chunks, optimizer, scheduler
    if job.load_from:
        args.mcore_model, args.finetune = str(job.load_from), False
        with done_by("ms-swift", "load the checkpoint that it saved"):
            require_position(job, swift_utils.load_mcore_checkpoint(args, *state))
    yield
    if job.save_to:
        with done_by("ms-swift", "save a checkpoint"):
            if swift_utils.should_disable_forward_pre_hook(args):  # the last step's weights are not gathered yet
                swift_utils.disable_forward_pre_hook(chunks)
            swift_utils.save_mcore_checkpoint(args, *state, iteration=job.last_step, output_dir=str(job.save_to))


def require_position(job: Job, iteration: int) -> None:
    """The batches are chosen by the step's number, so a wrong one would not show in any tensor."""
    if iteration != job.first_step - 1:
        raise AlignError(f"it saved after step {job.first_step - 1}, and would go on after step {iteration}")
