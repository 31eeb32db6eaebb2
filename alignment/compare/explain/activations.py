"""A feed-forward block, recomputed from its recorded input and its two or three matrices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View
from alignment.compare.explain.registry import Group, hypothesis

TOKENS = 64  # that are recomputed; an activation treats all alike


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-x)))


def _tanh_gelu(x: np.ndarray, constant: float) -> np.ndarray:
    return np.asarray(x * (1 + np.tanh(constant * (x + 0.044715 * x**3))) / 2)


ACTIVATIONS: tuple[tuple[str, Callable[[np.ndarray], np.ndarray]], ...] = (
    ("silu", lambda x: x * _sigmoid(x)),
    ("gelu", lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2),
    ("gelu (tanh form)", lambda x: _tanh_gelu(x, math.sqrt(2 / math.pi))),
    ("gelu (tanh form)", lambda x: _tanh_gelu(x, 0.79788456)),  # as fused kernels often write it
    ("relu", lambda x: np.maximum(x, 0)),
    ("squared relu", lambda x: np.maximum(x, 0) ** 2),
    ("sigmoid", _sigmoid),
    ("none", lambda x: x),
)
Linear = tuple[np.ndarray, np.ndarray | float]


def _linears(view: View, module: str) -> dict[str, Linear]:
    """By child, its matrix and bias. Empty unless the module has just two or three such children."""
    names = {key.name for key in view.given.tensors if key.kind == "weight" and key.name.startswith(f"{module}.")}
    children = sorted(name.removesuffix(".weight") for name in names if name.endswith(".weight"))
    found = {}
    for child in children if len(children) in (2, 3) else ():
        weight, bias = (read_box(view.parameter(f"{child}.{each}")) for each in ("weight", "bias"))
        if weight is None or weight.ndim != 2:
            return {}
        found[child.removeprefix(f"{module}.")] = weight, 0.0 if bias is None else bias
    return found


def _results(view: View, module: str, x: np.ndarray) -> Iterator[tuple[tuple[str, str], bool, np.ndarray]]:
    """For each activation and each child that it may act on: whether it is the module's output, and the values."""
    linears = _linears(view, module)
    for first, *gated, last in itertools.permutations(linears) if linears else ():
        shape, (down, bias) = linears[first][0].shape, linears[last]
        if shape[1] != x.shape[1] or down.shape[1] != shape[0] or any(linears[n][0].shape != shape for n in gated):
            continue
        before, *up = (x @ linears[name][0].T + linears[name][1] for name in (first, *gated))
        for name, activation in ACTIVATIONS:
            hidden = activation(before) * (up[0] if up else 1.0)
            yield (name, first), False, hidden
            yield (name, first), True, hidden @ down.T + bias


@hypothesis(Group.VALUES, rank=235)
def activation(pair: Pair) -> Cause | None:
    """The tensor is the block's output, or the input of its last matrix."""
    module, is_output = pair.evidence.module, pair.key.kind == "output"
    if pair.key.kind not in ("input", "output") or is_output != (pair.key.name == module) or pair.a.ndim < 2:
        return None
    width = pair.a.shape[-1]
    rows = np.argsort(-np.abs(pair.a - pair.b).reshape(-1, width).max(axis=1))[:TOKENS]
    found = []
    for view in pair.views:
        if (x := pair.beside(view.given, "input", module)) is None:
            return None
        actual, results = view.values.reshape(-1, width)[rows], _results(view, module, x.reshape(-1, x.shape[-1])[rows])
        formulas = [(label, y) for label, whole, y in results if whole == is_output and y.shape == actual.shape]
        if not (best := pair.best(formulas, actual)):
            return None
        found.append((best, {label for label, y in formulas if pair.fits(y, actual)}))
    ((name, child), ours), ((other_name, other_child), theirs) = found
    if ours & theirs:
        return None
    if child != other_child and "none" not in (name, other_name):
        name, other_name = f"{name} of {child}", f"{other_name} of {other_child}"
    return Cause("activation", f"the activation: {pair.each(name, other_name)}")
