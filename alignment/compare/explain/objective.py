"""What was backpropagated: a term that one side adds, and the weight that each microbatch gets."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from alignment.compare.counted_padding import reached_by
from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.counts import batch_counts, microbatches
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.losses import mean_of_means
from alignment.compare.explain.pair import Pair, View, number
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.shares import LOSS, PER_TOKEN, is_objective, is_share, value_of
from alignment.compare.terms import cross_entropy, extra_term
from alignment.dump.keys import Key

_EQUALLY, _BY_TOKENS = "each microbatch equally", "each token equally"


@hypothesis(Group.VALUES, rank=3)
def objective_term(pair: Pair) -> Cause | None:
    """An extra loss term. The objective is a finding only if the per-token losses agree, so another term differs."""
    if not is_objective(pair.key) or pair.a.size != 1:
        return None
    if term := extra_term((pair.reference.dump, pair.other.dump), pair.key.step):
        holder, other = pair.views[term.side].name, pair.views[1 - term.side].name
        amount = f"{number(term.weight)} times {term.name} {term.counted}".rstrip()
        if term.one_sided:
            return _one_sided(holder, other, f"includes {amount}")
        if _is_cross_entropy(pair, pair.views[1 - term.side]):
            unused = f"{other} computes {term.name} but does not backpropagate it; the objective on {holder} includes"
            return Cause("term", f"{unused} {amount}")
        mirrored = {other: f"the weight of a loss term: {other} adds {amount} less than {holder} does"}
        return Cause(
            "term", f"the weight of a loss term: {holder} adds {amount} more than {other} does", None, mirrored
        )
    if _is_one_factor(pair):
        return None
    for suspect, witness in pair.suspects:
        if _is_cross_entropy(pair, witness):
            size = suspect.values.item() - witness.values.item()
            return _one_sided(suspect.name, witness.name, f"adds {size:.3g} to the cross-entropy")
    if cross_entropy(pair.reference.dump, pair.key.step, pair.key.micro) is None:
        return None

    def sentence(this: View, that: View) -> str:
        size = this.values.item() - that.values.item()
        amount = f"{abs(size):.3g} {'more' if size > 0 else 'less'}"
        return f"the terms beside the cross-entropy come to {amount} on {this.name}"

    return pair.relation("term", sentence)


def _is_cross_entropy(pair: Pair, view: View) -> bool:
    """Whether this side's objective has no other term."""
    mean = cross_entropy(view.dump, pair.key.step, pair.key.micro)
    return mean is not None and pair.fits(np.full(pair.a.shape, mean), view.values)


def _one_sided(holder: str, other: str, what: str) -> Cause:
    mirrored = {holder: f"an extra loss term on {holder}: its objective {what}, and that of {other} does not"}
    return Cause("term", f"a loss term is missing on {other}: the objective on {holder} {what}", by_side=mirrored)


def _is_one_factor(pair: Pair) -> bool:
    """Whether the objectives have the same ratio in every microbatch, far more exactly than an added term would."""
    keys = [pair.key._replace(micro=micro) for micro in microbatches(pair.reference.dump, pair.key.step)]
    a, b = (np.array([value_of(view.dump.tensors.get(key)) for key in keys], float) for view in pair.views)
    rounding = 8 * pair.roundoff
    return len(keys) > 1 and bool(np.ptp(b / a) <= rounding <= pair.error * np.ptp(a) / np.abs(a).max() / 100)


def _counted(view: View, step: int, micro: int) -> int:
    weights = read_box(view.dump.tensors.get(Key(step, micro, "output_grad", LOSS + PER_TOKEN)))
    if weights is None:
        return batch_counts(view.dump, step, micro).get("labelled tokens", 0)
    return int(np.count_nonzero(weights))


def _weighings(view: View, step: int, micros: list[int]) -> Iterator[tuple[str, np.ndarray]]:
    counts = np.array([_counted(view, step, micro) for micro in micros])
    if counts.any():
        yield _BY_TOKENS, counts / counts.sum()
    yield _EQUALLY, np.full(len(micros), 1 / len(micros))


@hypothesis(Group.VALUES, rank=7)
def counted_padding(pair: Pair) -> Cause | None:
    for padded, packed in pair.suspects:
        if reached_by(pair.key, padded.dump):
            text = f"this loss counts padding: {padded.name} trains on it, and {packed.name} packs its rows without it"
            return Cause("padding", text)
    return None


@hypothesis(Group.VALUES, rank=6)
def microbatch_shares(pair: Pair) -> Cause | None:
    if not is_share(pair.key):
        return None
    step, micros = pair.key.step, microbatches(pair.reference.dump, pair.key.step)
    recorded = [[value_of(view.dump.tensors.get(pair.key._replace(micro=m))) for m in micros] for view in pair.views]
    shares = np.array(recorded, float)
    if not np.isfinite(shares).all() or pair.close(shares[0] / shares[0].sum(), shares[1] / shares[1].sum()):
        return None  # all are scaled alike, which is a constant factor
    ways = [
        next((way for way, expected in _weighings(view, step, micros) if pair.close(expected, own)), None)
        for view, own in zip(pair.views, shares, strict=True)
    ]
    if set(ways) == {_EQUALLY, _BY_TOKENS}:
        return mean_of_means(*(pair.views[ways.index(way)].name for way in (_EQUALLY, _BY_TOKENS)))
    shown = (f"{view.values.item():.6g}" + f" ({way})" * bool(way) for view, way in zip(pair.views, ways, strict=True))
    return Cause("averaging", f"the share of microbatch {pair.key.micro} in the gradient: {pair.each(*shown)}")
