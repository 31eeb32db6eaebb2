"""The auxiliary loss and the update of the routers' biases. Both are Megatron's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mcore_bridge.utils import split_cp_inputs
from megatron.core import parallel_state

from alignment.patches.megatron import aux_loss
from alignment.patches.registry import wrap
from alignment.spec.job import Job


class RouterPadding:
    """Keeps padding out of the routers' counts, as `megatron sft` does.

    mcore-bridge reads the padding off the attention mask, and this backend's mask is causal only.
    """

    def __init__(self, job: Job, chunks: Sequence[Any]) -> None:
        self.real: torch.Tensor | None = None  # of the microbatch at hand: `[rows, length]`, 0 on padding
        self._parallel = job.parallel
        if job.recipe.aux_loss_weight and job.use_accuracy_compatible:
            aux_loss.tokens_counted_once()
        for chunk in chunks if job.recipe.balances else ():
            for block in (chunk.decoder, *([chunk.mtp] if getattr(chunk, "mtp_process", False) else ())):
                wrap(block, "forward")(self._forward)

    def _forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.real is None or kwargs.get("packed_seq_params") is not None:
            return original(*args, **kwargs)
        padding, parallel = self.real == 0, self._parallel
        if parallel.cp > 1:
            padding = split_cp_inputs(padding, None, 1)
        if parallel.sp:
            padding = padding.chunk(parallel.tp, 1)[parallel_state.get_tensor_model_parallel_rank()]
        return original(*args, **kwargs | {"padding_mask": padding.contiguous()})
