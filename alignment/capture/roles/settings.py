"""The settings of a module that could explain a difference, under the attributes where libraries keep them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_EVERY_MODULE: dict[str, tuple[str, ...]] = {"eps": ("eps", "variance_epsilon", "_epsilon", "epsilon")}
# By the last step of a module's logical name.
_BY_ROLE: dict[str, dict[str, tuple[str, ...]]] = {
    "self_attn": {
        "softmax_scale": ("core_attention.softmax_scale", "scaling", "softmax_scale"),
        "rope_theta": ("q_rope.theta", "config.rotary_base", "config.rope_parameters.rope_theta", "config.rope_theta"),
    },
    "gate": {
        "top_k": ("topk.k", "topk", "top_k"),
        "route_scale": ("route_scale", "routed_scaling_factor", "config.moe_router_topk_scaling_factor"),
    },
    "indexer": {"top_k": ("topk.k", "index_topk")},
}


def _number_at(owner: Any, path: str) -> float | None:
    for step in path.split("."):
        owner = owner.get(step) if isinstance(owner, Mapping) else getattr(owner, step, None)
    return owner if type(owner) in (int, float) else None


def settings_of(name: str, module: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for setting, paths in (_EVERY_MODULE | _BY_ROLE.get(name.rpartition(".")[2], {})).items():
        if numbers := [number for path in paths if (number := _number_at(module, path)) is not None]:
            found[setting] = numbers[0]
    return found
