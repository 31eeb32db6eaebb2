"""The loss terms that only one side's objective has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alignment.compare.shares import LOSS, OBJECTIVE, PER_TOKEN, is_objective, value_of
from alignment.dump.dtypes import roundoff
from alignment.dump.keys import Key
from alignment.dump.model import Dump

_ROUNDINGS = 8
_COARSEST = 0.02  # of the difference; a round weight would fit by chance where rounding can hide more


class Term(NamedTuple):
    side: int  # 0 for the reference
    name: str
    weight: float
    counted: str  # how often, in words; empty if it is added to each microbatch's own mean
    one_sided: bool  # the other side records no such term, or zero


def cross_entropy(dump: Dump, step: int, micro: int | None) -> float | None:
    """The mean loss of the microbatch's counted tokens. An ignored token's is zero."""
    key = Key(step, micro, "output", LOSS + PER_TOKEN)
    losses, weights = dump.tensors.get(key), dump.tensors.get(key._replace(kind="output_grad"))
    if not (losses and losses.has_values):
        return None
    values = losses.read().astype(np.float64)
    counted = (weights.read() if weights and weights.has_values and weights.shape == losses.shape else values) != 0
    return float(values[counted].mean()) if counted.any() else None


def extra_term(dumps: tuple[Dump, Dump], step: int) -> Term | None:
    """A recorded term which, with one round weight, is the objectives' difference in every microbatch of the step."""
    keys = [key for key in dumps[0].tensors if key.step == step and is_objective(key) and key in dumps[1].tensors]
    gaps = [gap for key in keys if (gap := _gap(dumps, key))]
    if not keys or len(gaps) < len(keys) or any(slack > _COARSEST * abs(gap) for gap, slack in gaps):
        return None
    fitting = [term for side in (0, 1) for term in _terms(dumps, side, keys, gaps) if term.weight > 0]
    return max(fitting, key=lambda term: term.one_sided, default=None)


def _gap(dumps: tuple[Dump, Dump], key: Key) -> tuple[float, float] | None:
    """How much more the reference adds to its cross-entropy, and how far rounding can have moved that."""
    ours, theirs = (value_of(dump.tensors[key]) for dump in dumps)
    if ours is None or theirs is None:
        return None
    first, second = (cross_entropy(dump, key.step, key.micro) for dump in dumps)
    noise = 0.0 if first is None or second is None else first - second
    rounding = max(roundoff(dump.tensors[key].dtype) for dump in dumps)
    return ours - theirs - noise, _ROUNDINGS * rounding * max(abs(ours), abs(theirs))


def _recorded(dump: Dump, key: Key) -> float:
    return value_of(dump.tensors.get(key) or dump.unpaired.get(key)) or 0.0


def _labelled_part(dump: Dump, key: Key) -> float:
    """The microbatch's labels over its unpadded tokens, or 0 if those were not recorded."""
    labels, mask = (dump.tensors.get(key._replace(kind="batch", name=name)) for name in ("labels", "attention_mask"))
    if not (labels and mask and labels.has_values and mask.has_values and labels.shape == mask.shape):
        return 0.0
    return int((labels.read() >= 0).sum()) / max(int(np.count_nonzero(mask.read())), 1)


def _terms(dumps: tuple[Dump, Dump], side: int, keys: list[Key], found: list[tuple[float, float]]) -> Iterator[Term]:
    dump, (gaps, slack) = dumps[side], np.array(found).T
    gaps = -gaps if side else gaps
    names = (key.name for key in (*dump.tensors, *dump.unpaired) if key[:3] == keys[0][:3] and key.name != OBJECTIVE)
    shares = np.array([_recorded(dump, key._replace(kind="output_grad", name=LOSS)) for key in keys])
    labelled = np.array([_labelled_part(dump, key) for key in keys])
    scales = {"": np.ones(len(keys)), "in each microbatch": shares, "for each unpadded token": labelled}
    for name in names:
        own, others = (
            np.array([_recorded(d, key._replace(name=name)) for key in keys]) for d in (dump, dumps[1 - side])
        )
        for counted, scale in scales.items():
            if not (own.all() and scale.all()):
                continue
            for digits in (1, 2):
                weight = float(f"{np.mean(gaps * scale / own):.{digits}g}")
                if (np.abs(weight * own / scale - gaps) <= slack).all():
                    yield Term(side, name, weight, counted, not others.any())
                    break
