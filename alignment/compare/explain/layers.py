"""Recomputing a module from its recorded input and weights, when the reference shows what kind of module it is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import AS_GOOD, Pair, View, norm, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.explain.rounding import narrower_types, rounded


class Operands(NamedTuple):
    x: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | float


def _operands(pair: Pair, view: View, axes: int) -> Operands | None:
    """The input, a weight with that many axes, and the bias if there is one."""
    name, weight = pair.key.name, view.parameter(f"{pair.key.name}.weight")
    if pair.key.kind != "output" or weight is None or len(weight.shape) != axes or not pair.a.ndim:
        return None
    x, values, bias = pair.beside(view.given, "input"), read_box(weight), read_box(view.parameter(f"{name}.bias"))
    if x is None or values is None or (x.shape[-1], pair.a.shape[-1]) != (values.shape[-1], len(values)):
        return None
    return Operands(x, values, bias if bias is not None and bias.shape == values.shape[:1] else 0.0)


class Norm(NamedTuple):
    statistic: str
    gain: str
    place: str
    eps: float


def _norms(pair: Pair, view: View) -> Iterator[tuple[Norm, np.ndarray]]:
    if not (operands := _operands(pair, view, axes=1)):
        return
    x, weight, bias = operands
    statistics = {"root mean square": x, "mean and variance": x - x.mean(axis=-1, keepdims=True)}
    gains = {"weight": weight, "1 + weight": 1 + weight, "none": np.ones_like(weight)}
    for (statistic, centred), (gain, factors) in itertools.product(statistics.items(), gains.items()):
        variance, unscaled = np.square(centred).mean(axis=-1, keepdims=True), centred * factors
        scales = slope(view.values - bias, unscaled, axis=-1)
        if scales.any() and pair.close(scales * unscaled + bias, view.values):
            for place, root in (("inside the root", 2), ("outside the root", 1)):
                eps, values = _fit_eps(pair, view, unscaled, variance ** (root / 2), scales, root, bias)
                yield Norm(statistic, gain, place, eps), values


def _fit_eps(
    pair: Pair,
    view: View,
    unscaled: np.ndarray,
    size: np.ndarray,
    scales: np.ndarray,
    root: int,
    bias: np.ndarray | float,
) -> tuple[float, np.ndarray]:
    """Each row's scale is (size + eps) ** (-1 / root). Small rows show eps best, so they weigh most."""

    def predict(eps: float) -> np.ndarray:
        return np.asarray(unscaled / np.maximum(size + eps, np.finfo(float).tiny) ** (1 / root) + bias)

    live = scales != 0
    inverse = np.abs(scales[live]) ** -root
    eps = max(0.0, float(np.average(inverse - size[live], weights=np.square(inverse.min() / inverse))))
    best = norm(predict(eps) - view.values)
    for guess in (view.setting(pair.key.name, "eps"), 0.0):
        if guess is not None and pair.as_good(norm(predict(guess) - view.values), best, view.values):
            return guess, predict(guess)
    eps = pair.shorten(eps, predict, view.values)
    return eps, predict(eps)


def _is_usual(eps: float) -> bool:
    """Whether people would choose this epsilon.

    Scaling the input by c has the same effect as eps / c**2, so an unusual value does not prove another epsilon.
    """
    usual = (float(f"{eps:.1e}"), 2.0 ** round(math.log2(eps))) if eps else (0.0,)
    return any(math.isclose(eps, each, rel_tol=1e-6) for each in usual)


@hypothesis(Group.VALUES, rank=110)
def norm_formula(pair: Pair) -> Cause | None:
    first = pair.best(_norms(pair, pair.reference), pair.a)
    formulas = list(_norms(pair, pair.other)) if first else []
    second = pair.best(formulas, pair.b)
    if not first or not second or first == second:
        return None
    if first in dict(formulas) and pair.fits(dict(formulas)[first], pair.b):
        return None  # one formula gives both sides, so it is their inputs that differ
    # Where all rows are about one size, an epsilon mimics a constant factor.
    settings = tuple(view.setting(pair.key.name, "eps") for view in pair.views)
    declared = first.eps != second.eps and (first.eps, second.eps) == settings
    if not declared and norm(dict(formulas)[second] - pair.b) * AS_GOOD >= norm(
        slope(pair.b, pair.a) * pair.a - pair.b
    ):
        return None
    for field, subject in (("statistic", "norm statistic"), ("gain", "norm gain"), ("place", "norm epsilon")):
        if getattr(first, field) != getattr(second, field):
            return Cause("norm", f"{subject}: {pair.each(getattr(first, field), getattr(second, field))}")
    if not all(form.eps == own or _is_usual(form.eps) for form, own in zip((first, second), settings, strict=True)):
        return None
    values = (number(form.eps) if form.eps else "too small to show" for form in (first, second))
    return Cause(
        "epsilon", f"norm epsilon: {pair.each(*values)}" + ("" if declared else " (inferred from the tensors)")
    )


@hypothesis(Group.VALUES, rank=240)
def linear_formula(pair: Pair) -> Cause | None:
    def formulas(view: View) -> Iterator[tuple[str, np.ndarray]]:
        if not (operands := _operands(pair, view, axes=2)):
            return
        x, weight, bias = operands
        yield "as recorded", x @ weight.T + bias
        if weight.shape[0] == weight.shape[1]:
            yield "with the weight transposed", x @ weight + bias

    return pair.contrast("transpose", "the product of input and weight", formulas)


@hypothesis(Group.LOST_PRECISION, rank=30)
@hypothesis(Group.VALUES, rank=250)
def rounded_operands(pair: Pair) -> Cause | None:
    def formulas(view: View) -> Iterator[tuple[str, np.ndarray]]:
        if not (operands := _operands(pair, view, axes=2)):
            return
        x, weight, bias = operands
        yield "unrounded", x @ weight.T + bias
        for dtype in narrower_types(pair):
            narrow_x, narrow_weight = rounded(x, dtype), rounded(weight, dtype)
            if pair.error * norm(x) / 8 <= max(
                norm(narrow_x - x), norm(narrow_weight - weight) * norm(x) / norm(weight)
            ):
                yield f"the input rounded to {dtype}", narrow_x @ weight.T + bias
                yield f"the weight rounded to {dtype}", x @ narrow_weight.T + bias
                yield f"both rounded to {dtype}", narrow_x @ narrow_weight.T + bias

    return pair.contrast("narrow-dtype", "the product's operands", formulas)


@hypothesis(Group.VALUES, rank=230)
def routing_weights(pair: Pair) -> Cause | None:
    """Whether a router's weights for the chosen experts follow its scores with the bias, or without it."""

    def formulas(view: View) -> Iterator[tuple[str, np.ndarray]]:
        scores = pair.beside(view.dump, "scores") if pair.key.kind == "output" else None
        chosen = view.values != 0
        if scores is None or scores.shape != chosen.shape or chosen.sum() < 2 * chosen.any(axis=-1).sum():
            return
        for name, vector in view.vectors(pair.key.name, scores.shape[-1]):
            for label, source in ((f"with {name}", scores), (f"without {name}", scores - vector)):
                yield label, slope(view.values, source * chosen, axis=-1) * source * chosen

    return pair.contrast("bias", "the weights follow the scores", formulas)
