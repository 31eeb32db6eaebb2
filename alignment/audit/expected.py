"""What a varied run must give: the plain run's tensors, each token's in the place that it now has."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from alignment.audit.variations import Variation
from alignment.compare.shares import is_share, value_of
from alignment.dump.keys import PARAMETER_KINDS, Key
from alignment.dump.model import Dump, Tensor
from alignment.spec.job import IGNORED_LABEL

Lookahead = Callable[[str], int]  # by a tensor's name, how many later tokens it is meant to see


def expected(plain: Dump, run: Dump, variation: Variation, lookahead: Lookahead, *, judged: bool) -> Dump:
    """Where nothing is expected of an element, it has the run's own value.

    Isolation has to pass on the plain run's values at its padding too, but those are not `judged`.
    """
    if variation.rows is None:
        shared = {k: t for k, t in plain.tensors.items() if k in run.tensors or k.kind in PARAMETER_KINDS}
        return dataclasses.replace(plain, tensors=shared)
    places = _Places(plain, run, variation, lookahead, judged)
    found = ((key, places.tensor(key, tensor)) for key, tensor in run.tensors.items())
    return dataclasses.replace(plain, tensors={key: tensor for key, tensor in found if tensor})


def like(tensor: Tensor, values: np.ndarray) -> Tensor:
    fields = {"native": tensor.native, "sequence_axes": tensor.sequence_axes, "owner": tensor.owner}
    return Tensor.of(tensor.key, values, tensor.dtype, **fields)


def plain_key(key: Key, variation: Variation) -> Key:
    """The plain run's tensor that has the first row of this one."""
    if key.micro is None:
        return key
    sizes = variation.varied.recipe.micro_batch_size, variation.plain.recipe.micro_batch_size
    return key._replace(micro=key.micro * sizes[0] // sizes[1])


class _Places:
    def __init__(self, plain: Dump, run: Dump, variation: Variation, lookahead: Lookahead, judged: bool) -> None:
        self._plain, self._variation, self._lookahead, self._judged = plain, variation, lookahead, judged
        self._size, self._plain_size = (each.recipe.micro_batch_size for each in (variation.varied, variation.plain))
        self._length = run.info.get("padded_length")

    def tensor(self, key: Key, own: Tensor) -> Tensor | None:
        if key.kind in ("batch", "weight"):
            return own
        if key.phase == "update" or (self._variation.has_other_tokens and (key.phase != "forward" or not own.shape)):
            return None
        if key.micro is None or (not own.shape and self._size == self._plain_size):
            return self._plain.tensors.get(key)
        if is_share(key):
            return self._share(key, own)
        return self._by_rows(key, own) if own.shape[:1] == (self._size,) else None

    def _sources(self, key: Key) -> list[tuple[Key, int]]:
        """For each row, the plain run's tensor and row."""
        first = (key.micro or 0) * self._size
        places = (divmod(first + row, self._plain_size) for row in range(self._size))
        return [(key._replace(micro=micro), row) for micro, row in places]

    def _share(self, key: Key, own: Tensor) -> Tensor | None:
        """Each label keeps the share of the gradient that it had."""
        share = 0.0
        for source, row in self._sources(key):
            labels = self._plain.tensors.get(source._replace(kind="batch", name="labels"))
            if (whole := value_of(self._plain.tensors.get(source))) is None or not labels:
                return None
            counted = labels.read().reshape(self._plain_size, -1) != IGNORED_LABEL
            share += whole * counted[row].sum() / max(counted.sum(), 1)
        return like(own, np.array(share))

    def _by_rows(self, key: Key, own: Tensor) -> Tensor | None:
        values, kept = np.array(own.read()), self._variation.kept
        has_tokens = 1 in own.sequence_axes or own.shape[1:2] == (self._length,)
        for row, (source, plain_row) in enumerate(self._sources(key)):
            tensor = self._plain.tensors.get(source)
            if not tensor or len(tensor.shape) != values.ndim or tensor.shape[0] != self._plain_size:
                return None
            theirs = tensor.read()[plain_row]
            unequal = {axis + 1 for axis, size in enumerate(theirs.shape) if size != own.shape[axis + 1]}
            if (kept is not None and not has_tokens) or not unequal <= {1, *own.sequence_axes}:
                return None
            box = [slice(0, min(sizes)) for sizes in zip(theirs.shape, own.shape[1:], strict=True)]
            if key.phase == "backward":
                values[row] = 0  # further padding gets no gradient
            elif kept is not None and (self._judged or self._variation.has_other_tokens):
                box[0] = slice(0, max(0, int(kept[key.micro, row]) - self._lookahead(key.name)))
            values[row, ...][tuple(box)] = theirs[tuple(box)]
        return like(own, values)
