"""Digests computed where the tensor is, so that a GPU sends the host three numbers and not the tensor.

The arithmetic is in operators that torch, Paddle and numpy share, on 64-bit integers that wrap around, so all three
give the same digest. It guards against accidents, not against an adversary.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from alignment.dump.model import Shape

ALGORITHM = "mix64"
_BLOCK = 1 << 22  # bounds the temporaries on the device
_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


class Digest(NamedTuple):
    shape: Shape
    dtype: str
    digest: str
    finite: bool


class Integers(NamedTuple):
    """A framework's ways to make int64 tensors on the device. Paddle takes no plain number in bitwise operators."""

    constant: Callable[[int], Any]
    arange: Callable[[int, int], Any]
    cast: Callable[[Any], Any]


def mixed_digest(bits: Any, shape: Shape, dtype: str, integers: Integers) -> str:
    """`bits` is the flat tensor's bit patterns, as signed integers.

    Each element is mixed with its position before the sum, so a permutation changes the result.
    """
    low, first, *others = map(integers.constant, (0xFFFFFFFF, *_ODD))

    def mix(words: Any, odd: Any) -> Any:
        """A bijection in which high bits reach low ones, so that two flipped signs cannot cancel in a sum."""
        words = words * odd
        return words ^ ((words >> 32) & low)

    sums = [0] * len(others)
    for start in range(0, bits.shape[0], _BLOCK):
        block = integers.cast(bits[start : start + _BLOCK])
        words = mix(block + mix(integers.arange(start + 1, start + 1 + block.shape[0]), first), first)
        for lane, odd in enumerate(others):
            words = mix(words, odd)
            sums[lane] = (sums[lane] + words.sum().item()) % 2**64
    return f"{ALGORITHM}:{hashlib.sha256(f'{dtype}{list(shape)}{sums}'.encode()).hexdigest()[:32]}"
