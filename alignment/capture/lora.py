"""LoRA's matrices under one set of names: `MODULE.lora_A.weight`, `[rank, in]`, and `MODULE.lora_B.weight`.

MODULE is the checkpoint's name of the linear. The parts of a fused linear share one A, which is named after the first.
Stacked experts have an A and a B each.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from alignment.capture.stack import Stack
from alignment.dump.model import Shape
from alignment.pairing.naming import Naming
from alignment.pairing.sites import Site, Split

_NATIVE = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(\.default\.weight)?")  # PaddleFormers' and PEFT's
_LOGICAL = re.compile(r"(?P<module>.+)(?P<leaf>\.lora_[AB]\.weight)")


class Factor(NamedTuple):
    letter: str
    base: str  # the native name of the weight that it adapts
    experts: int  # that are stacked in that weight; 0 for one matrix


def factor_of(stack: Stack, native: str) -> Factor | None:
    if not (stack.is_library and (found := _NATIVE.fullmatch(native))):
        return None
    wrapper = stack.modules[found["module"]]
    leaf, experts = getattr(wrapper, "parameter_name", "weight"), getattr(wrapper, "num_experts", 1)
    return Factor(found["factor"], f"{found['module']}.{leaf}", experts if experts > 1 else 0)


def is_adapter(name: str) -> bool:
    return bool(_LOGICAL.fullmatch(name))


def in_module(site: Site, rename: Callable[[str], str]) -> Site:
    """The site of an adapter whose module has another name in the checkpoint."""
    found = _LOGICAL.fullmatch(site.name)
    return replace(site, name=rename(found["module"]) + found["leaf"]) if found else site


def adapter_sites(
    naming: Naming, factor: Factor, base: str, native: str, shape: Shape, *, transposed: bool, shard: Split | None
) -> Iterator[Site]:
    """`base` is the logical name of the adapted weight."""
    name = f"{base.removesuffix('.weight')}.lora_{factor.letter}.weight"
    if factor.letter == "A":
        name = next(iter(naming.parts(name)))
    if not factor.experts:
        return naming.sites(name, native, shape, transposed=transposed, shard=shard)
    stacked = functools.partial(_by_expert, factor)
    whole = stacked(np.empty(shape, bool)).shape
    return _after(stacked, naming.sites(name, native, whole, transposed=False, shard=None))


def _by_expert(factor: Factor, array: np.ndarray) -> np.ndarray:
    """PEFT keeps all experts' A as `[expert x rank, in]`, and their B as `[out, rank x expert]`."""
    if factor.letter == "A":
        return array.reshape(factor.experts, -1, array.shape[1])
    return array.reshape(len(array), -1, factor.experts).transpose(2, 0, 1)


def _after(first: Callable[[np.ndarray], np.ndarray], sites: Iterable[Site]) -> Iterator[Site]:
    def select(site: Site, array: np.ndarray) -> np.ndarray:
        return site.layout.select(first(array))

    return (replace(site, layout=replace(site.layout, select=functools.partial(select, site))) for site in sites)
