"""How close the scores were where a top-k choice differs."""

from __future__ import annotations

import numpy as np

from alignment.compare.explain.boxes import WINDOW, common_shape, read_box
from alignment.dump.keys import Key
from alignment.dump.model import Dump, slabs


def members(choice: np.ndarray, candidates: int) -> np.ndarray:
    """Indices `[rows, k]` as a mask `[rows, candidates]`. Empty slots, and indices out of range, mark nothing."""
    index = np.where((choice >= 0) & (choice < candidates), choice, candidates).astype(np.intp)
    mask = np.zeros((len(index), candidates + 1), bool)
    np.put_along_axis(mask, index, True, axis=-1)
    return mask[:, :-1]


def differing_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((np.sort(a, axis=-1) != np.sort(b, axis=-1)).any(axis=-1))


def margins(a: np.ndarray, b: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each row in which two choices differ, the spread of the scores of the entries that only one has."""
    flipped = differing_rows(a, b)
    a, b, scores = a[flipped], b[flipped], scores[flipped]
    in_a, in_b = members(a, scores.shape[-1]), members(b, scores.shape[-1])
    swapped = in_a != in_b
    with np.errstate(invalid="ignore"):
        spread = np.where(swapped, scores, -np.inf).max(axis=-1) - np.where(swapped, scores, np.inf).min(axis=-1)
    exchange = (in_a.sum(axis=-1) == in_b.sum(axis=-1)) & swapped.any(axis=-1) & np.isfinite(spread)
    return np.where(exchange, spread, np.inf)


def flip_margins(reference: Dump, other: Dump, key: Key) -> np.ndarray | None:
    """For each row of a `choice` that differs, the gap in the reference's `scores` between the swapped entries.

    It is infinite where a row did not merely exchange entries. None when there are no scores to judge by.
    """
    a, b = reference.tensors.get(key), other.tensors.get(key)
    scores = reference.tensors.get(key._replace(kind="scores"))
    if a is None or b is None or scores is None or not a.shape or a.shape[-1:] != b.shape[-1:]:
        return None
    shape = common_shape(a, b)
    if shape is None or scores.shape[:-1] != a.shape[:-1] or not scores.shape:
        return None
    found = []
    for box in slabs(shape[:-1], max(1, WINDOW // max(1, scores.shape[-1]))):
        parts = [part for tensor in (a, b, scores) if (part := read_box(tensor, box)) is not None]
        if len(parts) < 3:
            return None
        found.append(margins(*(part.reshape(-1, part.shape[-1]) for part in parts)))
    return np.concatenate(found)
