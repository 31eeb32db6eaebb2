"""A patch for `use_accuracy_compatible` that only a run with the auxiliary loss needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from alignment.patches.registry import patch, wrap


@patch
def tokens_counted_once() -> None:
    """With a padding mask, a rank reads its own number of tokens from a tensor that was just summed in place.

    The auxiliary loss is then too large by the number of ranks that share a row. Give each rank its even share.
    """
    from megatron.core.transformer.moe import router

    @wrap(router, "get_tokens_per_expert_and_token_count")
    def count(original: Callable[..., Any], routing_map: Any, reduce_group: Any, **kwargs: Any) -> Any:
        by_expert, _, total = original(routing_map, reduce_group, **kwargs)
        return by_expert, total / reduce_group.size(), total
