"""The tensors that a config needs, by the reference model's description of it or else by transformers'."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from alignment.case.library import Transformers
from alignment.dump.model import Shape
from alignment.errors import AlignError
from alignment.reference.architecture import Architecture
from alignment.spec.model import SPELLINGS, ModelConfig

_SAME_STRUCTURE = {"kimi_k2": "deepseek_v3"}


@dataclass(frozen=True)
class Expected:
    model: ModelConfig  # with the keys that the config leaves to transformers' defaults
    shapes: dict[str, Shape]
    layer_types: list[str] | None = None  # as transformers settles them


def expected_of(config: dict[str, Any], where: object) -> Expected:
    given = ModelConfig(config, where)
    built_as = config | {"model_type": _SAME_STRUCTURE.get(given.model_type, given.model_type)}
    with contextlib.suppress(AlignError):
        return Expected(given, Architecture(built_as, where).tensors())
    answer = Transformers(where).ask("describe", given.model_type, built_as)
    spelt = {key for fact, keys in SPELLINGS.items() if given.key(fact) for key in keys}
    defaults = ModelConfig(answer["config"], where).text
    absent = {key: value for key, value in defaults.items() if given.text.get(key) is None and key not in spelt}
    shapes = {name: tuple(shape) for name, shape in answer["shapes"].items()}
    return Expected(ModelConfig(given.with_keys(absent), where), shapes, defaults.get("layer_types"))
