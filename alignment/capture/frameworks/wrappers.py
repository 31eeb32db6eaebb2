"""The modules that trainers put around a model."""

from __future__ import annotations

from typing import Any


def without_adapters(model: Any) -> Any:
    """The model inside the wrappers of PEFT, or of PaddleFormers' package of that name."""
    while "peft" in type(model).__module__.split(".") and len(children := list(model.children())) == 1:
        model = children[0]
    return model
