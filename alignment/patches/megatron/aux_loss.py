"""A patch for `use_accuracy_compatible` that only a run with the auxiliary loss needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from alignment.patches.registry import patch, wrap


@patch
def same_weight_on_each_rank() -> None:
    """Ranks that share a row each weigh their part of the loss by their own number of real tokens.

    Padding lies at the end of a row, so the loss depends on the layout. Give each rank the mean of those numbers.
    """
    from megatron.core.transformer.moe.router import TopKRouter

    @wrap(TopKRouter, "attach_and_log_load_balancing_loss")
    def attach(original: Callable[..., Any], router: Any, *args: Any, **kwargs: Any) -> Any:
        own, group = kwargs.get("valid_token_count"), router.tp_cp_group
        if isinstance(own, torch.Tensor) and group.size() > 1:
            torch.distributed.all_reduce(total := own.clone(), group=group)
            kwargs["valid_token_count"] = total / group.size()
        return original(router, *args, **kwargs)
