"""Tiny checkpoints, generated from a seed.

They are made to show faults that a convenient model hides. Top-k is below the length and the number of experts, and a
sliding window below the length. The router bias is near 7 with a small spread, no norm weight is 1, and a route scale
is 2.5. Every kind of layer occurs, there is no dropout, and no token is a padding id.

A type that miniatures.yaml lacks comes from the transformers of the Torch environment, or of ALIGN_TORCH_PYTHON. Its
default config is shrunk by the names of its keys, to 4 layers of width 64, 8 experts, a vocabulary of 288 and no MTP. A
type for text and images gives its text model. The tensors have the names that `save_pretrained` writes. The answer is
kept in ~/.cache/align/models, so only the first run waits for it.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from alignment.case.in_transformers import MAX_PARAMETERS
from alignment.case.seeded import seeded_uniform
from alignment.dump.dtypes import decode, encode
from alignment.dump.model import Shape
from alignment.errors import AlignError
from alignment.files import write_atomic
from alignment.spec.model import ModelConfig
from alignment.yamlio import read_yaml_mapping


def miniatures() -> dict[str, dict[str, Any]]:
    """The configs that are written out, and need no library. transformers supplies those of other types."""
    return read_yaml_mapping(Path(__file__).with_name("miniatures.yaml"))


def _values(name: str, shape: Shape, seed: int, tied: bool) -> np.ndarray:
    """Each tensor has its own stream, so adding a layer changes no other. Nothing is 0 or 1: that hides faults."""
    noise = seeded_uniform(math.prod(shape), seed, name).reshape(shape)
    if ModelConfig.is_buffer(name):
        # Large with a small spread, as in released models: bf16 cannot hold it.
        return (7 + noise / 8).astype(np.float32)
    if len(shape) > 1:
        values = noise * math.sqrt(3 if "embed_tokens" in name and not tied else 3 / shape[-1])
    else:
        values = 1 + noise / 3 if name.endswith("weight") else noise / 6
    # Exact in bf16, so that every precision loads the same numbers.
    return decode(encode(values, "bfloat16"), "bfloat16")


def write_tiny_weights(
    shapes: dict[str, Shape], seed: int, path: Path, tables: dict[str, Any] | None = None, *, tied: bool = False
) -> None:
    """`tables` has the values of the tensors that hold whole numbers.

    A `tied` embedding gets the scale of a head. At its usual one the model would be certain of the wrong token.
    """
    if (count := sum(map(math.prod, shapes.values()))) > MAX_PARAMETERS:
        raise AlignError(f"model.tiny: {count:,} parameters is above the limit of {MAX_PARAMETERS:,}; use model.path")
    tensors = {name: _values(name, shape, seed, tied) for name, shape in shapes.items()}
    tensors |= {name: np.array(values) for name, values in (tables or {}).items()}
    write_atomic(path, save(tensors, {"format": "pt"}))
