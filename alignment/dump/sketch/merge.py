"""The sketch of a whole tensor, from those of its pieces. Pieces that have values are sketched here."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from alignment.dump.model import Piece, Tensor
from alignment.dump.sketch.compute import ARITHMETIC_ERROR, SHAPE, Sketch, sketch_of
from alignment.dump.sketch.outliers import Cut, is_all_mask

_UNDERFLOW = 1e-320  # what projections lose among the denormal numbers


def length(projections: np.ndarray) -> float:
    """The L2 norm, which neither overflows nor underflows."""
    return math.hypot(*projections.tolist())


class Part(NamedTuple):
    """Some of a tensor's elements, with zeros in place of the others."""

    projections: np.ndarray  # flat, in float64
    norm: float
    error: float  # of the arithmetic, as a norm
    exact: bool  # the norm was computed from the elements, and is no estimate

    def joined(self, other: Part) -> Part:
        projections, exact = self.projections + other.projections, self.exact and other.exact
        norm = math.hypot(self.norm, other.norm) if exact else length(projections)
        return Part(projections, norm, math.hypot(self.error, other.error), exact)


class Merged(NamedTuple):
    rest: Part
    large: Part  # the masks and outliers
    outliers: int  # their number
    least: float  # roughly, the norm of the smallest of them
    clear: bool  # rounding moves no element from one part to the other

    @property
    def whole(self) -> Part:
        return self.rest.joined(self.large)


def merged_sketch(tensor: Tensor) -> Merged | None:
    """None where a piece has neither a sketch nor values, or is not finite."""
    pieces, sketches = [piece for piece in tensor.pieces if math.prod(piece.shape)], []
    for piece in pieces:
        if (sketch := _sketch_of(tensor, piece)) is None:
            return None
        sketches.append(sketch)
    if tiled := not any(piece.summand for piece in tensor.pieces):
        sketches = _with_masked_pieces_apart(sketches, [math.prod(piece.shape) for piece in pieces])
    cuts = [(sketch.cut, sketch.norms[1]) for sketch in sketches if sketch.cut]
    least = min((cut.least * norm for cut, norm in cuts), default=0.0) * math.sqrt(len(cuts))
    with np.errstate(all="ignore"):
        rest, large = (_part(sketches, number, tiled) for number in (0, 1))
        clear = tiled and all(cut.clear for cut, _ in cuts)
        merged = Merged(rest, large, sum(cut.elements for cut, _ in cuts), least, clear)
        return merged if math.isfinite(4 * (merged.whole.norm + length(merged.whole.projections))) else None


def _sketch_of(tensor: Tensor, piece: Piece) -> Sketch | None:
    if piece.sketch:
        return piece.sketch.read()
    if piece.storage is None or not piece.shape:
        return None
    return sketch_of(tensor.part(piece).read(), tensor.shape, piece.offset, True, tensor.key.phase == "backward")


def _with_masked_pieces_apart(sketches: list[Sketch], counts: list[int]) -> list[Sketch]:
    """A rank whose whole piece is masked cannot tell that by itself, so it is decided here."""
    sizes = [sketch.norms[0] / math.sqrt(count) for sketch, count in zip(sketches, counts, strict=True)]
    smallest, found = min(filter(None, sizes), default=0.0), []
    for sketch, count, size in zip(sketches, counts, sizes, strict=True):
        if is_all_mask(size, smallest):
            projections, norm = np.stack([np.zeros(SHAPE), sketch.projections.sum(axis=0)]), math.hypot(*sketch.norms)
            cut = Cut(0.0, count, sketch.norms[0] / norm, True)
            sketch = Sketch(projections, (0.0, norm), sketch.arithmetic, cut)
        found.append(sketch)
    return found


def _part(sketches: list[Sketch], number: int, tiled: bool) -> Part:
    present = [sketch for sketch in sketches if number < len(sketch.norms)]
    total = sum((sketch.projections[number] for sketch in present), np.zeros(SHAPE)).reshape(-1)
    norm = math.hypot(*(sketch.norms[number] for sketch in present))
    error = math.hypot(*(ARITHMETIC_ERROR[sketch.arithmetic] * sketch.norms[number] for sketch in present))
    return Part(total, norm if tiled else length(total), error + _UNDERFLOW * bool(norm), tiled)
