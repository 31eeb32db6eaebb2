"""A model's parameters under the names that the dump gives them: first by the name map, and then by value."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from alignment.capture.lora import adapter_sites, factor_of, in_module, is_adapter
from alignment.capture.recorder import Recorder
from alignment.capture.resume import Resume
from alignment.capture.stack import Stack
from alignment.dump.dtypes import decode
from alignment.errors import AlignError
from alignment.pairing.name_maps import map_for
from alignment.pairing.naming import Naming
from alignment.pairing.pairer import Held, Pairer, Placed
from alignment.pairing.renaming import BY_NAME_MAP
from alignment.pairing.sites import Site

# PEFT moves a linear's weight one level down, and names each adapter.
_ADAPTER_LEVELS = re.compile(r"\.base_layer(?=\.)|(?<=\.lora_[AB])\.default(?=\.)")


@dataclass(frozen=True)
class Parameter:
    tensor: Any
    sites: list[Site]
    is_buffer: bool
    paired: str
    oriented: bool


class Names:
    """The logical names of one model's modules and parameters, as far as names alone can say."""

    def __init__(self, stack: Stack, chosen: tuple[str, ...]) -> None:
        self.stack, self._renumbered = stack, stack.renumbered()
        self.naming = Naming(map_for(stack.name_map, chosen), stack.modules, stack.config)
        self._unaided = Naming(map_for(stack.name_map, ()), stack.modules, stack.config) if chosen else self.naming

    def logical(self, native: str) -> str:
        return self.naming.logical(self._renumbered.get(native, native))

    def held(self, native: str, tensor: Any, *, by_value: bool) -> Held:
        stack, shape, stored = self.stack, tuple(tensor.shape), self.stack.is_transposed(native)
        numbered = self._renumbered.get(native, native)
        factor = factor_of(stack, native)
        if factor:  # it is named after the weight that it adapts
            module = native.rpartition(".lora_")[0]
            numbered = self._renumbered.get(module, module) + factor.base.removeprefix(module)
        numbered = _ADAPTER_LEVELS.sub("", numbered) if stack.is_library else numbered
        name, unaided = self.naming.logical(numbered), self._unaided.logical(numbered)
        transposed = bool(stored) or self.naming.is_transposed(name)
        first = stack.first_expert(native, shape[0]) if len(shape) == 3 else 0
        shard = stack.shard(native, tensor)
        if factor:
            sites = list(adapter_sites(self.naming, factor, name, native, shape, transposed=transposed, shard=shard))
        else:
            sites = list(self.naming.sites(name, native, shape, transposed=transposed, shard=shard, first_expert=first))
        by_user = list(self.naming.parts(name)) != list(self._unaided.parts(unaided))
        by_user |= self.naming.is_transposed(name) != self._unaided.is_transposed(unaided)
        read = functools.partial(_values, stack, stack.whole(tensor) if by_value else tensor)
        return Held(native, stack.adapter.dtype(tensor), shape, read, sites, by_user, stored is not None)


def _values(stack: Stack, tensor: Any) -> np.ndarray:
    return decode(*stack.adapter.export(tensor))


def _tensors(stack: Stack) -> Iterator[tuple[str, Any, bool]]:
    """Every parameter, and the buffers that routers keep their biases in."""
    model, statistics = stack.model, stack.statistics()
    yield from ((native, tensor, False) for native, tensor in model.named_parameters() if native not in statistics)
    for native, buffer in model.named_buffers():
        if native.endswith("_bias") and buffer.ndim == 1 and buffer.is_floating_point():
            yield native, buffer, True


def find_parameters(names: Names, recorder: Recorder, resume: Resume) -> list[Parameter]:
    return placed_parameters(names, recorder.pairers, resume.as_first_found)


def placed_parameters(
    names: Names, pairers: Sequence[Pairer], as_found: Callable[[list[Held]], list[Held]] = list
) -> list[Parameter]:
    found = list(_tensors(names.stack))
    held = as_found([names.held(native, tensor, by_value=bool(pairers)) for native, tensor, _ in found])
    natives: dict[str, str] = {}
    for each in held:
        for site in each.sites:
            if (other := natives.setdefault(site.name, each.native)) != each.native:
                raise AlignError(f"the name map gives both {other} and {each.native} the name {site.name}")
    hows = [BY_NAME_MAP if each.fixed else "by name" for each in held]
    for pairer in pairers:
        placed = _in_checkpoint(pairer, held) if pairer.of_checkpoint else pairer.place(held)
        held = [replace(each, sites=new.sites) for each, new in zip(held, placed, strict=True)]
        hows = [how if new.how == "by name" else new.how for how, new in zip(hows, placed, strict=True)]
    return [
        Parameter(tensor, list(each.sites), is_buffer, how, each.oriented)
        for (_, tensor, is_buffer), each, how in zip(found, held, hows, strict=True)
    ]


def _in_checkpoint(pairer: Pairer, held: Sequence[Held]) -> list[Placed]:
    """A checkpoint has no adapters, so they follow their modules, and are never taken for a tensor of like shape."""
    adapters = [any(is_adapter(site.name) for site in each.sites) for each in held]
    others = iter(pairer.place([each for each, adapter in zip(held, adapters, strict=True) if not adapter]))
    return [
        Placed([in_module(site, pairer.name) for site in each.sites], "by name") if adapter else next(others)
        for each, adapter in zip(held, adapters, strict=True)
    ]
