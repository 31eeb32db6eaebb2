"""Tiny checkpoints, generated from a seed."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from alignment.case.seeded import seeded_uniform
from alignment.dump.dtypes import decode, encode
from alignment.dump.model import Shape
from alignment.errors import AlignError
from alignment.files import write_atomic
from alignment.reference.architecture import Architecture
from alignment.yamlio import read_yaml_mapping

MAX_PARAMETERS = 500_000_000


def miniatures() -> dict[str, dict[str, Any]]:
    return read_yaml_mapping(Path(__file__).with_name("miniatures.yaml"))


def _values(name: str, shape: Shape, seed: int) -> np.ndarray:
    """Each tensor has its own stream, so adding a layer changes no other. Nothing is 0 or 1: that hides faults."""
    noise = seeded_uniform(math.prod(shape), seed, name).reshape(shape)
    if Architecture.is_buffer(name):
        # Large with a small spread, as in released models: bf16 cannot hold it.
        return (7 + noise / 8).astype(np.float32)
    if len(shape) > 1:
        values = noise * math.sqrt(3 if "embed_tokens" in name else 3 / shape[-1])
    else:
        values = 1 + noise / 3 if name.endswith("weight") else noise / 6
    # Exact in bf16, so that every precision loads the same numbers.
    return decode(encode(values, "bfloat16"), "bfloat16")


def write_tiny_weights(model: Architecture, seed: int, path: Path) -> None:
    shapes = model.tensors()
    if (count := sum(map(math.prod, shapes.values()))) > MAX_PARAMETERS:
        raise AlignError(f"model.tiny: {count:,} parameters is above the limit of {MAX_PARAMETERS:,}; use model.path")
    write_atomic(path, save({name: _values(name, shape, seed) for name, shape in shapes.items()}, {"format": "pt"}))
