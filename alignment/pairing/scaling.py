"""Activation gradients where one side's loss is written by hand, so that nothing says what scale they have.

Each microbatch's factor is then found by value. The parameters' gradients keep theirs, so a wrong scale still shows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import Key
from alignment.dump.model import Dump, LeftOut, Piece, Storage, Tensor
from alignment.pairing.one_sided import side_name, spoilt

GRADIENTS = ("output_grad", "input_grad")


def has_token_losses(dump: Dump) -> bool:
    """Judged by the labels, which are always captured."""
    return any(key[2:] == ("batch", "labels") for key in dump.tensors)


def factor_between(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """What `theirs` has to be multiplied by to come closest to `ours`; None unless that is a positive number."""
    ours, theirs = (each.astype(np.float64).reshape(-1) for each in (ours, theirs))
    with np.errstate(all="ignore"):
        factor = float(np.divide((ours * theirs).sum(), (theirs * theirs).sum()))
    return factor if 0 < factor < np.inf else None


@dataclass
class _Scaled:
    storage: Storage
    dtype: str
    factor: float

    def read(self, start: int, stop: int) -> np.ndarray:
        return encode(decode(self.storage.read(start, stop), self.dtype) * self.factor, self.dtype)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    def piece(old: Piece) -> Piece:
        return replace(old, storage=old.storage and _Scaled(old.storage, tensor.dtype, factor), digest=None)

    copies = [(piece(used), piece(copy)) for used, copy in tensor.copies]
    return replace(tensor, pieces=list(map(piece, tensor.pieces)), copies=copies)


def to_one_scale(a: Dump, b: Dump) -> tuple[Dump, Dump]:
    """Call it once the two have the same names. Their step's `loss` is then not the same quantity, and is set aside."""
    has_gradients = all(any(key.kind == "grad" for key in dump.tensors) for dump in (a, b))
    if has_token_losses(a) == has_token_losses(b) or not has_gradients:
        return a, b
    factors: dict[tuple[int, int | None], float] = {}
    for key, ours in b.tensors.items() if not b.info.get("isolated") else ():
        theirs = a.tensors.get(key) if key.kind in GRADIENTS and key[:2] not in factors else None
        if theirs and theirs.shape == ours.shape and theirs.has_values and ours.has_values:
            factors |= {key[:2]: factor} if (factor := factor_between(theirs.read(), ours.read())) else {}
    scaled = {
        key: _scaled(tensor, factors[key[:2]])
        for key, tensor in b.tensors.items()
        if key.kind in GRADIENTS and tensor.has_values and factors.get(key[:2], 1) != 1
    }
    by_hand = side_name(b, a) if has_token_losses(a) else side_name(a, b)
    reason = f"the step's loss and the scale of activation gradients, since {by_hand} calls no known cross-entropy"
    a = replace(a, left_out=[*a.left_out, LeftOut(reason, False)])
    return _without_loss(a, b), _without_loss(replace(b, tensors=b.tensors | scaled), a)


def _without_loss(dump: Dump, other: Dump) -> Dump:
    aside: dict[Key, Tensor] = {key: each for key, each in dump.tensors.items() if key[2:] == ("loss", "loss")}
    kept = {key: each for key, each in dump.tensors.items() if key not in aside}
    left_out = [*dump.left_out, *spoilt(aside.values(), side_name(dump, other))]
    return replace(dump, tensors=kept, unpaired=dump.unpaired | aside, left_out=left_out)
