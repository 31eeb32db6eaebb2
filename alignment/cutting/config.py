"""The config.json of a cut. A cut that some stack would build differently is refused."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from alignment.cutting.layer_rules import FIRST_MOE_LAYER, layer_keys
from alignment.errors import AlignError
from alignment.spec.indexers import FREQUENCY, PATTERN, TYPES, listed_owners, sharing_keys, spell
from alignment.spec.model import MTP_MODULE, OTHER_TOWER, SPELLINGS, ModelConfig

EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.|$)")
_NUMBERED = re.compile(r"(.*?)\.(\d+)(?=\.|$)")


def numbered(name: str) -> tuple[str, int] | None:
    """The list of modules that a tensor or module is in, such as `model.layers`, and its place there."""
    match = _NUMBERED.match(name)
    return (match[1], int(match[2])) if match else None


def decoder_stack(names: Iterable[str], layers: int, where: object) -> str:
    """The name of the list of the decoder's layers."""
    lists = {place[0] for name in names if (place := numbered(name)) and place[1] >= layers - 1}
    found = sorted(name for name in lists if not OTHER_TOWER.search(name) and not MTP_MODULE.search(f"{name}."))
    if len(found) != 1:
        held = f"several: {', '.join(found)}" if found else "none"
        raise AlignError(f"{where}: a cut needs one list of the config's {layers} layers, and the tensors have {held}")
    return found[0]


@dataclass(frozen=True)
class Cut:
    """What to keep, by the source's numbers, in rising order."""

    layers: list[int]
    mtp: list[int]
    experts: list[int] | None  # None keeps all
    stack: str  # what the names of a layer's tensors start with, before its number

    def rename(self, name: str) -> str | None:
        """The name of a tensor or module in the cut; None if it is left out."""
        if (place := numbered(name)) and place[0] == self.stack:
            if place[1] not in (kept := self.layers + self.mtp):
                return None
            name = _NUMBERED.sub(lambda _: f"{self.stack}.{kept.index(place[1])}", name, count=1)
        if self.experts is not None and (match := EXPERT.search(name)) and not OTHER_TOWER.search(name):
            if int(match[0]) not in self.experts:
                return None
            name = f"{name[: match.start()]}{self.experts.index(int(match[0]))}{name[match.end() :]}"
        return name


def changed_keys(model: ModelConfig, cut: Cut, notes: list[str]) -> dict[str, Any]:
    """The keys of the decoder's config that the cut changes, with their new values."""
    keys = layer_keys(model, cut.layers, cut.mtp)
    _check_mtp_block(model, cut)
    if model.has_indexer:
        keys |= _indexers(model, cut, notes)
    if cut.experts is not None:
        keys |= _experts(model, cut.experts, notes)
    return {key: value for key, value in keys.items() if value != model.text.get(key)}


def quantization_keys(config: dict[str, Any], cut: Cut) -> dict[str, Any]:
    if not isinstance(quantization := config.get("quantization_config"), dict):
        return {}
    return {"quantization_config": {key: _rename_modules(value, cut) for key, value in quantization.items()}}


def _rename_modules(value: Any, cut: Cut) -> Any:
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return [new for name in value if (new := cut.rename(name))]
    return value


def _check_mtp_block(model: ModelConfig, cut: Cut) -> None:
    first = max(model.size(key, 0) for key in FIRST_MOE_LAYER)
    if cut.mtp and model.experts and cut.layers[-1] < first < cut.mtp[0]:
        raise AlignError(
            "Megatron builds the MTP layer like the last layer, so an MoE layer must stay:"
            f" add layer {first} or a later one"
        )


def _indexers(model: ModelConfig, cut: Cut, notes: list[str]) -> dict[str, Any]:
    owners = listed_owners(model)
    if all(owners) and not model.text.keys() & {FREQUENCY, TYPES, PATTERN}:  # the model knows no sharing
        return {}
    kept = [owners[layer] for layer in cut.layers]
    lender = {layer: max((n for n in range(layer + 1) if owners[n]), default=0) for layer in cut.layers}
    if not kept[0]:
        raise AlignError(
            f"the first layer needs an indexer, and layer {cut.layers[0]} shares layer {lender[cut.layers[0]]}'s"
        )
    keys = sharing_keys(kept, model)
    if keys is None:
        raise AlignError(
            f"these layers' indexers would be {spell(kept)} (F full, S shared), and Megatron can build only"
            " some full layers followed by a full one at a fixed interval, by a rule that MTP layers obey too;"
            f" the source's are {spell(owners)}"
        )
    for layer in cut.layers:
        if lender[layer] not in cut.layers:
            notes.append(f"layer {layer} used the indexer of layer {lender[layer]}, and now uses an earlier layer's")
    if all(kept) and not all(owners):
        notes.append("no layer that shares an indexer is left, so the cut does not test sharing")
    return keys


def _experts(model: ModelConfig, kept: list[int], notes: list[str]) -> dict[str, Any]:
    assert model.experts
    groups = model.fact("groups") or 1
    sizes = Counter(expert * groups // model.experts for expert in kept)
    size = len(kept) // len(sizes)
    # A group's score is the sum of its best two.
    if set(sizes.values()) != {size} or size < 2:
        how = f"equally many from each group of {model.experts // groups} that is used, and " if groups > 1 else ""
        raise AlignError(f"the router cannot be built for these experts: keep {how}at least two")
    chosen_groups = min(model.size("topk_group", 0) or 1, len(sizes))
    if not (top_k := model.fact("top_k")):
        raise AlignError(
            f"{model.where}: the experts cannot be cut, because no key gives the number of experts per token"
        )
    top_k = min(top_k, chosen_groups * size)
    if top_k == len(kept):
        notes.append("every token now goes to every expert, so the cut does not test the router's choice")
    facts = {"experts": len(kept), "groups": len(sizes), "top_k": top_k}
    keys = {key: value for fact, value in facts.items() for key in SPELLINGS[fact]} | {"topk_group": chosen_groups}
    return {key: value for key, value in keys.items() if model.text.get(key)}
