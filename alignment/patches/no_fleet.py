"""Importing PaddleFormers' plain models where PaddleFleet is not installed. No stand-in here computes anything."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

from alignment.patches.registry import patch


def _provide(name: str, **members: Any) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))


@patch
def stand_in_for_fleet_ops() -> None:
    """The MoE code asks `paddlefleet_ops` at import whether DeepEP is there."""
    _provide("paddlefleet_ops", is_deep_ep_available=lambda: False)


@patch
def stand_in_for_provider() -> None:
    """GLM-4.5's module derives a class, which only its Fleet model uses, from one that needs PaddleFleet."""
    provider = type("GPTModelProvider", (), {"transform_rules": {}})
    _provide("paddleformers.transformers.gpt_provider", GPTModelProvider=provider)


def stand_in_for_what_is_absent() -> None:
    for package, stand_in in (("paddlefleet_ops", stand_in_for_fleet_ops), ("paddlefleet", stand_in_for_provider)):
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            stand_in()
