"""The difference is another recorded tensor: the wrong one was used, or one was added or left out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import FLOAT64_GAIN, VARIED, Pair, View, is_varied, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.dump.keys import PARAMETER_KINDS, Key

NEIGHBOURS = 48


def _comparable(key: Key, other: Key) -> bool:
    if other.name == key.name and other.kind == key.kind:
        return abs(other.step - key.step) <= 1
    if key.kind == "choice" or key.kind in PARAMETER_KINDS:
        return other[:3] == key[:3]
    return other[:2] == key[:2] and other.phase == key.phase and other.kind != "choice"


def _kinship(name: str, other: str) -> int:
    """How many leading parts two dotted names share."""
    parts = zip(name.split("."), other.split("."), strict=False)
    return len(list(itertools.takewhile(lambda both: both[0] == both[1], parts)))


def neighbours(pair: Pair, view: View) -> Iterator[tuple[Key, np.ndarray]]:
    """That side's records of the same shape that are nearest in the module tree, the outermost first."""
    # Isolation replaces what a side goes on with, but its own record shows what it had loaded.
    key, tensors = pair.key, (view.dump if pair.key.kind == "weight" else view.given).tensors
    alike = [each for each, t in tensors.items() if _comparable(key, each) and t.shape == tensors[key].shape]
    here = alike.index(key)
    if key.kind not in PARAMETER_KINDS:  # what the microbatch computed later can be no source, though it may be a copy
        alike = alike[: here + 1] + [each for each in alike[here + 1 :] if each[:2] != key[:2]]
    nearest = sorted(range(len(alike)), key=lambda i: (-_kinship(key.name, alike[i].name), abs(i - here)))
    for i in sorted(nearest[1 : NEIGHBOURS + 1], key=lambda i: (alike[i].name.count("."), i)):
        if (values := read_box(tensors[alike[i]], pair.box)) is not None:
            yield alike[i], values


def label(key: Key, other: Key) -> str:
    if other.step != key.step:
        return f"the same tensor of step {other.step}" + (
            f", microbatch {other.micro}" if other.micro is not None else ""
        )
    if other.micro != key.micro:
        return f"the same tensor of microbatch {other.micro}"
    return f"the {other.kind.replace('_grad', ' gradient')} of {other.name}"


def _sources(pair: Pair) -> dict[str, Key]:
    """For each side whose tensor is a copy of another of its records, that record."""
    found = {view.name: pair.best(neighbours(pair, view), view.values) for view in pair.views if is_varied(view.values)}
    return {side: key for side, key in found.items() if key} if len(set(found.values())) > 1 else {}


@hypothesis(Group.VALUES, rank=170)
def another_tensor(pair: Pair) -> Cause | None:
    sources = _sources(pair)
    used = {side: label(pair.key, key) for side, key in sources.items()}
    if len(used) == 2:
        return pair.relation(
            "source", lambda this, that: f"{this.name} uses {used[this.name]}, and {that.name} {used[that.name]}"
        )
    # Most inputs are a copy of some output, so that alone is no cause: the other side may have changed it.
    for side, key in sources.items():
        if key.name == pair.key.name or key.kind in PARAMETER_KINDS:
            return Cause("source", f"this is a copy of {used[side]}, but only on {side}")
    return None


def one_sided_source(pair: Pair) -> str:
    """For a difference without a cause: a remark that the tensor is a copy of another one on one side."""
    copies = (f"on {side} it is a copy of {label(pair.key, key)}" for side, key in _sources(pair).items())
    return ", and ".join(copies)


def _terms(pair: Pair) -> Iterator[tuple[str, np.ndarray]]:
    if (
        pair.key.kind in ("grad", "updated")
        and (weight := read_box(pair.other.parameter(pair.key.name), pair.box)) is not None
    ):
        yield "the weight", weight
    if pair.key.phase == "forward":
        for name, vector in pair.other.vectors(pair.evidence.module, pair.reference.tensor.shape[-1]):
            yield name, np.broadcast_to(vector[pair.box[-1]], pair.a.shape)
    yield from ((label(pair.key, key), values) for key, values in neighbours(pair, pair.reference))


@hypothesis(Group.VALUES, rank=270)
def extra_term(pair: Pair) -> Cause | None:
    difference = pair.b - pair.a
    # Of dozens of candidates, one would be a rough multiple of a few numbers by chance.
    if not pair.a.ndim or len(np.unique(difference)) < (VARIED if pair.gain == FLOAT64_GAIN else 3 * VARIED):
        return None

    def sums() -> Iterator[tuple[tuple[str, float], np.ndarray]]:
        for name, term in _terms(pair):
            if term.shape == pair.a.shape and pair.fits(
                pair.a + (times := float(slope(difference, term))) * term, pair.b
            ):
                times = pair.shorten(times, lambda value, term=term: pair.a + value * term, pair.b)  # type: ignore[misc]
                yield (name, times), pair.a + times * term

    if not (found := pair.best(sums(), pair.b)):
        return None
    name, times = found
    amount = name if abs(times) == 1 else f"{number(abs(times))} times {name}"
    return pair.relation("term", lambda this, _: f"{pair.sum(this, times)} {amount}")
