"""Logged numbers as the tensors of a dump."""

from __future__ import annotations

import math

import numpy as np

from alignment.dump.dtypes import encode
from alignment.dump.keys import Key
from alignment.dump.model import Piece, Tensor
from alignment.dump.readers.history import History
from alignment.dump.readers.series import Column, all_float32
from alignment.dump.readers.terms import LOSS, kind_of


def _dtype(column: Column) -> str:
    """Text has no dtype, and the dtype sets the limit. Rounded digits cannot show more than float32 would."""
    return column.dtype or ("float32" if all_float32(column.values[column.resolution == 0]) else "float64")


def tensors_of(history: History, other: History | None = None) -> dict[Key, Tensor]:
    """Where only `other` has a number, which is then a NaN, there is a tensor without a value to hold against it."""
    tensors = {}
    for term, column in history.columns.items():
        dtype = _dtype(column)
        with np.errstate(over="ignore"):
            raw = encode(column.values, dtype)
        for place, (step, value, resolution) in enumerate(zip(*(each.tolist() for each in column[1:4]), strict=True)):
            key = Key(step, None, kind_of(term), term)
            tensor = tensors[key] = Tensor.of(key, raw[place, ...], dtype, native=column.native, resolution=resolution)
            tensor.pieces[0].finite = math.isfinite(value)
    for term, column in other.columns.items() if other else ():
        for step in column.steps[~np.isfinite(column.values)].tolist():
            key = Key(step, None, kind_of(term), term)
            tensors.setdefault(key, Tensor(key, _dtype(column), (), [Piece((), (), None)], "(not logged)"))
    return {key: tensors[key] for key in sorted(tensors, key=lambda k: (k.step, k.kind, k.name != LOSS, k.name))}
