"""The auxiliary loss of transformers' and PaddleFormers' models, which have one interface for it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from alignment.patches.registry import wrap

_FUNCTION, _MASK = "load_balancing_loss_func", "attention_mask"


class AuxiliaryLoss:
    """Attention is causal only here, so the model gets no mask. Its loss function does, to leave the padding out."""

    def __init__(self, model: Any, weight: float) -> None:
        self.real: Any = None  # of the microbatch at hand: `[rows, length]`, 0 on padding
        self._weight = weight
        if weight:
            model.config.output_router_logits, model.config.router_aux_loss_coef = True, weight
            if hasattr(library := sys.modules[type(model).__module__], _FUNCTION):
                wrap(library, _FUNCTION)(self._without_padding)

    def _without_padding(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(**inspect.signature(original).bind(*args, **kwargs).arguments | {_MASK: self.real})

    def added_to(self, total: Any, labels: int, result: Any) -> Any:
        """The library adds its term to the mean over the labels, and `total` is their sum."""
        term = getattr(result, "aux_loss", None) if self._weight else None
        return total if term is None else total + term * (self._weight * labels)
