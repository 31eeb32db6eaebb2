"""Top-k inside a library's function, which no hook reaches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from alignment.patches.registry import wrap


def stable_topk(scores: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """`torch.topk`, but ties go to the lowest index. Its own choice among them depends on the row's length."""
    ranked = scores.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((ranked.values.narrow(dim, 0, k), ranked.indices.narrow(dim, 0, k)))


class _OtherTopK(TorchFunctionMode):
    def __init__(self, topk: Callable[..., Any]) -> None:
        super().__init__()
        self._topk = topk

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._topk if getattr(func, "__name__", "") == "topk" else func)(*args, **kwargs or {})


def replace_topk(owner: Any, function: str, topk: Callable[..., Any]) -> None:
    """Make `owner.function` call `topk` wherever it calls `torch.topk` or `Tensor.topk`."""

    @wrap(owner, function)
    def scoped(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _OtherTopK(topk):
            return original(*args, **kwargs)
