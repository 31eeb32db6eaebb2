"""How per-token losses become one number, and how its gradient is shared out again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.counts import batch_counts, microbatches
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import SCALAR_ROUNDINGS, Pair, View, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.shares import is_objective
from alignment.dump.model import Dump


class TokenLosses(NamedTuple):
    values: np.ndarray  # [batch, sequence], zero where a token does not count
    counted: np.ndarray

    def mean(self) -> float:
        return float(self.values.sum() / max(1, self.counted.sum()))


def _token_losses(pair: Pair, view: View) -> dict[int, TokenLosses]:
    """By microbatch, the outputs that a scalar loss is made of. Their gradient shows which of them this side counts."""
    step, micro, _, name = pair.key
    found = {}
    for key, tensor in view.given.tensors.items():
        if key.kind != "output" or key.step != step or key.name.rpartition(".")[0] != name or len(tensor.shape) != 2:
            continue
        if key.micro is not None and micro in (None, key.micro) and (values := read_box(tensor)) is not None:
            grad = read_box(view.dump.tensors.get(key._replace(kind="output_grad")))
            counted = (grad if grad is not None and grad.shape == values.shape and grad.any() else values) != 0
            found[key.micro] = TokenLosses(values * counted, counted)
    return found


def _reductions(pair: Pair, view: View) -> Iterator[tuple[str, float]]:
    losses = _token_losses(pair, view)
    if not losses:
        return
    total = sum(float(each.values.sum()) for each in losses.values())
    counted = sum(int(each.counted.sum()) for each in losses.values())
    counts = [batch_counts(view.dump, pair.key.step, micro) for micro in losses]
    totals = {name: sum(each.get(name, 0) for each in counts) for name in counts[0]}
    which = next((name for name, n in totals.items() if n == counted), "tokens")
    means = [each.mean() for each in losses.values()]
    rows = [TokenLosses(*row).mean() for each in losses.values() for row in zip(*each, strict=True)]
    yield f"the mean over {counted} {which}", total / max(1, counted)
    yield "the mean of the microbatches' means", float(np.mean(means))
    yield "the sum of the microbatches' means", sum(means)
    yield "the mean of the sequences' means", float(np.mean(rows))
    yield "the sum", total
    yield from ((f"the mean over microbatch {micro} alone", each.mean()) for micro, each in losses.items())
    yield from ((f"the sum divided by all {n} {name}", total / n) for name, n in totals.items() if n)
    divisor = total / view.values.item() if view.values.item() else 0.0
    if 1 < divisor < 1e-3 / max(pair.roundoff * SCALAR_ROUNDINGS, 1e-12):  # beyond that, some whole number would fit
        yield f"the sum divided by {round(divisor)}", total / round(divisor)


def _is_scalar_loss(pair: Pair) -> bool:
    return pair.key.kind == "loss" and pair.a.size == 1 and not is_objective(pair.key)


@hypothesis(Group.VALUES, rank=80)
def loss_reduction(pair: Pair) -> Cause | None:
    return pair.contrast_numbers("averaging", "the loss", _reductions) if _is_scalar_loss(pair) else None


def _other_losses(pair: Pair, dump: Dump) -> Iterator[tuple[str, float]]:
    """Each other loss of this step, combined over microbatches in the usual ways."""
    terms: dict[str, dict[int | None, float]] = {}
    for key, tensor in dump.tensors.items():
        wanted = key.kind == "loss" and key.step == pair.key.step and key.name != pair.key.name and tensor.size == 1
        if (
            wanted
            and not is_objective(key)
            and pair.key.micro in (None, key.micro)
            and (value := read_box(tensor)) is not None
        ):
            terms.setdefault(key.name, {})[key.micro] = value.item()
    for name, by_micro in terms.items():
        values = list(by_micro.values())
        yield name, float(np.mean(values))
        labels = [batch_counts(dump, pair.key.step, micro or 0).get("labelled tokens", 0) for micro in by_micro]
        if len(values) > 1 and any(labels):
            yield name, float(np.average(values, weights=labels))


@hypothesis(Group.VALUES, rank=90)
def added_loss(pair: Pair) -> Cause | None:
    """One side adds another recorded loss. A single number is weak evidence, so the weight must be round."""
    if not _is_scalar_loss(pair):
        return None
    first, second = pair.a.item(), pair.b.item()
    precision = max(8 * pair.roundoff, 0.0 if pair.evidence.isolated else pair.noise) * max(abs(first), abs(second))
    if precision > 1e-5 * abs(second - first):
        return None
    side, without = pair.suspects[second < first]
    for name, term in _other_losses(pair, side.given):
        weight = float(f"{abs(second - first) / term:.2g}") if term else 0.0
        if abs(weight * term - abs(second - first)) <= precision:
            amount = f"{number(weight)} times {name}"
            mirrored = {without.name: f"the loss on {without.name} leaves out {amount}, which {side.name} includes"}
            return Cause("term", f"the loss on {side.name} includes {amount}", by_side=mirrored)
    return None


def _is_per_token(pair: Pair) -> bool:
    return pair.sequence_axes == (1,) and pair.a.ndim == 2 and pair.key.phase != "load"


@hypothesis(Group.VALUES, rank=190)
def loss_mask(pair: Pair) -> Cause | None:
    """The sides mask different tokens, and their values for all other tokens are proportional."""
    both = (pair.a != 0) & (pair.b != 0)
    counted = [np.count_nonzero(view.values) for view in pair.views]
    if not _is_per_token(pair) or both.sum() == max(counted) or both.sum() < 2:
        return None
    if not pair.fits(slope(pair.b[both], pair.a[both]) * pair.a[both], pair.b[both]):
        return None
    text = f"another mask: the tokens that count are {pair.each(*counted)}"
    extra = (pair.a != 0) != (pair.b != 0)
    for name, skipped, what in (("attention_mask", 0, "padding"), ("labels", -1, "ignored labels")):
        if (batch := pair.batch(name)) is not None and (batch[extra] <= skipped).all():
            return Cause("mask", f"{text}; they disagree on {what}")
    return Cause("mask", text)


@hypothesis(Group.VALUES, rank=100)
def microbatch_weights(pair: Pair) -> Cause | None:
    """A factor that differs by microbatch, and undoes or applies each one's token count."""
    key, products = pair.key, []
    micros = microbatches(pair.reference.dump, key.step)
    if (
        key.micro is None
        or key.phase != "backward"
        or len(micros) < 2
        or not pair.fits(slope(pair.b, pair.a) * pair.a, pair.b)
    ):
        return None
    for micro in micros:
        a, b = (read_box(view.dump.tensors.get(key._replace(micro=micro)), pair.box) for view in pair.views)
        tokens = batch_counts(pair.reference.dump, key.step, micro).get("labelled tokens")
        if a is None or b is None or a.shape != b.shape or not tokens or not pair.close(slope(b, a) * a, b):
            return None
        products.append((float(slope(b, a)), tokens))
    factors, counts = np.array(products).T
    if pair.close(factors.mean(), factors):
        return None
    for (suspect, witness), evened in zip(pair.suspects, (factors * counts, factors / counts), strict=True):
        if pair.close(evened.mean(), evened):
            return mean_of_means(suspect.name, witness.name)
    return None


def mean_of_means(side: str, other: str) -> Cause:
    """`side` takes the mean of its microbatches' means, and `other` the mean over all tokens."""
    text = f"a mean of microbatch means: {side} weighs each microbatch equally, and {other} each token"
    mirrored = f"a mean over all tokens: {other} weighs each token equally, and {side} each microbatch"
    return Cause("averaging", text, by_side={other: mirrored})
