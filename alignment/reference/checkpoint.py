"""Loading a Hugging Face checkpoint, one tensor at a time, with proof that nothing was left out."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import paddle

from alignment.dump.checkpoint import open_checkpoint
from alignment.errors import AlignError
from alignment.pairing.filling import fill
from alignment.pairing.name_maps import NameMap, Rename, load_map
from alignment.pairing.naming import Naming
from alignment.pairing.sites import Split
from alignment.reference.architecture import Architecture
from alignment.reference.model.config import Config


def _naming(model: Architecture, config: Any) -> Naming:
    """PaddleFleet's names, which the model follows, and then the family's own."""
    family = model.family
    gate, up, down = family.expert_projections
    renames = (
        Rename(r"\.gate\.e_score_correction_bias$", f".{family.router_bias}"),
        Rename(r"\.mlp\b", f".{family.moe or 'mlp'}"),
        Rename(r"\.down_proj\b", f".{down}"),
    )
    return Naming(load_map("paddlefleet").then(NameMap(renames, {"up_gate_proj": [gate, up]})), (), config)


def load_weights(model: paddle.nn.Layer, config: Config, folder: Path) -> None:
    stored, architecture, tp = open_checkpoint(folder), config.architecture, config.mesh.tp
    naming, expected = _naming(architecture, model.config), architecture.tensors()
    for name in stored:
        if name not in expected and not architecture.why_skipped(name):
            raise AlignError(f"{folder}: the model has no place for {name}")
    for native, tensor in [*model.named_parameters(), *model.named_buffers()]:
        values, name = np.full(tensor.shape, np.nan, np.float32), naming.logical(native)
        shard = Split(tensor.split_axis, tp.rank, tp.size) if getattr(tensor, "is_distributed", False) else None
        for site in naming.sites(name, native, values.shape, transposed=naming.is_transposed(name), shard=shard):
            if site.name not in stored:
                raise AlignError(f"{folder}: {site.name} is missing")
            if not fill(values, site.layout, stored[site.name]):
                raise AlignError(f"{folder}: {site.name}, {list(stored[site.name].shape)}, does not fit {native}")
        if np.isnan(values).any():
            raise AlignError(f"{folder}: {native} holds NaN, or was not filled completely")
        tensor.detach().copy_(paddle.to_tensor(values, place=tensor.place).astype(tensor.dtype), True)
