"""Finding a unit in the source by its values: as a whole tensor, or line by line."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from alignment.dump.model import Tensor
from alignment.pairing.equality import is_readable, narrower, rounded, sample_agrees
from alignment.pairing.held import Part, Parts, Unit, as_matrix, without_ones
from alignment.pairing.words import parent

_RUN = 16  # a line is known by so many values at its start
_MIX = np.random.default_rng(0).integers(1 << 62, size=_RUN, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
# From a neighbour of a line that was not found: how far away it is among our lines, and among the source's.
_NEIGHBOURS = ((1, 1), (2, 1), (1, 2), (3, 1), (1, 3))
_NOWHERE = -1


class _Sheet(NamedTuple):
    """The rows or the columns of one matrix in the source."""

    source: str
    plane: int | None
    axis: int
    lines: int


class _Table(NamedTuple):
    """Fingerprints in rising order, and the sheet and line of each. Those that occur twice are left out."""

    prints: np.ndarray
    sheets: np.ndarray
    lines: np.ndarray


def _fingerprints(lines: np.ndarray, dtype: str) -> np.ndarray:
    bits = rounded(lines[:, :_RUN], dtype).view(np.uint32).astype(np.uint64)
    return ((bits ^ (bits >> np.uint64(15))) * _MIX[: bits.shape[1]]).sum(axis=1, dtype=np.uint64)


def _first_row(tensor: Tensor) -> np.ndarray:
    lead = (slice(0, 1) for _ in tensor.shape[:-1])
    return tensor.read((*lead, slice(0, min(_RUN, tensor.shape[-1])))).reshape(1, -1)


class Search:
    """Indexes only what a unit can be part of, and only when one asks."""

    def __init__(self, source: Mapping[str, Tensor], claimed: Container[str]) -> None:
        self._source = source
        self._free = {name: t for name, t in source.items() if name not in claimed and t.shape and is_readable(t)}
        self._by_size = collections.defaultdict(list)
        for name, tensor in self._free.items():
            self._by_size[tensor.size].append(name)
        self._sheets: list[_Sheet] = []
        self._corners = functools.cache(self._index_corners)
        self._tables = functools.cache(self._index_lines)
        self._lines_of = functools.lru_cache(maxsize=8)(self._read_sheet)

    def whole(self, unit: Unit) -> list[Part]:
        """Every source tensor that the unit equals, as it is or transposed."""
        values, dtype, found = unit.read(), unit.entry.held.dtype, {}
        for transposed in (False, True) if values.ndim == 2 else (False,):
            ours = values.T if transposed else values
            for (common, width), names in self._corners(dtype, values.size).items():
                for name in names.get(int(_fingerprints(ours.flat[:width].reshape(1, -1), common)[0]), ()):
                    tensor = self._free[name]
                    alike = without_ones(tensor.shape) == without_ones(ours.shape)
                    if name not in found and alike and sample_agrees(ours.reshape(tensor.shape), dtype, tensor):
                        found[name] = Part(name, transposed=transposed)
        return list(found.values())

    def drop(self, name: str) -> None:
        """Keep a tensor that has been found whole out of the index of lines."""
        self._free.pop(name, None)

    def lines(self, unit: Unit) -> Parts:
        """A place for every row or for every column of the unit, or nothing."""
        if len(unit.shape) not in (1, 2):
            return ()
        matrix, dtype = unit.read().reshape(as_matrix(unit.shape)), unit.entry.held.dtype
        tries = []
        for axis, lines in enumerate((matrix, matrix.T)):
            if lines.shape[1] > 2 or (len(unit.shape) == 1 and axis):
                sheets, places = self._look_up(lines, dtype)
                tries.append((float((sheets != _NOWHERE).mean()), -axis, lines, sheets, places))
                if tries[-1][0] == 1:
                    break
        for share, axis, lines, sheets, places in sorted(tries, key=lambda each: each[:2], reverse=True):
            sure = share >= 0.25 if lines.shape[1] > 1 else _in_runs(sheets, places)
            if sure and self._complete(lines, dtype, sheets, places):
                return self._parts(-axis, sheets, places)
        return ()

    def _index_corners(self, dtype: str, size: int) -> dict[tuple[str, int], dict[int, list[str]]]:
        index: dict[tuple[str, int], dict[int, list[str]]] = {}
        for name in self._by_size[size]:
            common, row = narrower(dtype, self._source[name].dtype), _first_row(self._source[name])
            index.setdefault((common, row.size), {}).setdefault(int(_fingerprints(row, common)[0]), []).append(name)
        return index

    def _sheets_of(self, name: str, length: int) -> Iterator[_Sheet]:
        shape = self._source[name].shape
        if len(shape) <= 3 and (length > 1 or len(shape) == 1):
            matrix = as_matrix(shape)[-2:]
            for axis in (axis for axis in (0, 1) if matrix[1 - axis] == length):
                for plane in range(shape[0]) if len(shape) == 3 else (None,):
                    yield _Sheet(name, plane, axis, matrix[axis])

    def _read_sheet(self, sheet: _Sheet) -> np.ndarray:
        """The start of each line."""
        tensor = self._source[sheet.source]
        box = [slice(0, size) for size in as_matrix(tensor.shape)[-2:]]
        box[1 - sheet.axis] = slice(0, min(_RUN, box[1 - sheet.axis].stop))
        lead = [] if sheet.plane is None else [slice(sheet.plane, sheet.plane + 1)]
        values = tensor.read(tuple(lead + box)[-len(tensor.shape) :]).reshape([axis.stop for axis in box])
        return values.T if sheet.axis else values

    def _index_lines(self, dtype: str, length: int) -> dict[str, _Table]:
        columns = collections.defaultdict(list)
        for name, tensor in self._free.items():
            common = narrower(dtype, tensor.dtype)
            for sheet in self._sheets_of(name, length):
                prints = _fingerprints(self._read_sheet(sheet), common)
                columns[common].append((prints, np.full(sheet.lines, len(self._sheets)), np.arange(sheet.lines)))
                self._sheets.append(sheet)
        tables = {}
        for common, rows in columns.items():
            prints, sheets, lines = map(np.concatenate, zip(*rows, strict=True))
            _, first, counts = np.unique(prints, return_index=True, return_counts=True)
            if (once := first[counts == 1]).size:
                tables[common] = _Table(prints[once], sheets[once], lines[once])
        return tables

    def _look_up(self, lines: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        sheets, places = np.full((2, len(lines)), _NOWHERE)
        for common, table in self._tables(dtype, lines.shape[1]).items():
            prints = _fingerprints(lines, common)
            _, inverse, counts = np.unique(prints, return_inverse=True, return_counts=True)
            at = np.minimum(np.searchsorted(table.prints, prints), len(table.prints) - 1)
            hit = (table.prints[at] == prints) & (counts[inverse] == 1)
            sheets[hit], places[hit] = table.sheets[at[hit]], table.lines[at[hit]]
        return sheets, places

    def _complete(self, lines: np.ndarray, dtype: str, sheets: np.ndarray, places: np.ndarray) -> bool:
        """Place the lines that were not found, which a fault has changed or which occur twice, beside the others."""
        if (sheets != _NOWHERE).all():
            return True
        taken = set(zip(sheets.tolist(), places.tolist(), strict=True))
        for by_value in (True, False):
            for order in (1, -1):
                for hole in np.flatnonzero(sheets == _NOWHERE)[::order]:
                    options = [each for each in self._beside(hole, sheets, places) if each not in taken]
                    scores = [self._agreement(lines[hole], dtype, *each) for each in options]
                    if options and (max(scores) >= 0.5 or not by_value):
                        sheets[hole], places[hole] = best = options[scores.index(max(scores))]
                        taken.add(best)
            if by_value and self._fill_from_sibling(lines.shape[1], sheets, places):
                break
        return bool((sheets != _NOWHERE).all())

    def _beside(self, hole: int, sheets: np.ndarray, places: np.ndarray) -> Iterator[tuple[int, int]]:
        for ours, theirs in _NEIGHBOURS:
            for sign in (1, -1):
                if 0 <= (near := hole - sign * ours) < len(sheets) and sheets[near] != _NOWHERE:
                    place = int(places[near]) + sign * theirs
                    if 0 <= place < self._sheets[sheets[near]].lines:
                        yield int(sheets[near]), place

    def _agreement(self, line: np.ndarray, dtype: str, number: int, place: int) -> float:
        sheet = self._sheets[number]
        common = narrower(dtype, self._source[sheet.source].dtype)
        return float((rounded(line[:_RUN], common) == rounded(self._lines_of(sheet)[place], common)).mean())

    def _fill_from_sibling(self, length: int, sheets: np.ndarray, places: np.ndarray) -> bool:
        """A whole member of a fused weight may have changed. It is the one beside the others that has its size."""
        holes = np.flatnonzero(sheets == _NOWHERE)
        found = [self._sheets[number] for number in np.unique(sheets[sheets != _NOWHERE])]
        names, first = {sheet.source for sheet in found}, found[0]
        home = parent(parent(first.source)) if first.source.endswith(".weight") else parent(first.source)
        options = [
            sheet
            for name in self._free
            if name not in names and (not home or name.startswith(f"{home}."))
            for sheet in self._sheets_of(name, length)
            if sheet[1:] == (first.plane, first.axis, len(holes))
        ]
        if len(options) == 1:
            sheets[holes], places[holes] = len(self._sheets), np.arange(len(holes))
            self._sheets.append(options[0])
        return len(options) == 1

    def _parts(self, axis: int, sheets: np.ndarray, places: np.ndarray) -> Parts:
        parts = []
        for number in dict.fromkeys(sheets.tolist()):
            sheet, ours = self._sheets[number], np.flatnonzero(sheets == number)
            ours = ours[np.argsort(places[ours])]
            part = Part(sheet.source, sheet.plane, axis != sheet.axis)
            if not (len(ours) == len(sheets) == sheet.lines and (np.diff(ours) == 1).all()):
                part = part._replace(axis=sheet.axis, ours=tuple(ours.tolist()), theirs=tuple(places[ours].tolist()))
            parts.append(part)
        return tuple(parts)


def _in_runs(sheets: np.ndarray, places: np.ndarray) -> bool:
    """Single numbers are equal by chance too, but then they do not follow one another."""
    found = sheets != _NOWHERE
    steps = np.concatenate([[0], *(np.diff(places[sheets == number]) for number in np.unique(sheets[found]))])
    return int(((steps > 0) & (steps <= 3)).sum()) >= max(2, math.ceil(0.4 * len(sheets)))
