"""Small synthetic dumps, in each precision, with the noise that precision has."""

import sys
from pathlib import Path

import numpy as np
import pytest

from alignment.compare.explain import Evidence, explain
from alignment.compare.judge import judge
from alignment.dump.dtypes import encode, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor


class Scene:
    """Two dumps under construction. Each side's floats get an error of their own before they are stored."""

    def __init__(self, dtype):
        self.dtype, self.rng = dtype, np.random.default_rng(0)
        self.dumps = [Dump(Path(side), {}, info={"side": side}) for side in ("torch", "paddle")]

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def tensor(self, key, values, dtype=None, exact=False, **fields):
        values = np.asarray(values)
        if values.dtype.kind != "f":
            return Tensor.of(key, values.astype(np.int64), **fields)
        dtype = dtype or self.dtype
        noisy = values if exact else values * (1 + roundoff(dtype) / 2 * self.rng.standard_normal(values.shape))
        return Tensor.of(key, encode(noisy, dtype), dtype, **fields)

    def add(self, kind, name, a, b=None, *, step=1, micro=0, **fields):
        """Without `b`, both sides hold the very same tensor. Returns the stored values of the reference."""
        whole_step = kind in ("weight", "grad", "updated", "optimizer")
        key = Key(step, None if whole_step else micro, kind, name)
        if not whole_step and np.ndim(a) > 1:
            fields.setdefault("sequence_axes", (1,))
        first = self.dumps[0].tensors[key] = self.tensor(key, a, **fields)
        self.dumps[1].tensors[key] = first if b is None else self.tensor(key, b, **fields)
        return first.read().astype(np.float64)

    def batch(self, lengths=(20, 24), prompt=5, micro=0):
        mask = np.arange(24) < np.array(lengths)[:, None]
        labels = np.where(mask & (np.arange(24) >= prompt), 7, -100)
        self.add("batch", "attention_mask", mask, micro=micro)
        self.add("batch", "labels", labels, micro=micro)
        return labels >= 0

    def settings(self, module, a, b=None):
        self.dumps[0].settings[module], self.dumps[1].settings[module] = a, b or a

    def cause(self, module="m", limit=None):
        rows = judge(*self.dumps, *([lambda *_: limit] if limit else []))
        rows = [row for row in rows if row.status not in ("bitwise", "rounding")]
        return explain(Evidence(*self.dumps, ("torch", "paddle"), module, rows, True))


@pytest.fixture(params=["float64", "float32", "bfloat16"])
def scene(request):
    return Scene(request.param)


@pytest.fixture(params=["float64", "float32"])
def wide(request):
    return Scene(request.param)


@pytest.fixture
def lifted():
    return Scene("float64")


@pytest.fixture(scope="session")
def make_scene():
    return Scene


@pytest.fixture(scope="session")
def benchmark():
    """The seeded faults live outside the product, and outside the import path."""
    root = str(Path(__file__).parents[2] / "benchmarks")
    sys.path.insert(0, root)
    try:
        from faults import catalogue, scoring
    finally:
        sys.path.remove(root)
    return catalogue, scoring
