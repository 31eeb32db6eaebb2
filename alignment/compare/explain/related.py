"""The difference is another recorded tensor: the wrong one was used, or one was added or left out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.dump.keys import PARAMETER_KINDS, Key

NEIGHBOURS = 48
MIN_ELEMENTS = 4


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


def neighbours(pair: Pair) -> Iterator[tuple[str, np.ndarray]]:
    """The reference's records of the same shape that are nearest in the module tree, the outermost first."""
    key, tensors = pair.key, pair.reference.dump.tensors
    alike = [each for each, t in tensors.items() if _comparable(key, each) and t.shape == tensors[key].shape]
    here = alike.index(key)
    nearest = sorted(range(len(alike)), key=lambda i: (-_kinship(key.name, alike[i].name), abs(i - here)))
    for i in sorted(nearest[1 : NEIGHBOURS + 1], key=lambda i: (alike[i].name.count("."), i)):
        if (values := read_box(tensors[alike[i]], pair.box)) is not None:
            yield _label(key, alike[i]), values


def _label(key: Key, other: Key) -> str:
    if other.step != key.step:
        return f"the same tensor of step {other.step}" + (
            f", microbatch {other.micro}" if other.micro is not None else ""
        )
    if other.micro != key.micro:
        return f"the same tensor of microbatch {other.micro}"
    return f"the {other.kind.replace('_grad', ' gradient')} of {other.name}"


@hypothesis(Group.VALUES, rank=170)
def another_tensor(pair: Pair) -> Cause | None:
    found = pair.best(neighbours(pair), pair.b) if pair.a.size >= MIN_ELEMENTS else None
    return Cause("source", f"{pair.other.name} has here {found}") if found else None


def _terms(pair: Pair) -> Iterator[tuple[str, np.ndarray]]:
    if (
        pair.key.kind in ("grad", "updated")
        and (weight := read_box(pair.other.parameter(pair.key.name), pair.box)) is not None
    ):
        yield "the weight", weight
    if pair.key.phase == "forward":
        for name, vector in pair.other.vectors(pair.evidence.module, pair.reference.tensor.shape[-1]):
            yield name, np.broadcast_to(vector[pair.box[-1]], pair.a.shape)
    yield from neighbours(pair)


@hypothesis(Group.VALUES, rank=270)
def extra_term(pair: Pair) -> Cause | None:
    if pair.a.size < MIN_ELEMENTS:
        return None
    difference = pair.b - pair.a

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
    return Cause("term", f"{pair.other.name} is {pair.reference.name} {'plus' if times > 0 else 'minus'} {amount}")
