"""Gradients that are zero but for rounding, such as that of a bias which a softmax or a norm cancels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from alignment.compare.limits import cancellation
from alignment.compare.measure import SLAB_ELEMENTS
from alignment.compare.sketches import SLACK, factor_of, typical_size
from alignment.dump.dtypes import is_float, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor, slabs
from alignment.result import Row

_FEWEST_FOR_A_PATTERN = 4


def is_proportional(a: Tensor, b: Tensor) -> bool:
    """Whether one is a multiple of the other. Rounding noise never is, however small the two are."""
    if a.is_sketched or b.is_sketched:
        return factor_of(a, b, 0.1 * SLACK) is not None
    for slab in slabs(a.shape, SLAB_ELEMENTS):
        x, y = (tensor.read(slab).astype(np.float64).reshape(-1) for tensor in (a, b))
        if np.count_nonzero((x != 0) & (y != 0)) >= _FEWEST_FOR_A_PATTERN and (x != y).any():
            x, y = x / np.abs(x).max(), y / np.abs(x).max()
            unexplained = np.linalg.norm(y - x * (x @ y) / (x @ x))
            return bool(unexplained <= 0.1 * min(np.linalg.norm(y - x), np.linalg.norm(y)))
    return False


def model_dtypes(dump: Dump) -> dict[str, str]:
    """The dtype in which each parameter takes part in the computation. Its gradient and master copy may be wider."""
    return {key.name: tensor.dtype for key, tensor in dump.tensors.items() if key.kind == "weight"}


def excuse_zero_gradients(reference: Dump, other: Dump, rows: dict[Key, Row]) -> Iterator[Row]:
    """New rows for the failing gradients whose difference is only what rounding leaves of their neighbours' size."""
    failing = [row for key, row in rows.items() if key.kind == "grad" and row.status == "diverged" and not row.problem]
    if not failing:
        return
    members: dict[tuple[int, str], list[Key]] = {}
    for key in rows:
        if key.kind == "grad":
            for module in _modules_around(key.name):
                members.setdefault((key.step, module), []).append(key)
    dtypes = model_dtypes(reference)
    peak: Callable[[Key], float] = functools.cache(lambda key: min(_peak(d.tensors[key]) for d in (reference, other)))
    for row in failing:
        key, a, b = row.key, reference.tensors[row.key], other.tensors[row.key]
        groups = [members[key.step, module] for module in _modules_around(key.name)]
        nearest = next((group for group in groups if len(group) > 1), None)
        if nearest is None or row.below or not (is_float(a.dtype) and row.limit and a.shape == b.shape):
            continue
        floor = cancellation(max(a.dtype, dtypes.get(key.name, a.dtype), key=roundoff))
        scale = max(peak(each) for each in nearest if each != key)
        # A bias sums the same terms as its module's weight, so it has the weight's noise even where it is not zero.
        beside_weight = nearest is groups[0] and len(a.shape) == 1
        size = _peak(a, b) if beside_weight else max(_peak(a), _peak(b))
        if size <= floor * scale and not is_proportional(a, b):
            error, detail = size / scale, "zero but for rounding: judged against the size of the gradients beside it"
            yield row._replace(status="rounding", rel_l2=error, rel_max=error, limit=floor, rule="zero", detail=detail)


def _modules_around(name: str) -> list[str]:
    """The innermost first."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _peak(tensor: Tensor, minus: Tensor | None = None) -> float:
    """The largest magnitude; 0 where it is unknown or not finite. Of a sketch, only the typical one is known."""
    if tensor.is_sketched or (minus and minus.is_sketched):
        return size if math.isfinite(size := typical_size(tensor, minus)) else 0.0
    if not tensor.has_values or not tensor.size:
        return 0.0
    peaks = [
        np.abs(tensor.read(slab).astype(np.float64) - (minus.read(slab) if minus else 0.0)).max()
        for slab in slabs(tensor.shape, SLAB_ELEMENTS)
    ]
    return float(max(peaks)) if np.isfinite(peaks).all() else 0.0
