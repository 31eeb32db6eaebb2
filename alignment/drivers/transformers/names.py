"""A transformers model under its checkpoint's names. They differ only in MoE blocks, whose experts it stacks."""

from __future__ import annotations

import functools

import numpy as np
import torch

from alignment.pairing.sites import Layout, Site
from alignment.reference.architecture import FAMILIES, Architecture


def logical_name(model: torch.nn.Module, native: str) -> str:
    block = FAMILIES[model.config.model_type].moe or "mlp"
    return ".".join(block if step == "mlp" else step for step in native.split("."))


def _expert(expert: int, part: int, parts: int, stacked: np.ndarray) -> np.ndarray:
    return np.split(stacked[expert], parts)[part]


def parameter_sites(model: torch.nn.Module) -> list[tuple[torch.Tensor, list[Site]]]:
    """Every parameter and router bias."""
    biases = [(name, buffer) for name, buffer in model.named_buffers() if Architecture.is_buffer(name)]
    return [(tensor, _sites(model, native, tensor)) for native, tensor in [*model.named_parameters(), *biases]]


def _sites(model: torch.nn.Module, native: str, tensor: torch.Tensor) -> list[Site]:
    name = logical_name(model, native)
    parent, _, leaf = name.rpartition(".")
    if not parent.endswith(".experts"):
        return [Site(name, native)]
    gate, up, down = FAMILIES[model.config.model_type].expert_projections
    members = (gate, up) if leaf == "gate_up_proj" else (down,)
    return [
        Site(f"{parent}.{expert}.{member}.weight", native, Layout(functools.partial(_expert, expert, i, len(members))))
        for expert in range(len(tensor))
        for i, member in enumerate(members)
    ]
