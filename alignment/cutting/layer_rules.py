"""The config keys that say which layer is of which kind. In a cut, each layer is of the kind that it was."""

from __future__ import annotations

import re
from typing import Any

from alignment.errors import AlignError
from alignment.spec.model import SPELLINGS, ModelConfig

# The number of the first layer of the second kind.
FIRST_MOE_LAYER = ("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers")
_BOUNDARIES = (*FIRST_MOE_LAYER, "max_window_layers", "num_hash_layers")
# Every n-th layer is of the second kind, and layer n - 1 is the first.
_EVERY_NTH = re.compile(
    r"decoder_sparse_step|_?sliding_window_pattern|.*_(layer|attention)_interval|.*_layer_step|.*_every_n_layers"
)
_OTHER_PERIODS = re.compile(r".*_layer_(period|freq)")
_BOUND_TOGETHER = {
    "num_kv_shared_layers": "its last layers use the keys and values of earlier ones",
    "hidden_size_per_layer_input": "one embedding holds a part for each layer",
}


def layer_keys(model: ModelConfig, layers: list[int], mtp: list[int]) -> dict[str, Any]:
    """The keys that keeping these layers changes."""
    text = model.text
    keys: dict[str, Any] = {}
    for key, reason in _BOUND_TOGETHER.items():
        if text.get(key) and len(layers) != model.layers:
            raise AlignError(f"{model.where}: the layers cannot be cut, because of {key}: {reason}")
    for key, value in model.layer_lists().items():
        kept = [value[layer] for layer in layers + mtp if layer < len(value)]
        keys[key] = "".join(kept) if isinstance(value, str) else kept
    for key, numbers in model.layer_numbers().items():
        keys[key] = [new for new, old in enumerate(layers) if old in numbers]
    if isinstance(special := text.get("per_layer_config"), dict):
        by_number = {number.lstrip("0") or "0": value for number, value in special.items()}
        keys["per_layer_config"] = {
            str(n): by_number[str(old)] for n, old in enumerate(layers) if str(old) in by_number
        }
    for key, value in text.items():
        if type(value) is not int:
            continue
        if key in SPELLINGS["layers"] and value == model.layers:
            keys[key] = len(layers)
        elif key in _BOUNDARIES:
            keys[key] = sum(layer < value for layer in layers)
        elif key == "moe_layer_end_index" and value >= 0:
            if layers[0] > value:
                raise AlignError(f"{key} cannot say that no layer is an MoE layer: keep one up to layer {value}")
            keys[key] = sum(layer <= value for layer in layers) - 1
        elif value > 1 and (_EVERY_NTH.fullmatch(key) or _OTHER_PERIODS.fullmatch(key)):
            keys |= _period(key, value, layers, keys)
    return keys


def _period(key: str, period: int, layers: list[int], keys: dict[str, Any]) -> dict[str, Any]:
    if all((old - new) % period == 0 for new, old in enumerate(layers)):
        return {}
    if _EVERY_NTH.fullmatch(key):
        marked = [new for new, old in enumerate(layers) if (old + 1) % period == 0]
        for other in (period, *range(1, len(layers) + 2)):
            if marked == list(range(other - 1, len(layers), other)):
                return {key: other}
        if key == "decoder_sparse_step":
            dense = {*keys.get("mlp_only_layers", ()), *(set(range(len(layers))) - set(marked))}
            return {key: 1, "mlp_only_layers": sorted(dense)}
    raise AlignError(
        f"{key} makes the kinds of layer repeat every {period} layers, and cannot describe those that are kept:"
        f" keep the first layers, or leave layers out {period} at a time"
    )
