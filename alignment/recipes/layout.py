"""A recipe's parallel layout, which both trainers spell alike."""

from __future__ import annotations

import math
from typing import NamedTuple

from alignment.errors import AlignError
from alignment.recipes.recipe import Recipe


class Layout(NamedTuple):
    tp: int
    pp: int
    cp: int
    ep: int
    sp: bool

    @classmethod
    def of(cls, recipe: Recipe) -> Layout:
        names = ("tensor_model", "pipeline_model", "context", "expert_model")
        tp, pp, cp, ep = (max(recipe.get(f"{name}_parallel_size", int), 1) for name in names)
        if recipe.stack == "paddle" and recipe.get("sep_parallel_size", int) > 1:
            raise AlignError(f"{recipe.path}: sep_parallel_size has no counterpart in ms-swift, and is not supported")
        return cls(tp, pp, cp, ep, recipe.get("sequence_parallel", bool) and tp > 1)

    @property
    def smallest_world(self) -> int:
        return self.pp * math.lcm(self.tp * self.cp, self.ep)

    def data_parallel(self, world_size: int) -> int:
        return world_size // (self.tp * self.pp * self.cp)

    def __str__(self) -> str:
        parts = [f"{name}{size}" for name, size in zip(self._fields[:4], self, strict=False) if size > 1]
        return "+".join(parts + ["sp"] * self.sp) or "data parallel only"
