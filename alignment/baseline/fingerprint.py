"""Short summaries of tensors, from which the distance to another run's tensors can be estimated."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from alignment.dump.digest import digest_of
from alignment.dump.keys import SUMMARY_KINDS
from alignment.dump.model import Dump, Tensor, slabs

# These, the seeds and the grouping below are part of the file format.
_BLOCK = 1 << 14
_PROJECTIONS = 3
_MASKED = -1.0  # stands for -inf, so that a mask keeps its places and leaves the rest visible
_FIRST_NUMBER = re.compile(r"^(.*?\.\d+)(\.|$)")


class Slot(NamedTuple):
    """A line of a baseline. It covers all microbatches; a name that ends in `*` covers several tensors."""

    step: int
    kind: str
    name: str


Fields = tuple[str, ...]


def group_of(name: str) -> str:
    """After the first step, a layer's tensors of one kind share a line."""
    layer = _FIRST_NUMBER.match(name)
    return f"{layer[1]}.*" if layer else "*"


def slots(dump: Dump, named: Collection[Slot] | None = None) -> dict[Slot, list[Tensor]]:
    """The dump's tensors by line, in execution order.

    `named` are the tensors that have their own line, by default the first step's. Other steps group the same tensors.
    """
    keys = [key for key in (dump.tensors if named is None else named) if key.kind not in SUMMARY_KINDS]
    first = min((key.step for key in keys), default=0)
    members = {(key.kind, key.name) for key in keys if key.step == first}
    lines: dict[Slot, list[Tensor]] = {}
    for key, tensor in dump.tensors.items():
        if key.kind in SUMMARY_KINDS or key.step == first:
            lines.setdefault(Slot(key.step, key.kind, key.name), []).append(tensor)
        elif key.kind != "weight" and key[2:] in members:
            lines.setdefault(Slot(key.step, key.kind, group_of(key.name)), []).append(tensor)
    return lines


@functools.cache
def _directions() -> np.ndarray:
    """Seeded weights of variance 1. Each block of a tensor meets its own window of them."""
    bits = np.random.PCG64(1).random_raw(_PROJECTIONS * 4 * _BLOCK)
    return ((bits >> np.uint64(11)) * 2.0**-52 - 1).reshape(_PROJECTIONS, -1) * math.sqrt(3)


def fingerprint(slot: Slot, tensors: Iterable[Tensor]) -> Fields:
    """Scalars in full. Otherwise the norm, and random projections as fractions of it."""
    if slot.kind in SUMMARY_KINDS:
        return tuple(repr(float(value)) for tensor in tensors for value in tensor.read().reshape(-1))
    norm, projections = 0.0, np.zeros(_PROJECTIONS)
    with np.errstate(all="ignore"):
        for tensor in tensors:
            for number, slab in enumerate(slabs(tensor.shape, _BLOCK)):
                values = tensor.read(slab).astype(np.float64, copy=False).reshape(-1)
                values = values if tensor.finite else np.where(np.isneginf(values), _MASKED, values)
                seed = hashlib.sha256(f"{tensor.key.name}/{tensor.key.micro}/{number}".encode()).digest()
                start = int.from_bytes(seed[:4], "little") % (3 * _BLOCK)
                # Not `@`: BLAS would wake its threads for each small block, which is slow while workers have the cores.
                projections += np.einsum("ij,j->i", _directions()[:, start : start + values.size], values)
                norm = math.hypot(norm, math.sqrt(np.einsum("j,j", values, values)))
        return f"{norm:.12e}", *(f"{value:+.12f}" for value in projections / (norm or 1))


def distance(slot: Slot, frozen: Fields, current: Fields) -> float:
    """An estimate of the relative L2 distance; infinite when the two are not alike or not finite."""
    a, b = np.array(frozen, float), np.array(current, float)
    if a.shape != b.shape or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.inf
    if slot.kind in SUMMARY_KINDS:
        gap, scale = np.abs(a - b).max(), np.abs(a).max()
    else:
        # A random projection of the difference has the difference's squared norm as its mean square.
        gap, scale = max(abs(a[0] - b[0]), np.sqrt(np.mean((a[0] * a[1:] - b[0] * b[1:]) ** 2))), a[0]
    return 0.0 if gap == 0 else float(gap / scale) if scale else math.inf


def digests(slot: Slot, tensors: Iterable[Tensor]) -> Fields:
    """For a native baseline: scalars in full, and otherwise one digest of all the values."""
    if slot.kind in SUMMARY_KINDS:
        return fingerprint(slot, tensors)
    state = hashlib.sha256()
    for tensor in sorted(tensors, key=lambda tensor: (tensor.key.name, tensor.key.micro or 0)):
        blocks = (tensor.read(slab) for slab in slabs(tensor.shape, 16 * _BLOCK))
        state.update(digest_of(blocks, tensor.dtype, tensor.shape, "xxh3").encode())
    return (state.hexdigest()[:32],)
