"""Gradients that are zero except for rounding, such as the gradient of a bias that a softmax or a norm cancels.

Such a gradient passes (`rule: zero`) if it is no larger than what rounding leaves of its module's weight gradient:
4e-12 of that in float64, 2e-6 in float32, and two roundings in 16 bits. The result lists these as untested.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterator

import numpy as np

from alignment.compare.limits import cancellation
from alignment.compare.measure import SLAB_ELEMENTS
from alignment.compare.sketches import SLACK, factor_of, typical_size
from alignment.dump.dtypes import is_float, roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor, slabs
from alignment.result import Row

_FEWEST_FOR_A_PATTERN, _FEWEST_MAGNITUDES = 4, 12


def are_related(a: Tensor, b: Tensor) -> bool:
    """Whether one is a multiple of the other, or has the same magnitudes. That is never true of rounding noise."""
    if a.is_sketched or b.is_sketched:
        return factor_of(a, b, 0.1 * SLACK) is not None
    for slab in slabs(a.shape, SLAB_ELEMENTS):
        x, y = (tensor.read(slab).astype(np.float64).reshape(-1) for tensor in (a, b))
        if np.count_nonzero((x != 0) & (y != 0)) >= _FEWEST_FOR_A_PATTERN and (x != y).any():
            x, y = x / np.abs(x).max(), y / np.abs(x).max()
            gap = min(np.linalg.norm(y - x), np.linalg.norm(y))
            scaled = np.linalg.norm(y - x * (x @ y) / (x @ x)) <= 0.1 * gap
            # Noise of few distinct values, or of very many, has much the same magnitudes by chance.
            varied = len(np.unique(np.abs(x))) >= _FEWEST_MAGNITUDES
            reordered = np.linalg.norm(np.sort(np.abs(x)) - np.sort(np.abs(y))) <= 0.1 * gap / math.sqrt(x.size)
            return bool(scaled or (varied and reordered))
    return False


def model_dtypes(dump: Dump) -> dict[str, str]:
    """The dtype in which each parameter takes part in the computation. Its gradient and master copy may be wider."""
    return {key.name: tensor.dtype for key, tensor in dump.tensors.items() if key.kind == "weight"}


def excuse_zero_gradients(
    reference: Dump, other: Dump, rows: dict[Key, Row], proven: Container[Key] = ()
) -> Iterator[Row]:
    """New rows for the failing gradients that differ only by rounding at the size of the gradients beside them.

    A real gradient can be that small too, as LoRA's are at first. So this needs a bias beside its module's weight,
    or float64, or a lifted run that has `proven` the gradient to be zero.
    """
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
        dtype = max(a.dtype, dtypes.get(key.name, a.dtype), key=roundoff)
        floor, scale = cancellation(dtype), max(peak(each) for each in nearest if each != key)
        # A bias sums the same terms as its module's weight, so it has the weight's noise even where it is not zero.
        beside_weight = nearest is groups[0] and len(a.shape) == 1
        is_cut = not peak(key) and roundoff(dtype) > roundoff("float32")
        if not (key in proven or dtype == "float64" or (beside_weight and not is_cut)):
            continue
        size = _peak(a, b) if beside_weight else max(_peak(a), _peak(b))
        if size <= floor * scale and not are_related(a, b):
            error, detail = size / scale, "zero except for rounding: judged against the size of the gradients beside it"
            yield row._replace(status="rounding", rel_l2=error, rel_max=error, limit=floor, rule="zero", detail=detail)


def _modules_around(name: str) -> list[str]:
    """The innermost first."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _peak(tensor: Tensor, minus: Tensor | None = None) -> float:
    """The largest magnitude; 0 if it is unknown or not finite. A sketch gives only the typical magnitude."""
    if tensor.is_sketched or (minus and minus.is_sketched):
        return size if math.isfinite(size := typical_size(tensor, minus)) else 0.0
    if not tensor.has_values or not tensor.size:
        return 0.0
    peaks = [
        np.abs(tensor.read(slab).astype(np.float64) - (minus.read(slab) if minus else 0.0)).max()
        for slab in slabs(tensor.shape, SLAB_ELEMENTS)
    ]
    return float(max(peaks)) if np.isfinite(peaks).all() else 0.0
