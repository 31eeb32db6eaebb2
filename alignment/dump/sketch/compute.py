"""Sketching one rank's piece of a tensor, with any array library and on any device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from alignment.dump.dtypes import is_float
from alignment.dump.keys import PARAMETER_KINDS, SUMMARY_KINDS
from alignment.dump.model import Shape
from alignment.dump.sketch import directions, outliers
from alignment.dump.sketch.arrays import NUMPY, Arrays

KEPT_WHOLE = 256  # a piece of at most so many elements is smaller than its sketch
VECTORS_KEPT_WHOLE = 1 << 14  # biases and gains: a tiny share of a model, whose gradient may be nothing but rounding
SHAPE = (directions.ROW_LANES, directions.COLUMN_LANES)
# The error of computing a sketch, as a share of the piece's norm. Several times what the tests measure.
ARITHMETIC_ERROR = {"float32": 1e-6, "float64": 4e-15}
_SAFE_NORMS = {"float32": (1e-12, 1e18), "float64": (1e-140, 1e150)}  # no square that matters leaves the dtype's range
_SAMPLE = 1024


class Sketch(NamedTuple):
    """One part, or two: the ordinary elements, and the masks and outliers."""

    projections: np.ndarray  # [part, *SHAPE]
    norms: tuple[float, ...]  # by part
    arithmetic: str  # the dtype that it was computed in
    cut: outliers.Cut | None = None  # between the two parts


def is_sketched(kind: str, dtype: str, shape: Shape) -> bool:
    """Everything else keeps its values."""
    most = VECTORS_KEPT_WHOLE if kind in PARAMETER_KINDS and len(shape) == 1 else KEPT_WHOLE
    wide = is_float(dtype) and not dtype.startswith("float8")
    return wide and kind not in ("batch", "choice", *SUMMARY_KINDS) and math.prod(shape) > most


def needs_float64(kind: str, dtype: str) -> bool:
    """An update is the small difference of two weights' sketches, so those need the digits too."""
    return dtype == "float64" or kind in ("weight", "updated")


def sketch_of(
    values: Any, whole: Shape, offset: Shape, float64: bool, gradient: bool, arrays: Arrays = NUMPY
) -> Sketch | None:
    """The piece `values` lies at `offset` in `whole`. None if it has a NaN or an Inf, or its norm overflows float64."""
    float64 = float64 or not arrays.has_true_float32()
    with arrays.computing():
        piece = _Piece(arrays.put(values), whole, offset, "float64" if float64 else "float32", arrays)
        parts, cut = [piece.project()], None
        if math.isfinite(norm := parts[0][1]):
            cut = outliers.find_cut(piece.sample(), piece.size, norm, piece.values_above, gradient=gradient)
        if cut:
            large = functools.partial(arrays.above, threshold=cut.threshold)
            parts = [piece.project(lambda block: block - large(block)), piece.project(large)]
    projections, norms = np.stack([each for each, _ in parts]), tuple(norm for _, norm in parts)
    if not (np.isfinite(projections).all() and math.isfinite(sum(norms))):
        return None
    return Sketch(projections, norms, piece.dtype, cut)


def _unchanged(block: Any) -> Any:
    return block


class _Piece:
    """A piece as a matrix, gone through in blocks, which bounds the temporaries."""

    def __init__(self, values: Any, whole: Shape, offset: Shape, dtype: str, arrays: Arrays) -> None:
        *rows, self._width = values.shape
        self.size, self.dtype, self._arrays = math.prod(values.shape), dtype, arrays
        self._matrix, self._first_column = values.reshape([-1, self._width]), offset[-1]
        self._rows = whole[:-1], offset[:-1], tuple(rows)

    def project(self, change: Callable[[Any], Any] = _unchanged) -> tuple[np.ndarray, float]:
        """The projections and the norm of the piece, each block having gone through `change`."""
        projections, norm = self._project(self.dtype, change)
        low, high = _SAFE_NORMS[self.dtype]
        if low <= norm <= high:
            return projections.astype(self.dtype), norm
        peak = float(np.max([self._arrays.get(abs(change(block)).max()) for *_, block in self._blocks("float64")]))
        if not 0 < peak < math.inf:
            return projections.astype(self.dtype), norm
        exponent = min(max(math.frexp(peak)[1], -1000), 1000)
        scale = self._arrays.put(np.array([2.0**-exponent]))
        projections, norm = self._project("float64", lambda block: change(block) * scale)
        with np.errstate(all="ignore"):
            return np.ldexp(projections, exponent), float(np.ldexp(norm, exponent))

    def sample(self) -> np.ndarray:
        stride = max(self.size // _SAMPLE, 1)
        while math.gcd(stride, self._width) > 1:  # so that it visits all columns
            stride += 1
        return self._arrays.get(self._arrays.cast(self._matrix.reshape([-1])[::stride], "float64"))

    def values_above(self, threshold: float) -> Iterator[np.ndarray]:
        for *_, block in self._blocks(self.dtype):
            yield self._arrays.nonzero_values(self._arrays.above(block, threshold))

    def _blocks(self, dtype: str) -> Iterator[tuple[int, int, Any]]:
        width = min(self._width, directions.BLOCK)
        height = min(1 << (self._arrays.block_elements // width).bit_length() - 1, directions.BLOCK)
        for row in range(0, self.size // self._width, height):
            for column in range(0, self._width, width):
                yield row, column, self._arrays.cast(self._matrix[row : row + height, column : column + width], dtype)

    def _project(self, dtype: str, change: Callable[[Any], Any]) -> tuple[np.ndarray, float]:
        arrays, total, squares = self._arrays, 0, 0
        for row, column, block in self._blocks(dtype):
            block, first, skipped = change(block), self._first_column + column, row % directions.BLOCK
            left = directions.of_rows(*self._rows, row - skipped, dtype)[:, skipped : skipped + block.shape[0]]
            right = arrays.put(directions.of_columns(first, first + block.shape[1]))
            total = arrays.cast(arrays.cast(arrays.put(left), dtype) @ block, "float64") @ right + total
            squares = arrays.squares(block) + squares
        return arrays.get(total), math.sqrt(arrays.get(squares))
