"""A lifted run's float32 data, such as images and targets from numpy. It is widened where a model or a loss gets it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from alignment.capture.adapter import Transform

# Both frameworks have these, and their targets are floats.
LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits")


def wide_data(widen: Transform, value: Any) -> Any:
    """A container with nothing to widen stays the same object, since a model may fill it."""
    if type(value) not in (tuple, list, dict):
        return widen(value)
    old = list(value.values() if type(value) is dict else value)
    new = [wide_data(widen, each) for each in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)


def with_wide_data(widen: Transform, loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The prediction stays as it is: float32 there is a cast that the lift missed."""
    return loss(*args[:1], *wide_data(widen, args[1:]), **wide_data(widen, kwargs))
