"""Random numbers that are the same on every machine and in every release of numpy."""

from __future__ import annotations

import hashlib

import numpy as np


def seeded_bits(count: int, *seed: object) -> np.ndarray:
    """`count` 64-bit words. numpy promises a stable stream for a bit generator, but not for its distributions."""
    entropy = int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:16], "little")
    return np.random.PCG64(entropy).random_raw(count)


def seeded_uniform(count: int, *seed: object) -> np.ndarray:
    """Values in [-1, 1), by exact arithmetic."""
    return (seeded_bits(count, *seed) >> np.uint64(11)) * 2.0**-52 - 1
