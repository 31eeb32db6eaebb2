"""Packed rows and context parallel without Transformer Engine. Sparse attention has both already."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from alignment.errors import AlignError
from alignment.patches.registry import patch, wrap
from alignment.spec.token_map import Document, Share


@patch
def by_document() -> None:
    """The local attention refuses packed rows and context parallel. Run it on each document, with all its keys."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    @wrap(DotProductAttention, "__init__")
    def init(original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        alone = copy.copy(config)
        alone.context_parallel_size = 1
        original(self, alone, *args, **kwargs)
        self.config = config

    @wrap(DotProductAttention, "forward")
    def forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        if (packed := kwargs.pop("packed_seq_params", None)) is None and self.config.context_parallel_size == 1:
            return original(self, *args, **kwargs)
        if self.attn_mask_type.name not in ("causal", "padding_causal") or kwargs.get("attention_bias") is not None:
            raise AlignError("without Transformer Engine, packed rows and context parallel need plain causal attention")
        query, key, value, mask = (*args, kwargs.get("attention_mask"))[:4]
        return attend(original, self, query, key, value, packed, mask)


def attend(
    dense: Callable[..., Any], module: Any, query: Any, key: Any, value: Any, packed: Any, mask: Any
) -> torch.Tensor:
    """The tensors are `[sequence, batch, heads, width]`. Packed ones have no batch axis."""
    if packed is not None:
        query, key, value = (each.unsqueeze(1) for each in (query, key, value))
    group = _context_group(module)
    sizes = [len(query) * group.size()] if packed is None else document_sizes(packed)
    documents = [Document(size, size) for size in sizes]
    contiguous = getattr(packed, "cp_partition_mode", None) == "contiguous"
    shares = [Share(rank, group.size(), contiguous).of(documents) for rank in range(group.size())]
    tokens = [torch.from_numpy(each).to(query.device) for each in shares]
    key, value = (whole_row(each, tokens, group) for each in (key, value))
    own, results, start = tokens[group.rank()], [], 0
    window, width = module.scale_mask_softmax.window_size, value.shape[-1] * query.shape[2]
    with (
        mock.patch.object(module.scale_mask_softmax, "window_size", None),  # it would replace the mask
        mock.patch.object(module, "hidden_size_per_partition", width),  # latent attention widens packed values
    ):
        for size in sizes:
            inside, keys = (own >= start) & (own < start + size), slice(start, start + size)
            if inside.any():
                hidden = hidden_keys(own[inside] - start, size, window)
                hidden = hidden if mask is None else hidden | mask[:, :, own]
                results.append(dense(module, query[inside], key[keys].contiguous(), value[keys].contiguous(), hidden))
            start += size
    return torch.cat(results) if packed is None else torch.cat(results).squeeze(1)


def document_sizes(packed: Any) -> list[int]:
    bounds = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
    return list(bounds.diff().tolist())


def _context_group(module: Any) -> Any:
    from megatron.core import parallel_state

    return getattr(module.pg_collection, "cp", None) or parallel_state.get_context_parallel_group()


def whole_row(part: torch.Tensor, tokens: list[torch.Tensor], group: Any) -> torch.Tensor:
    """From each rank's part, of which `tokens` are the indices. The backward pass sums the ranks' gradients."""
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    if group.size() == 1:
        return part
    return gather_from_sequence_parallel_region(part.contiguous(), group=group)[torch.cat(tokens).argsort()]


def hidden_keys(queries: torch.Tensor, size: int, window: tuple[int, int] | None) -> torch.Tensor:
    """`[1, 1, query, key]`, for queries at these positions of a document."""
    behind = queries[:, None] - torch.arange(size, device=queries.device)
    return ((behind < 0) | (behind > (window[0] if window and window[0] >= 0 else size)))[None, None]


@patch
def padding_free_kept() -> None:
    """ms-swift turns `padding_free` off under unfused attention, with only a warning."""
    from swift.megatron.model import utils

    if hasattr(utils, "_check_padding_free"):
        wrap(utils, "_check_padding_free")(lambda *args, **kwargs: None)


def watch_padding_free() -> None:
    """In a user's own command, ms-swift's decision stands. The dump then says so."""
    from swift.megatron.model import utils

    def check(original: Callable[..., None], args: Any, *others: Any, **kwargs: Any) -> None:
        asked = args.padding_free
        original(args, *others, **kwargs)
        if asked and not args.padding_free:
            turned_off_by_swift()

    if hasattr(utils, "_check_padding_free"):
        wrap(utils, "_check_padding_free")(check)


@patch
def turned_off_by_swift() -> None:
    """Lists in the dump that `watch_padding_free` has seen it happen."""
