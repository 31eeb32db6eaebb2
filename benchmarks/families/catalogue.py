"""The differences that have been traced. The sweep states a cause only when its patch makes the run pass."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PATCHES = Path(__file__).with_name("patches")


@dataclass(frozen=True)
class Model:
    type: str
    keys: dict[str, Any] = field(default_factory=dict)  # overrides of its miniature's config
    fix: str | None = None  # a file in patches/, for the Paddle side

    @property
    def label(self) -> str:
        return ", ".join([f"`{self.type}`", *(f"`{key}: {value}`" for key, value in self.keys.items())])

    @property
    def patch(self) -> Path | None:
        return PATCHES / f"{self.fix}.py" if self.fix else None

    @property
    def cause(self) -> str:
        return ast.get_docstring(ast.parse(self.patch.read_text())) or "" if self.patch else ""


TRACED = (
    Model("gemma3_text", fix="local_rope_base"),
    Model("gpt_oss", {"max_position_embeddings": 128}, fix="yarn_factor_as_given"),
    Model("qwen3_next", fix="causal_mask"),
)


def models_of(model_type: str) -> list[Model]:
    """Its plain miniature, and each variant that shows a traced difference."""
    traced = [model for model in TRACED if model.type == model_type]
    return traced if any(not model.keys for model in traced) else [Model(model_type), *traced]
