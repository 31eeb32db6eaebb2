"""Taps for any model: its modules' inputs and outputs and its parameters, under the names that a map gives them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from alignment.attach.subject import Parameters, Subject
from alignment.errors import AlignError
from alignment.pairing.name_maps import NameMap
from alignment.pairing.sites import Layout, Site

if TYPE_CHECKING:
    from alignment.attach.session import Session

Select = Callable[..., np.ndarray]  # takes an array and, as `axis`, the axis along which it is fused
_STACKED = ".*."


def _whole(array: np.ndarray, axis: int) -> np.ndarray:
    return array


def _part(widths: tuple[int, ...], group: int | None, index: int, array: np.ndarray, axis: int) -> np.ndarray:
    """The axis is runs of `group` channels, or one run. Each has its parts side by side, in these proportions."""
    before, size, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    if size % (group or sum(widths)):
        raise AlignError(f"a name map splits an axis of {size} channels, which {group or sum(widths)} does not divide")
    runs, start = array.reshape(*before, size // (group or size), sum(widths), -1), sum(widths[:index])
    return runs[..., start : start + widths[index], :].reshape(*before, -1, *after)


def _of_parameter(expert: int | None, transposed: bool, part: Select, array: np.ndarray) -> np.ndarray:
    array = array if expert is None else array[expert]
    return part(array.T if transposed and array.ndim == 2 else array, axis=0)


def _of_activation(swapped: bool, part: Select, array: np.ndarray) -> np.ndarray:
    return part(array.swapaxes(0, 1) if swapped else array, axis=array.ndim - 1)


def _count(config: Any, *names: str) -> int:
    for name in names:
        if count := getattr(config, name, None):
            return count
    raise AlignError(f"fused_by_group needs {names[0]} in the model's config")


class MappedTaps:
    def __init__(self, subject: Subject, names: NameMap, session: Session) -> None:
        self._subject, self._map, self._session = subject, names, session
        self._modules = {native: module for native, module in subject.modules() if native}
        self._renames, self._renumbered = names.renames_for(self._modules), subject.renumbered()
        self._natives: dict[tuple[str, str], str] = {}

    def attach(self) -> Parameters:
        for native, module in self._modules.items():
            name = self._logical(native)
            self._subject.hook(
                module, self._tap("input", native, self._map.inputs), self._tap("output", native, self._map.outputs)
            )
            for attribute in ("eps", "variance_epsilon", "_epsilon"):
                if isinstance(eps := getattr(module, attribute, None), float):
                    self._session.settings[name] = {"eps": eps}
        if self._map.inputs is not None or self._map.outputs is not None:
            self._session.note("activations were recorded only at the modules that the name map lists")
        return [(tensor, list(self._sites(native, tensor))) for native, tensor in self._subject.tensors()]

    def _logical(self, native: str) -> str:
        name = self._renumbered.get(native, native)
        for pattern, replacement in self._renames:
            name = re.sub(pattern, replacement, name)
        return name

    def _claim(self, kind: str, name: str, native: str) -> str:
        if (other := self._natives.setdefault((kind, name), native)) != native:
            raise AlignError(f"the name map gives both {other} and {native} the name {name}")
        return name

    def _parts(self, name: str) -> dict[str, Select]:
        steps = name.split(".")
        for at, step in enumerate(steps):
            if parts := self._map.fused.get(step):
                widths, group = (1,) * len(parts), None
            elif parts := self._map.fused_by_group.get(step):
                widths, group = self._query_group()
            else:
                continue
            return {
                ".".join([*steps[:at], part, *steps[at + 1 :]]): functools.partial(_part, widths, group, index)
                for index, part in enumerate(parts)
            }
        return {name: _whole}

    def _query_group(self) -> tuple[tuple[int, ...], int | None]:
        """The query, key and value heads that go with one key head, and their channels."""
        config = getattr(self._subject.model, "config", None)
        heads = _count(config, "num_attention_heads")
        queries = heads // _count(config, "num_key_value_heads", "num_query_groups", "num_attention_heads")
        width = getattr(config, "head_dim", None) or getattr(config, "kv_channels", None)
        return (queries, 1, 1), (queries + 2) * (width or _count(config, "hidden_size") // heads)

    def _sites(self, native: str, tensor: Any) -> Iterator[Site]:
        name, pattern = self._logical(native), self._map.transposed
        transposed = self._subject.is_transposed(native) or (pattern is not None and bool(re.search(pattern, name)))
        experts: dict[str, int | None] = {name: None}
        if _STACKED in name:
            if tensor.ndim != 3:
                raise AlignError(f"the name map takes {native} for stacked matrices, but it has {tensor.ndim} axes")
            first = self._subject.first_expert(native, tensor.shape[0])
            experts = {name.replace(_STACKED, f".{first + each}."): each for each in range(tensor.shape[0])}
        for whole, expert in experts.items():
            for each, part in self._parts(whole).items():
                select = functools.partial(_of_parameter, expert, transposed, part)
                yield Site(self._claim("weight", each, native), native, Layout(select))

    def _tap(self, kind: str, native: str, listed: str | None) -> Callable[[Any], Any] | None:
        name = self._logical(native)
        parts = self._parts(name) if kind == "output" else {name: _whole}
        parts = {each: part for each, part in parts.items() if listed is None or re.search(listed, each)}
        if not parts:
            return None
        for each in parts:
            self._claim(kind, each, native)

        def tap(tensor: Any) -> Any:
            suffix, sequence = self._session.call_suffix(kind, native), tensor.ndim > 2
            swapped, axes = sequence and bool(self._map.sequence_first), (1,) if sequence and self._session.rows else ()
            layouts = (
                Layout(functools.partial(_of_activation, swapped, part), sequence_axes=axes) for part in parts.values()
            )
            sites = (Site(each + suffix, native, layout) for each, layout in zip(parts, layouts, strict=True))
            return self._session.recorder.tap(kind, tensor, *sites)

        return tap
