"""What the blocks need to know. Absent keys of config.json take Hugging Face's defaults."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from alignment.errors import AlignError
from alignment.reference.architecture import Architecture
from alignment.reference.mesh import Mesh

_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "partial_rotary_factor": 1.0,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    "index_topk": 2048,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "glm_moe_dsa": {"rms_norm_eps": 1e-5, "routed_scaling_factor": 2.5},
    "deepseek_v3": {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
    "glm4_moe": {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    "minimax_m2": {"rope_theta": 5_000_000.0},
}
# Keys that would change the maths, and the values that the blocks implement.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "rope_type": ("default", "yarn"),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "use_routing_bias": (True,),
    "qk_norm_type": ("per_layer",),
    "moe_layer_freq": (1,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "sliding_window": (),
    "quantization_config": (),
}


def _settings(architecture: Architecture) -> dict[str, Any]:
    """The config over its defaults, with the RoPE keys at the top wherever this version of transformers puts them."""
    config = architecture.config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = {**config, "rope_type": rope.get("type"), **rope}
    if config.get("rotary_dim"):
        given.setdefault("partial_rotary_factor", config["rotary_dim"] / architecture.head_dim)
    defaults = _DEFAULTS | _FAMILY_DEFAULTS.get(architecture.model_type, {})
    return defaults | {key: value for key, value in given.items() if value is not None}


@dataclass
class Config:
    architecture: Architecture
    mesh: Mesh
    mtp_loss_weight: float = 0.0
    indexer_loss_weight: float = 0.0
    aux_loss_weight: float = 0.0
    router_bias_update_rate: float = 0.0
    packing: bool = False

    def __post_init__(self) -> None:
        self.settings = _settings(self.architecture)
        # Only grouped attention has biases, and none on its output projection, which llama would expect.
        biases = {} if self.architecture.model_type == "glm4_moe" else {"attention_bias": (False,)}
        for key, values in (_IMPLEMENTED | biases).items():
            if key in self.settings and self.settings[key] not in values:
                raise AlignError(f"config.json: the paddle backend does not implement {key}: {self.settings[key]!r}")

    def __getitem__(self, key: str) -> Any:
        if key not in self.settings:
            raise AlignError(f"config.json: {key} is missing")
        return self.settings[key]

    @property
    def hidden(self) -> int:
        return self.architecture.hidden
