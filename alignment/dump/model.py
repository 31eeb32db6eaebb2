"""A dump in memory: logical tensors, each assembled on demand from the pieces that ranks wrote."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from alignment.dump.dtypes import DTYPES, decode, is_float
from alignment.dump.keys import Key
from alignment.dump.recent import Recent
from alignment.errors import AlignError

if TYPE_CHECKING:
    from alignment.dump.sketch.stored import StoredSketch

Shape = tuple[int, ...]
Slab = tuple[slice, ...]

MAX_AXES = 32  # numpy 1's own limit
MAX_ELEMENTS = 1 << 48
_MANY_PIECES, _SMALL = 16, 1 << 20
_RECENT = Recent()


def parse_sizes(values: object) -> Shape:
    """A list of sizes or positions from a file. ValueError for anything else."""
    if type(values) is list:
        for value in values:
            if type(value) is not int or value < 0:
                break
        else:
            return tuple(values)
    raise ValueError(f"{values!r:.80} is not a list of sizes")


def parse_shape(values: object) -> Shape:
    """A shape from a file. Each size must fit numpy's limits, even if another size is zero."""
    shape = parse_sizes(values)
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"the shape {values!r:.80} exceeds the limit of {MAX_AXES} axes or {MAX_ELEMENTS:,} elements")
    return shape


class Storage(Protocol):
    def read(self, start: int, stop: int) -> np.ndarray:
        """Stored elements `start` to `stop` in C order, as a flat array that callers do not modify."""


@dataclass(slots=True)
class FileStorage:
    path: Path
    offset: int
    dtype: np.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty(stop - start, self.dtype)
        pending, position = out.view(np.uint8).data, self.offset + start * self.dtype.itemsize
        try:
            file = os.open(self.path, os.O_RDONLY)
            try:
                while pending:
                    count = os.preadv(file, [pending], position)
                    if not count:
                        raise AlignError(f"{self.path}: truncated: it ends inside a tensor")
                    pending, position = pending[count:], position + count
            finally:
                os.close(file)
        except OSError as error:
            raise AlignError(f"{self.path}: {error.strerror}") from None
        return out


class ArrayStorage:
    def __init__(self, raw: np.ndarray) -> None:
        self._flat = raw.reshape(-1)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._flat[start:stop]


@dataclass(slots=True)
class Piece:
    """One rank's box of a tensor. Pieces with different `summand` numbers add up."""

    shape: Shape
    offset: Shape
    storage: Storage | None  # None when only a digest or a sketch was kept
    digest: str | None = None
    finite: bool | None = None
    rank: int = 0
    summand: int = 0
    sketch: StoredSketch | None = None  # of the piece in its place in the whole

    @property
    def box(self) -> Slab:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


@dataclass(slots=True)
class Tensor:
    key: Key
    dtype: str
    shape: Shape
    pieces: list[Piece]  # for each summand, boxes that tile the shape exactly, or overhang it after `cropped`
    native: str = ""  # the framework's own name
    sequence_axes: Shape = ()
    owner: str | None = None  # the module whose code produced it, where its name and kind would mislead
    copies: list[tuple[Piece, Piece]] = field(default_factory=list)  # (piece in use, another rank's copy of it)
    resolution: float = 0.0  # for a number that was printed rounded: one unit in its last digit
    lengths: Shape = ()  # of packed rows: each row's tokens, along axis 1. What follows them reads as `key.blank`

    @classmethod
    def of(cls, key: Key, raw: np.ndarray, dtype: str | None = None, **fields: Any) -> Tensor:
        """A tensor held in memory. `raw` is stored elements: bit patterns when `dtype` is bf16 or fp8."""
        dtype = dtype or raw.dtype.name
        storage = ArrayStorage(np.asarray(raw, DTYPES[dtype].storage))
        return cls(key, dtype, raw.shape, [Piece(raw.shape, (0,) * raw.ndim, storage)], **fields)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_values(self) -> bool:
        return all(piece.storage is not None for piece in self.pieces)

    @property
    def is_sketched(self) -> bool:
        """Whether a sketch stands in for the values of some piece."""
        return any(piece.sketch for piece in self.pieces)

    @property
    def is_measurable(self) -> bool:
        """Whether every piece has values or a sketch, so that a distance can be measured."""
        return all(piece.storage is not None or piece.sketch for piece in self.pieces)

    @property
    def digest(self) -> str | None:
        """The digest of the whole, which exists only where one rank held all of it."""
        return self.pieces[0].digest if len(self.pieces) == 1 else None

    @property
    def digests(self) -> dict[tuple[int, Shape], str | None] | None:
        """Each piece's digest by its summand and offset; None unless all have one."""
        digests = {(piece.summand, piece.offset): piece.digest for piece in self.pieces}
        return digests if all(digests.values()) else None

    @property
    def finite(self) -> bool | None:
        """What the writer recorded; None where it did not say."""
        flags = {piece.finite for piece in self.pieces}
        return False if False in flags else None if None in flags else True

    def part(self, piece: Piece) -> Tensor:
        """One piece as a tensor of its own."""
        alone = Piece(piece.shape, (0,) * len(piece.shape), piece.storage, piece.digest, piece.finite, piece.rank)
        alone.sketch = piece.sketch  # it still depends on the place, so it compares only with a copy's
        return Tensor(self.key, self.dtype, piece.shape, [alone], self.native, self.sequence_axes, self.owner)

    def cropped(self, shape: Shape) -> Tensor:
        """The start of the tensor along each axis. The pieces' digests and sketches do not apply to it."""
        pieces = [replace(piece, digest=None, sketch=None) for piece in self.pieces]
        return replace(self, shape=shape, pieces=pieces, copies=[])

    def read(self, slab: Slab | None = None) -> np.ndarray:
        """Decoded values of the whole tensor or of any box in it. `slabs` gives those that waste no reading."""
        piece = self.pieces[0]
        if self.lengths:
            slab = slab or tuple(slice(0, size) for size in self.shape)
            values = self._assemble(slab)
            values[~self.held(slab)] = self.key.blank
            return values
        if len(self.pieces) == 1 and slab is None and piece.storage and piece.shape == self.shape:
            return decode(piece.storage.read(0, self.size), self.dtype).reshape(self.shape)  # the usual case, quickly
        slab = slab or tuple(slice(0, size) for size in self.shape)
        if len(self.pieces) == 1:
            return self._read_box(piece, slab)
        if len(self.pieces) >= _MANY_PIECES and self.size <= _SMALL:
            whole = tuple(slice(0, size) for size in self.shape)
            return np.array(_RECENT.get(self.pieces, self.shape, lambda: self._assemble(whole))[slab])
        return self._assemble(slab)

    def held(self, slab: Slab) -> np.ndarray:
        """Of packed rows: by row and position in the box, whether there is a token."""
        return np.asarray(np.arange(slab[1].start, slab[1].stop) < np.array(self.lengths)[slab[0], None])

    def _assemble(self, slab: Slab) -> np.ndarray:
        shape, origin = tuple(axis.stop - axis.start for axis in slab), [axis.start for axis in slab]
        summed = any(piece.summand for piece in self.pieces)
        plain = decode(np.zeros(0, DTYPES[self.dtype].storage), self.dtype).dtype
        out = np.zeros(shape, np.float64 if summed and is_float(self.dtype) else plain)
        if self.lengths and self.key.kind == "choice":
            out[...] = self.key.blank
        for piece in self.pieces:
            overlap = []
            for axis, start, size in zip(slab, piece.offset, piece.shape, strict=True):
                overlap.append(slice(max(axis.start, start), min(axis.stop, start + size)))
                if overlap[-1].start >= overlap[-1].stop:
                    break
            else:
                target, values = _shift(overlap, origin), self._read_box(piece, _shift(overlap, piece.offset))
                out[target] = out[target] + values if summed else values
        return out

    def _read_box(self, piece: Piece, box: Slab) -> np.ndarray:
        if piece.storage is None:
            raise AlignError(
                f"{self.key}: only its {'sketch' if piece.sketch else 'digest'} was captured, not its values"
            )
        shape = tuple(axis.stop - axis.start for axis in box)
        if shape == piece.shape:
            return decode(piece.storage.read(0, math.prod(shape)), self.dtype).reshape(shape)
        first = last = 0
        for axis, size in zip(box, piece.shape, strict=True):
            first, last = first * size + axis.start, last * size + axis.stop - 1
        count = math.prod(shape)
        raw = piece.storage.read(first, last + 1) if count else np.empty(0, DTYPES[self.dtype].storage)
        if raw.size > count:  # the box is not contiguous in the piece
            strides = [raw.strides[0] * math.prod(piece.shape[axis + 1 :]) for axis in range(len(shape))]
            raw = np.lib.stride_tricks.as_strided(raw, shape, strides).copy()
        return decode(raw, self.dtype).reshape(shape)


def _shift(box: Sequence[slice], origin: Sequence[int]) -> Slab:
    return tuple([slice(axis.start - zero, axis.stop - zero) for axis, zero in zip(box, origin, strict=True)])


def slabs(shape: Shape, elements: int) -> Iterator[Slab]:
    """Cover `shape` in C order with boxes of at most `elements`.

    Each is contiguous in the whole and therefore in every piece, so it costs one read a piece.
    """
    whole = tuple(slice(0, size) for size in shape)
    if math.prod(shape) <= elements:
        yield whole
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= elements)
    rows = elements // math.prod(shape[axis + 1 :])
    for prefix in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            lead = (slice(i, i + 1) for i in prefix)
            yield (*lead, slice(start, min(start + rows, shape[axis])), *whole[axis + 1 :])


class LeftOut(NamedTuple):
    """A part of the input that is not compared."""

    text: str  # names it and says why
    matters: bool  # it could have changed the answer, so agreement in the rest is no pass


@dataclass
class Dump:
    path: Path
    tensors: dict[Key, Tensor]  # in execution order
    format: str = "dump"
    # Provenance. Keys that comparing reads: `side`, `precision`, and `parallel` ({"tp": 2, ...}).
    info: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # module name -> {"eps": 1e-5, ...}
    files: list[Path] = field(default_factory=list)  # those that were read, where `path` alone does not say
    left_out: list[LeftOut] = field(default_factory=list)
    # Parameter name -> `role` (trained, frozen or buffer), and `paired`, which says how it got that name.
    parameters: dict[str, dict[str, str]] = field(default_factory=dict)
    unpaired: dict[Key, Tensor] = field(default_factory=dict)  # set aside because the other side has no such tap
    saved: dict[Key, Tensor] = field(default_factory=dict)  # what a resumed run held before saving, by the later key
    padding_gradients: frozenset[Key] = frozenset()  # not zero at padding that a packed side lacks, which was cut off

    @property
    def steps(self) -> list[int]:
        return sorted({key.step for key in self.tensors})

    @property
    def losses(self) -> dict[int, float]:
        """The main loss of each step that has one."""
        return {
            key.step: float(tensor.read().item())
            for key, tensor in self.tensors.items()
            if key[1:] == (None, "loss", "loss") and tensor.size == 1 and tensor.has_values
        }
