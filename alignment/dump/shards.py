"""Sorting ranks' pieces of one tensor into a tiling and its copies."""

from __future__ import annotations

import functools
import itertools
import math

from alignment.dump.model import Piece, Shape, Tensor
from alignment.errors import AlignError


@functools.lru_cache(maxsize=1024)  # quadratic in the ranks, but most tensors are cut alike
def _first_overlap(boxes: tuple[tuple[Shape, Shape], ...]) -> tuple[int, int] | None:
    """The positions of two boxes, each an offset and a shape, that share an element."""
    for (i, a), (j, b) in itertools.combinations(enumerate(boxes), 2):
        if all(max(x, y) < min(x + m, y + n) for x, m, y, n in zip(*a, *b, strict=True)):
            return i, j
    return None


def assemble(tensor: Tensor, summands: int, where: object) -> None:
    """Move repeated pieces to `tensor.copies`, and refuse gaps, overlaps and missing summands."""
    kept: dict[tuple[int, Shape, Shape], Piece] = {}
    for piece in tensor.pieces:
        inside = len(piece.shape) == len(piece.offset) == len(tensor.shape) and all(
            axis.stop <= size for axis, size in zip(piece.box, tensor.shape, strict=True)
        )
        if not inside or piece.summand >= summands:
            raise AlignError(f"{where}: rank {piece.rank}'s piece of {tensor.key} lies outside {list(tensor.shape)}")
        first = kept.setdefault((piece.summand, piece.offset, piece.shape), piece)
        if first is not piece:
            tensor.copies.append((first, piece))
    tensor.pieces = list(kept.values())
    for summand in range(summands):
        pieces = [piece for piece in tensor.pieces if piece.summand == summand]
        if not pieces:
            raise AlignError(f"{where}: no rank wrote part {summand + 1} of the {summands} that add up to {tensor.key}")
        if overlap := _first_overlap(tuple((piece.offset, piece.shape) for piece in pieces)):
            a, b = (pieces[number].rank for number in overlap)
            raise AlignError(f"{where}: the pieces of {tensor.key} from ranks {a} and {b} overlap")
        covered = sum(math.prod(piece.shape) for piece in pieces)
        if covered != tensor.size:
            raise AlignError(f"{where}: {tensor.key} has a gap: ranks wrote {covered:,} of {tensor.size:,} elements")
