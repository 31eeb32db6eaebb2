"""Logged numbers as the tensors of a dump."""

from __future__ import annotations

from typing import cast

import numpy as np

from alignment.dump.dtypes import encode
from alignment.dump.keys import Key
from alignment.dump.model import Tensor
from alignment.dump.readers.history import History
from alignment.dump.readers.series import Column, all_float32
from alignment.dump.readers.terms import LOSS, kind_of
from alignment.dump.scalars import Scalars, ScalarTensors

MOST_AS_OBJECTS = 10_000  # a longer history stays in columns


def tensors_of(history: History, other: History | None = None) -> dict[Key, Tensor]:
    """If only `other` has a number (always a NaN), this side gets a tensor without a value, to compare with it."""
    ours, theirs = history.columns, other.columns if other else {}
    terms = sorted(ours.keys() | theirs.keys(), key=lambda term: (kind_of(term), term != LOSS, term))
    tensors = ScalarTensors([_scalars(term, ours.get(term), theirs.get(term)) for term in terms])
    return dict(tensors) if len(tensors) <= MOST_AS_OBJECTS else cast(dict[Key, Tensor], tensors)


def _scalars(term: str, ours: Column | None, theirs: Column | None) -> Scalars:
    if ours is None:
        assert theirs is not None
        ours = theirs.take(np.arange(0))
    steps = ours.steps
    if theirs and (spoilt := theirs.steps[~np.isfinite(theirs.values)]).size:
        steps = np.union1d(steps, spoilt)
    logged = np.isin(steps, ours.steps)
    values, resolution = np.zeros((2, len(steps)))
    values[logged], resolution[logged] = ours.values, ours.resolution
    # Text has no dtype, and the dtype sets the limit. Rounded digits cannot show more than float32 would.
    dtype = ours.dtype or ("float32" if all_float32(values[resolution == 0]) else "float64")
    with np.errstate(over="ignore"):
        return Scalars(kind_of(term), term, ours.native, dtype, steps, encode(values, dtype), resolution, logged)
