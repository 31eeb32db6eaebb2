"""Megatron's optimizers insist that `tensor.type()` is `torch.cuda.FloatTensor`. They alone are told that it is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from alignment.patches.registry import patch

_substitutions: dict[str, str] = {}


@patch
def _answer_optimizers() -> None:
    original: Callable[..., Any] = torch.Tensor.type

    def tensor_type(*args: Any, **kwargs: Any) -> Any:
        answer = original(*args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(answer, str) and caller.startswith("megatron.core.optimizer"):
            for old, new in _substitutions.items():
                answer = answer.replace(old, new)
        return answer

    torch.Tensor.type = tensor_type


@patch
def cpu_as_cuda() -> None:
    """Without a GPU."""
    _answer_optimizers()
    _substitutions["torch."] = "torch.cuda."


@patch
def float64_as_float32() -> None:
    """Under the lift."""
    _answer_optimizers()
    _substitutions["DoubleTensor"] = "FloatTensor"
