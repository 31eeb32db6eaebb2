"""What a model's own names say about its tensors, once a name map has been applied to them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from alignment.dump.model import Shape
from alignment.errors import AlignError
from alignment.pairing.name_maps import NameMap
from alignment.pairing.sites import Layout, Site, Split

Part = Callable[..., np.ndarray]  # takes an array and, as `axis`, the axis along which it is fused
_STACKED = ".*."


def whole(array: np.ndarray, axis: int) -> np.ndarray:
    return array


def _part(widths: tuple[int, ...], group: int | None, index: int, array: np.ndarray, axis: int) -> np.ndarray:
    """The axis is runs of `group` channels, or one run. Each has its parts side by side, in these proportions."""
    before, size, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    if size % (group or sum(widths)):
        raise AlignError(f"a name map splits an axis of {size} channels, which {group or sum(widths)} does not divide")
    runs, start = array.reshape(*before, size // (group or size), sum(widths), -1), sum(widths[:index])
    return runs[..., start : start + widths[index], :].reshape(*before, -1, *after)


def _of_parameter(expert: int | None, transposed: bool, part: Part, array: np.ndarray) -> np.ndarray:
    array = array if expert is None else array[expert]
    return part(array.T if transposed and array.ndim == 2 else array, axis=0)


def _count(config: Any, *names: str) -> int:
    for name in names:
        if count := getattr(config, name, None):
            return count
    raise AlignError(f"fused_by_group needs {names[0]} in the model's config")


class Naming:
    def __init__(self, names: NameMap, modules: Collection[str], config: Any) -> None:
        """`modules` are the model's own names for them. `config` has its head counts as attributes."""
        self.map, self._config = names, config
        self._renames = [(re.compile(pattern), new) for pattern, new in names.renames_for(modules)]

    def logical(self, native: str) -> str:
        for pattern, replacement in self._renames:
            native = pattern.sub(replacement, native)
        return native

    def is_transposed(self, name: str) -> bool:
        return self.map.transposed is not None and bool(re.search(self.map.transposed, name))

    def parts(self, name: str) -> dict[str, Part]:
        """The names that a module or a parameter stands for. A fused linear has several."""
        steps = name.split(".")
        for at, step in enumerate(steps):
            if parts := self.map.fused.get(step):
                widths, group = (1,) * len(parts), None
            elif parts := self.map.fused_by_group.get(step):
                widths, group = self._query_group()
            else:
                continue
            return {
                ".".join([*steps[:at], part, *steps[at + 1 :]]): functools.partial(_part, widths, group, index)
                for index, part in enumerate(parts)
            }
        return {name: whole}

    def sites(
        self, name: str, native: str, shape: Shape, *, transposed: bool, shard: Split | None, first_expert: int = 0
    ) -> Iterator[Site]:
        """A parameter's sites. `shard` is this rank's share of it, along an axis of the tensor as it is stored."""
        experts: dict[str, int | None] = {name: None}
        if _STACKED in name:
            if len(shape) != 3:
                raise AlignError(
                    f"the name map says that {native} is a stack of matrices, but it has {len(shape)} axes"
                )
            experts = {name.replace(_STACKED, f".{first_expert + each}."): each for each in range(shape[0])}
        if shard and transposed and len(shape) == 2:
            shard = shard._replace(axis=1 - shard.axis)
        for unstacked, expert in experts.items():
            for each, part in self.parts(unstacked).items():
                select = functools.partial(_of_parameter, expert, transposed, part)
                yield Site(each, native, Layout(select, (shard,) if shard else ()))

    def _query_group(self) -> tuple[tuple[int, ...], int | None]:
        """The query, key and value heads that go with one key head, and their channels."""
        config = self._config
        heads = _count(config, "num_attention_heads")
        queries = heads // _count(config, "num_key_value_heads", "num_query_groups", "num_attention_heads")
        width = getattr(config, "head_dim", None) or getattr(config, "kv_channels", None)
        return (queries, 1, 1), (queries + 2) * (width or _count(config, "hidden_size") // heads)
