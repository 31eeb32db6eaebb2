"""Where a rank's tokens lie in the dump, under context parallel or with packed rows.

In a dump each document has a row of its own, with its tokens in order, however the trainer has held them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Document(NamedTuple):
    held: int  # positions, with its padding
    real: int  # those that are recorded. 0: it is all padding, and gets no row


class Share(NamedTuple):
    """A context-parallel rank's part of the tokens."""

    rank: int = 0
    ranks: int = 1
    contiguous: bool = False  # one stretch of the whole row. Otherwise two of each document, which mirror each other

    def of(self, documents: Sequence[Document]) -> np.ndarray:
        """The rank's tokens, as indices into the whole row."""
        ends = np.cumsum([each.held for each in documents])
        if self.contiguous or self.ranks == 1:
            return np.array_split(np.arange(ends[-1]), self.ranks)[self.rank]
        chunks = (np.array_split(each, 2 * self.ranks) for each in np.split(np.arange(ends[-1]), ends[:-1]))
        return np.concatenate([part for each in chunks for part in (each[self.rank], each[-1 - self.rank])])


WHOLE_ROWS = Share()


class Stretch(NamedTuple):
    """Tokens that follow each other both on the rank and in the dump."""

    held: tuple[slice, slice]
    row: int
    position: int


@dataclass(frozen=True, eq=False)
class TokenMap:
    """Each array has the shape of the rank's token ids."""

    rows: np.ndarray  # in the dump
    positions: np.ndarray  # within that row; -1 for padding that is not recorded
    starts: np.ndarray  # the index of the document's first token in the trainer's whole row
    whole: tuple[int, int]  # the dump's rows, and the length of the longest
    tokens: int  # of packed rows, the number in all documents; otherwise 0

    @classmethod
    def of(cls, held: Sequence[Sequence[Document]], share: Share = WHOLE_ROWS, *, packed: bool) -> TokenMap:
        """`held` has the documents in each of the trainer's rows."""
        found, lengths = [], list[int]()
        for documents in held:
            sizes, real = np.array(documents).T
            index, ends = share.of(documents), np.cumsum(sizes)
            number = np.searchsorted(ends, index, side="right")
            starts = (ends - sizes)[number]
            rows = len(lengths) + np.cumsum(real > 0) - 1
            found.append((rows[number], np.where(index - starts < real[number], index - starts, -1), starts))
            lengths += real[real > 0].tolist()
        rows, positions, starts = np.stack(found, axis=1)
        return cls(rows, positions, starts, (len(lengths), max(lengths)), sum(lengths) * packed)

    def stretches(self, first: int, count: int) -> Iterator[Stretch]:
        """Of `count` tokens in each row from `first` on. Their `held` counts from there."""
        window = slice(first, first + count)
        for number, (rows, positions) in enumerate(zip(self.rows[:, window], self.positions[:, window], strict=True)):
            cuts = (np.flatnonzero((np.diff(positions) != 1) | (np.diff(rows) != 0)) + 1).tolist()
            for start, stop in zip([0, *cuts], [*cuts, count], strict=True):
                if positions[start] >= 0:
                    held = slice(number, number + 1), slice(start, stop)
                    yield Stretch(held, int(rows[start]), int(positions[start]))


def documents_of(sizes: Sequence[int], real: Sequence[int] | None = None) -> list[Document]:
    """Without their `real` lengths, the documents of one token at the end are taken for padding."""
    if (
        real is None
        or not 0 < len(real) <= len(sizes)
        or not all(0 < a <= b for a, b in zip(real, sizes, strict=False))
    ):
        real = sizes[: max((number + 1 for number, size in enumerate(sizes) if size > 1), default=1)]
    return [Document(size, real[number] if number < len(real) else 0) for number, size in enumerate(sizes)]


def documents_by_position(positions: np.ndarray) -> list[list[Document]] | None:
    """For each row, if its positions only count up and start again from 0. Padding on the left rules that out."""
    follows = (np.diff(positions) == 1) | (positions[:, 1:] == 0)
    if positions.shape[1] < 2 or not (follows.all() and (positions[:, :2] == (0, 1)).all()):
        return None
    return [documents_of(np.diff([*np.flatnonzero(row == 0), len(row)]).tolist()) for row in positions]
