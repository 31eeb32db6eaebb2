"""Paddle's names, transposes, fusions and shards, mapped to a Hugging Face checkpoint's.

The tables cover PaddleFleet's naming, which the project's own model follows, and PaddleFormers'.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import numpy as np
import paddle

from alignment.pairing.name_maps import load_map
from alignment.pairing.sites import Layout, Site, Split
from alignment.reference.architecture import Architecture
from alignment.reference.mesh import Mesh

Select = Callable[[np.ndarray], np.ndarray]

# All other matrices are stored `[in, out]`.
_NOT_TRANSPOSED = re.compile(r"(embed_tokens|lm_head|\.gate)\.weight$")


def _everything(array: np.ndarray) -> np.ndarray:
    return array


def _slots(first: int, last: int, slots: int, width: int | None = None) -> Select:
    """The last axis is runs of `slots` slots, each `width` wide (by default, a single run). Take some of each run."""

    def select(array: np.ndarray) -> np.ndarray:
        rows = array.shape[:-1]
        runs = array.reshape(*rows, -1, slots, width or array.shape[-1] // slots)
        return runs[..., first:last, :].reshape(*rows, -1)

    return select


class Names:
    def __init__(self, architecture: Architecture, mesh: Mesh) -> None:
        self.architecture, self.mesh = architecture, mesh
        family, width = architecture.family, architecture.head_dim
        gate, up, down = family.expert_projections
        group = architecture.heads // architecture.kv_heads
        self._renames = [
            *load_map("paddlefleet").renames_for(()),
            (r"\.gate\.e_score_correction_bias$", f".{family.router_bias}"),
            (r"\.mlp\b", f".{family.moe or 'mlp'}"),
            (r"\.down_proj\b", f".{down}"),
        ]
        self._fused = {
            "up_gate_proj": {gate: _slots(0, 1, 2), up: _slots(1, 2, 2)},
            "qkv_proj": {
                "q_proj": _slots(0, group, group + 2, width),
                "k_proj": _slots(group, group + 1, group + 2, width),
                "v_proj": _slots(group + 1, group + 2, group + 2, width),
            },
        }

    def logical(self, native: str) -> str:
        for pattern, replacement in self._renames:
            native = re.sub(pattern, replacement, native)
        return native

    def parts(self, native: str) -> dict[str, Select]:
        """The checkpoint's names for a module or a parameter, each with its channels of the last axis."""
        name = self.logical(native)
        for fused, parts in self._fused.items():
            if fused in name.split("."):
                return {name.replace(fused, part): select for part, select in parts.items()}
        return {name: _everything}

    def parameters(self, model: paddle.nn.Layer) -> Iterator[tuple[paddle.Tensor, list[Site]]]:
        """Every parameter, a tied one once, and the buffers that a checkpoint holds."""
        buffers = [(native, each) for native, each in model.named_buffers() if Architecture.is_buffer(native)]
        for native, tensor in [*model.named_parameters(), *buffers]:
            yield tensor, [Site(name, native, self._layout(name, tensor, s)) for name, s in self.parts(native).items()]

    def _layout(self, name: str, tensor: paddle.Tensor, select: Select) -> Layout:
        transposed = tensor.ndim == 2 and not _NOT_TRANSPOSED.search(name)
        splits: tuple[Split, ...] = ()
        if getattr(tensor, "is_distributed", False):
            axis = 1 - tensor.split_axis if transposed else tensor.split_axis
            splits = (Split(axis, self.mesh.tp.rank, self.mesh.tp.size),)
        return Layout((lambda array: select(array).T) if transposed else select, splits)
