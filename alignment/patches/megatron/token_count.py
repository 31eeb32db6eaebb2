"""Dividing a step's gradients by its number of tokens, which a fork's accuracy mode leaves to the trainer."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

from alignment.patches.registry import patch

SWITCH = "USE_ACCURACY_COMPATIBLE"
Finalize = Callable[..., None]  # Megatron's `finalize_model_grads`
_TRIAL_COUNT = 1009


def factor_applied(finalize: Finalize, chunks: Sequence[Any], *args: Any, **kwargs: Any) -> float:
    """Call `finalize`, and return what it multiplied the gradients by."""
    with mock.patch.object(chunks[0], "scale_gradients", wraps=chunks[0].scale_gradients) as scale:
        finalize(chunks, *args, **kwargs)
    return math.prod(float(value) for call in scale.call_args_list for value in (*call.args, *call.kwargs.values()))


def completed(finalize: Finalize, chunks: Sequence[Any], count: Callable[[], int]) -> Finalize:
    """`finalize`, or one that also divides by the step's `count()` of tokens. Call this while the gradients are zero.

    Only a library that divides with its accuracy mode off, and not with it on, is helped. Any other failure to divide
    is a fault, and has to show.
    """

    def trial(tokens: int) -> float:
        return factor_applied(finalize, chunks, torch.tensor(tokens, device=torch.cuda.current_device()))

    if os.environ.get(SWITCH) != "1" or (factor := trial(_TRIAL_COUNT)) != trial(1):
        return finalize
    with mock.patch.dict(os.environ, {SWITCH: "0"}):
        if trial(_TRIAL_COUNT) == trial(1):
            return finalize
    divided_by_the_loop()

    def divide(model: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        finalize(model, *args, **kwargs)
        for chunk in model:
            chunk.scale_gradients(1 / (factor * max(count(), 1)))

    return divide


@patch
def divided_by_the_loop() -> None:
    """Lists in the dump that `completed` has stepped in."""
