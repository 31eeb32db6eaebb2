"""The same part of a differing tensor on both sides, and the test that every hypothesis must pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause, Evidence
from alignment.dump.dtypes import roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Slab, Tensor

T = TypeVar("T")

MAX_NOISE = 0.1  # whatever the limit: a looser fit than this explains nothing
# A hypothesis must shrink the difference by this much. Float64 leaves room to ask for more.
GAIN, FLOAT64_GAIN = 4.0, 100.0
SCALAR_ROUNDINGS = 64  # what summing a tensor into one number may lose
AS_GOOD = 1.5  # a simpler formula wins unless it leaves this many times the residual
MOST_CHANCE = 0.01  # that a single number matches a formula which has nothing to do with it
VARIED = 4  # distinct values; masks and constants equal each other by chance


def norm(values: np.ndarray) -> float:
    return math.sqrt(float(np.square(values).sum()))


def slope(target: np.ndarray, base: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The least-squares factor that takes `base` to `target`, overall or along `axis`; 0 where `base` is zero."""
    product, power = ((each * base).sum(axis, keepdims=True) for each in (target, base))
    factors = np.asarray(product / np.where(power > 0, power, 1.0))
    return factors.reshape(()) if axis is None else factors


def simplest(value: float, good: Callable[[float], bool]) -> float:
    """`value` in the fewest significant digits that are still `good`."""
    return next((short for digits in range(16) if good(short := float(f"{value:.{digits}e}"))), value)


def digits_of(value: float) -> int:
    """How many significant digits the value has, of the ten that are printed."""
    return len(f"{abs(value):.9e}".partition("e")[0].replace(".", "").rstrip("0"))


def is_varied(values: np.ndarray) -> bool:
    return len(np.unique(values)) >= VARIED


def number(value: float) -> str:
    return f"{value:.10g}"


@dataclass(frozen=True)
class View:
    """One side's values, and the records around them."""

    name: str
    dump: Dump
    given: Dump  # where its inputs came from: under isolation, the reference
    tensor: Tensor
    values: np.ndarray

    def setting(self, module: str, name: str) -> float | None:
        value = self.dump.settings.get(module, {}).get(name)
        return float(value) if isinstance(value, int | float) else None

    def parameter(self, name: str) -> Tensor | None:
        """A parameter or buffer as this step found it."""
        step, tensors = self.tensor.key.step, self.given.tensors
        return tensors.get(Key(step, None, "weight", name)) or tensors.get(Key(step - 1, None, "updated", name))

    def vectors(self, module: str, length: int) -> Iterator[tuple[str, np.ndarray]]:
        """The module's own parameters and buffers of one axis and that length, and its parent's."""
        owners = (module, module.rpartition(".")[0])
        names = (key.name for key in self.given.tensors if key.kind == "weight")
        for name in dict.fromkeys(name for name in names if name.rpartition(".")[0] in owners):
            tensor = self.parameter(name)
            if tensor and tensor.shape == (length,) and (values := read_box(tensor)) is not None:
                yield name, values


@dataclass(frozen=True)
class Pair:
    evidence: Evidence
    box: Slab
    reference: View
    other: View

    @classmethod
    def read(cls, evidence: Evidence, box: Slab) -> Pair | None:
        """None unless both sides have finite values there."""
        views = []
        for name, dump in zip(evidence.sides, (evidence.reference, evidence.other), strict=True):
            tensor = dump.tensors[evidence.rows[0].key]
            values = read_box(tensor, box)
            if values is None or not np.isfinite(values).all():
                return None
            views.append(View(name, dump, evidence.reference if evidence.isolated else dump, tensor, values))
        return cls(evidence, box, *views)

    @property
    def key(self) -> Key:
        return self.evidence.rows[0].key

    @property
    def a(self) -> np.ndarray:
        return self.reference.values

    @property
    def b(self) -> np.ndarray:
        return self.other.values

    @property
    def views(self) -> tuple[View, View]:
        return self.reference, self.other

    @property
    def suspects(self) -> tuple[tuple[View, View], tuple[View, View]]:
        """Both orders of the two sides, since either one may be wrong."""
        return (self.other, self.reference), (self.reference, self.other)

    @functools.cached_property
    def gap(self) -> float:
        return norm(self.a - self.b)

    @property
    def error(self) -> float:
        return self.gap / (norm(self.a) or norm(self.b) or 1.0)

    @property
    def roundoff(self) -> float:
        return max(roundoff("float64"), *(roundoff(view.tensor.dtype) for view in self.views))

    @property
    def noise(self) -> float:
        row = self.evidence.rows[0]
        # The limit of an update is a share of the step, and these values are whole weights.
        limit = row.limit * min(1.0, self.error / row.error) if row.rule == "change" and row.error else row.limit
        return min(MAX_NOISE, max(limit if math.isfinite(limit) else 0.0, 8 * self.roundoff))

    @property
    def gain(self) -> float:
        return FLOAT64_GAIN if self.noise < roundoff("float32") else GAIN

    def close(self, predicted: np.ndarray, actual: np.ndarray) -> bool:
        """Whether two arrays agree within the noise, by both measures of error."""
        residual = predicted - actual
        worst, largest = np.abs(residual).max(initial=0.0), np.abs(actual).max(initial=0.0)
        return bool(norm(residual) <= self.noise * norm(actual) and worst <= self.noise * largest)

    def fits(self, predicted: np.ndarray, actual: np.ndarray) -> bool:
        """Whether a prediction of one side leaves only noise, and far less than the difference to be explained."""
        return self.close(predicted, actual) and norm(predicted - actual) * self.gain <= self.gap

    def as_good(self, residual: float, best: float, actual: np.ndarray) -> bool:
        return residual <= AS_GOOD * best + 8 * roundoff("float64") * norm(actual)

    def shorten(self, value: float, predict: Callable[[float], np.ndarray], actual: np.ndarray) -> float:
        """A fitted number without the digits that only fit noise."""
        best = norm(predict(value) - actual)
        floor = max(best, self.roundoff * norm(actual) / AS_GOOD)

        def good(short: float) -> bool:
            predicted = predict(short)
            return self.as_good(norm(predicted - actual), floor, actual) and self.fits(predicted, actual)

        return simplest(value, good)

    def best(self, formulas: Iterable[tuple[T, np.ndarray]], actual: np.ndarray) -> T | None:
        """The label of the formula that gives `actual`. Of several that do equally well, the first."""
        fitting = [(label, norm(values - actual)) for label, values in formulas if self.fits(values, actual)]
        least = min((residual for _, residual in fitting), default=0.0)
        return next((label for label, residual in fitting if self.as_good(residual, least, actual)), None)

    def contrast(
        self, kind: str, subject: str, formulas: Callable[[View], Iterable[tuple[str, np.ndarray]]]
    ) -> Cause | None:
        """Recompute each side from its own inputs, and report it when they follow different formulas."""
        fitting = [[each for each in formulas(view) if self.fits(each[1], view.values)] for view in self.views]
        first, second = self.best(fitting[0], self.a), self.best(fitting[1], self.b)
        if not first or not second or first in dict(fitting[1]) or second in dict(fitting[0]):
            return None  # where one formula gives both sides, it is their inputs that differ
        return Cause(kind, f"{subject}: {self.each(first, second)}")

    def contrast_numbers(
        self, kind: str, subject: str, formulas: Callable[[Pair, View], Iterable[tuple[str, float]]]
    ) -> Cause | None:
        """The same for a single number, which must match to its last digits to mean anything."""
        sharp = min(SCALAR_ROUNDINGS * self.roundoff, self.error / 100)

        def matching(view: View) -> Iterator[tuple[str, np.ndarray]]:
            actual = view.values.item()
            misses = [(text, abs(value - actual)) for text, value in formulas(self, view)]
            # Among many formulas that all come near, one matches by chance.
            near = len({round(miss / self.gap, 6) for _, miss in misses if miss <= self.gap / 2})
            for text, miss in misses:
                chance = 2 * near * max(miss, self.roundoff * abs(actual)) / self.gap
                if miss <= sharp * abs(actual) and (near == 1 or chance <= MOST_CHANCE):
                    yield text, view.values

        return self.contrast(kind, subject, matching)

    def relation(self, kind: str, sentence: Callable[[View, View], str]) -> Cause:
        """A cause that describes one side in terms of the other: `sentence(this side, that side)`."""
        by_side = {this.name: sentence(this, that) for this, that in self.suspects}
        return Cause(kind, by_side[self.other.name], by_side=by_side)

    def multiple(self, this: View, factor: float) -> str:
        """That the other side is `factor` times the reference, said about `this` side."""
        if this is self.other:
            return f"{this.name} is {number(factor)} times {self.reference.name}"
        if digits_of(factor) < digits_of(1 / factor):
            return f"{this.name} is {self.other.name} divided by {number(factor)}"
        return f"{this.name} is {number(1 / factor)} times {self.other.name}"

    def sum(self, this: View, sign: float) -> str:
        """The start of a sentence, "THIS is THAT plus" or "minus". `sign` is positive if the second side is larger."""
        that, more = (self.reference, sign > 0) if this is self.other else (self.other, sign < 0)
        return f"{this.name} is {that.name} {'plus' if more else 'minus'}"

    def each(self, first: object, second: object) -> str:
        return f"{first} on {self.reference.name}, {second} on {self.other.name}"

    def beside(self, dump: Dump, kind: str, name: str | None = None) -> np.ndarray | None:
        """The same rows of another tensor of this microbatch, with all its columns."""
        tensor = dump.tensors.get(self.key._replace(kind=kind, name=name or self.key.name))
        values = read_box(tensor, self.box[:-1])
        return values if values is not None and values.ndim == self.a.ndim else None

    def batch(self, name: str) -> np.ndarray | None:
        """A batch tensor at the window's tokens, if this is an activation of the form [batch, sequence, ...]."""
        tensor = self.reference.dump.tensors.get(self.key._replace(kind="batch", name=name))
        if tensor is None or len(tensor.shape) != 2 or 1 not in self.sequence_axes:
            return None
        return read_box(tensor, self.box[:2]) if tensor.shape[0] == self.reference.tensor.shape[0] else None

    def held_by(self, view: View, rank: int) -> np.ndarray:
        """The part of the window that came from one rank, as a mask."""
        held = np.zeros(self.a.shape, bool)
        for piece in (piece for piece in view.tensor.pieces if piece.rank == rank):
            ends = ((own.start - box.start, own.stop - box.start) for own, box in zip(piece.box, self.box, strict=True))
            held[tuple(slice(max(0, start), max(0, stop)) for start, stop in ends)] = True
        return held

    @property
    def sequence_axes(self) -> tuple[int, ...]:
        return self.reference.tensor.sequence_axes or self.other.tensor.sequence_axes

    def unit(self, axis: int) -> str:
        """What one index along an axis stands for."""
        if axis in self.sequence_axes:
            return "position"
        if not self.sequence_axes:
            return "element" if self.a.ndim == 1 else "column" if axis == self.a.ndim - 1 else "row"
        return "sequence" if axis < min(self.sequence_axes) else "channel" if axis == self.a.ndim - 1 else "head"
