"""The config.json of a cut. A cut that some stack would build differently is refused."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from alignment.cutting.indexers import listed_owners, sharing_keys, spell
from alignment.errors import AlignError
from alignment.reference.architecture import Architecture

LAYER = re.compile(r"(?<=^model\.layers\.)\d+(?=\.|$)")
EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.|$)")

_EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_layers")
_LAYER_LIST = re.compile(r"layer|_types$|_list$")


@dataclass(frozen=True)
class Cut:
    """What to keep, by the source's numbers, in rising order."""

    layers: list[int]
    mtp: list[int]
    experts: list[int] | None  # None keeps all

    def rename(self, name: str) -> str | None:
        """The name of a tensor or module in the cut; None if it is left out."""
        for pattern, kept in ((LAYER, self.layers + self.mtp), (EXPERT, self.experts)):
            if kept is not None and (match := pattern.search(name)):
                if int(match[0]) not in kept:
                    return None
                name = f"{name[: match.start()]}{kept.index(int(match[0]))}{name[match.end() :]}"
        return name


def cut_config(model: Architecture, cut: Cut, notes: list[str]) -> dict[str, Any]:
    config = model.config | {"num_hidden_layers": len(cut.layers)} | _layer_lists(model, cut)
    for key in _MTP_KEYS:
        if (config.get(key) or 0) > len(cut.mtp):
            notes.append(f"{key} was {config[key]}, but the checkpoint holds {len(cut.mtp)} MTP layers")
            config[key] = len(cut.mtp)
    if model.family.moe:
        config |= _dense_layers(model, cut)
    if model.family.indexer:
        config |= _indexers(model, cut, notes)
    if cut.experts is not None:
        config |= _experts(model, cut.experts, notes)
    if isinstance(quantization := config.get("quantization_config"), dict):
        config["quantization_config"] = {key: _rename_modules(value, cut) for key, value in quantization.items()}
    return config


def _layer_lists(model: Architecture, cut: Cut) -> dict[str, Any]:
    lengths = (model.layers, model.layers + model.mtp_layers)
    return {
        key: [value[layer] for layer in cut.layers + cut.mtp if layer < len(value)]
        for key, value in model.config.items()
        if isinstance(value, list) and len(value) in lengths and _LAYER_LIST.search(key)
    }


def _rename_modules(value: Any, cut: Cut) -> Any:
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return [new for name in value if (new := cut.rename(name))]
    return value


def _dense_layers(model: Architecture, cut: Cut) -> dict[str, Any]:
    dense = sum(not model.is_moe(layer) for layer in cut.layers)
    if dense == len(cut.layers) and cut.mtp and model.is_moe(cut.mtp[0]):
        raise AlignError(
            "Megatron builds the MTP layer like the last layer, so an MoE layer must stay:"
            f" add layer {model.size('first_k_dense_replace', 0)} or a later one"
        )
    return {"first_k_dense_replace": dense} if "first_k_dense_replace" in model.config else {}


def _indexers(model: Architecture, cut: Cut, notes: list[str]) -> dict[str, Any]:
    owners = listed_owners(model)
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


def _experts(model: Architecture, kept: list[int], notes: list[str]) -> dict[str, Any]:
    groups = model.size("n_group", 1)
    sizes = Counter(expert * groups // model.experts for expert in kept)
    size = len(kept) // len(sizes)
    # A group's score is the sum of its best two.
    if set(sizes.values()) != {size} or size < 2:
        how = f"equally many from each group of {model.experts // groups} that is used, and " if groups > 1 else ""
        raise AlignError(f"the router cannot be built for these experts: keep {how}at least two")
    chosen_groups = min(model.size("topk_group", 1), len(sizes))
    top_k = min(model.size("num_experts_per_tok"), chosen_groups * size)
    if top_k == len(kept):
        notes.append("every token now goes to every expert, so the cut does not test the router's choice")
    keys = dict.fromkeys(_EXPERT_KEYS, len(kept))
    keys |= {"n_group": len(sizes), "topk_group": chosen_groups, "num_experts_per_tok": top_k}
    return {key: value for key, value in keys.items() if model.config.get(key) is not None}
