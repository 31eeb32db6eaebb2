"""Sorting ranks' pieces of one tensor into a tiling and its copies."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from alignment.dump.model import Piece, Shape, Tensor
from alignment.errors import AlignError


@functools.lru_cache(maxsize=1024)  # quadratic in the ranks, but most tensors are cut alike
def _first_overlap(boxes: tuple[tuple[Shape, Shape], ...]) -> tuple[int, int] | None:
    """The positions of two boxes, each an offset and a shape, that share an element."""
    starts = np.array([offset for offset, _ in boxes], np.int64)
    stops = starts + np.array([shape for _, shape in boxes], np.int64)
    for i in range(len(boxes) - 1):
        shared = (np.maximum(starts[i], starts[i + 1 :]) < np.minimum(stops[i], stops[i + 1 :])).all(axis=1)
        if shared.any():
            return i, i + 1 + int(shared.argmax())
    return None


def _lengths(tensor: Tensor, tokens: int, where: object) -> Shape:
    """Each packed document reaches as far as its pieces do."""
    if len(tensor.shape) < 2 or tensor.shape[0] > len(tensor.pieces) or any(p.shape[0] != 1 for p in tensor.pieces):
        raise AlignError(f"{where}: {tensor.key} is packed, but its rows do not each have pieces of their own")
    lengths = [0] * tensor.shape[0]
    for piece in tensor.pieces:
        lengths[piece.offset[0]] = max(lengths[piece.offset[0]], piece.offset[1] + piece.shape[1])
    if sum(lengths) != tokens:
        raise AlignError(f"{where}: {tensor.key} has a gap: ranks wrote {sum(lengths):,} of {tokens:,} tokens")
    if max(lengths) != tensor.shape[1]:
        raise AlignError(f"{where}: {tensor.key} is packed, but no row has its length of {tensor.shape[1]:,}")
    return tuple(lengths)


def assemble(tensor: Tensor, summands: int, where: object, tokens: int = 0) -> None:
    """Move repeated pieces to `tensor.copies`, and refuse gaps, overlaps and missing summands.

    `tokens` is their number in packed rows.
    """
    kept: dict[tuple[int, Shape, Shape], Piece] = {}
    for piece in tensor.pieces:
        inside = len(piece.shape) == len(piece.offset) == len(tensor.shape) and all(
            map(operator.le, map(operator.add, piece.offset, piece.shape), tensor.shape)
        )
        if not inside or piece.summand >= summands:
            raise AlignError(f"{where}: rank {piece.rank}'s piece of {tensor.key} lies outside {list(tensor.shape)}")
        first = kept.setdefault((piece.summand, piece.offset, piece.shape), piece)
        if first is not piece:
            tensor.copies.append((first, piece))
    tensor.pieces = list(kept.values())
    tensor.lengths = _lengths(tensor, tokens, where) if tokens else ()
    size = tokens * math.prod(tensor.shape[2:]) if tokens else tensor.size
    by_summand: dict[int, list[Piece]] = {}
    for piece in tensor.pieces:
        by_summand.setdefault(piece.summand, []).append(piece)
    for summand in range(summands):
        if not (pieces := by_summand.get(summand)):
            raise AlignError(f"{where}: no rank wrote part {summand + 1} of the {summands} that add up to {tensor.key}")
        if overlap := _first_overlap(tuple((piece.offset, piece.shape) for piece in pieces)):
            a, b = (pieces[number].rank for number in overlap)
            raise AlignError(f"{where}: the pieces of {tensor.key} from ranks {a} and {b} overlap")
        covered = sum(math.prod(piece.shape) for piece in pieces)
        if covered != size:
            raise AlignError(f"{where}: {tensor.key} has a gap: ranks wrote {covered:,} of {size:,} elements")
