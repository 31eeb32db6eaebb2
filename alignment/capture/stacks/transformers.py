"""Hugging Face transformers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from alignment.capture.adapter import Call
from alignment.capture.frameworks.torch_stack import TorchStack
from alignment.capture.roles.choices import observe_positions
from alignment.capture.taps import Taps

if TYPE_CHECKING:
    from alignment.capture.session import Session

_BORROWED = "prev_topk_indices"


class TransformersStack(TorchStack):
    name_map = "huggingface"

    def attach(self, session: Session, taps: Taps) -> None:
        """Sparse attention uses the choice of its own indexer, or is handed an earlier layer's."""
        for native, attention in taps.modules.items():
            if hasattr(attention, "indexer"):
                used = functools.partial(observe_positions, taps, name=taps.names.logical(native), native=native)
                if attention.indexer is None:
                    self.adapter.hook(attention, functools.partial(_borrow, used), None)
                else:
                    self.adapter.hook(attention.indexer, None, functools.partial(_choose, used))


def _borrow(used: Any, call: Call) -> Call:
    args, kwargs = call
    return call if kwargs.get(_BORROWED) is None else (args, kwargs | {_BORROWED: used(kwargs[_BORROWED])})


def _choose(used: Any, result: Any) -> Any:
    is_choice = isinstance(result, torch.Tensor) and result.ndim == 3 and not result.is_floating_point()
    return used(result) if is_choice else result


STACK = TransformersStack
