"""Top-k choices that differ."""

from __future__ import annotations

import numpy as np

from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.margins import differing_rows, margins, members
from alignment.compare.explain.pair import Pair, View
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.explain.related import neighbours


def _flipped(pair: Pair) -> str:
    rows = differing_rows(pair.a, pair.b)
    return f"{rows.sum():,} of {rows.size:,} rows"


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


@hypothesis(Group.CHOICES, rank=20)
def borrowed(pair: Pair) -> Cause | None:
    sources = [
        next((name for name, values in neighbours(pair) if not differing_rows(values, view.values).any()), None)
        for view in pair.views
    ]
    if sources[1] is None:
        return None
    theirs = f", and {pair.reference.name} {sources[0]}" if sources[0] else ""
    return Cause("source", f"{pair.other.name} uses {sources[1]}{theirs}")


@hypothesis(Group.CHOICES, rank=10)
def count(pair: Pair) -> Cause | None:
    first, second = (int((view.values >= 0).sum(axis=-1).max()) for view in pair.views)
    return Cause("top-k", f"entries chosen: {pair.each(first, second)}") if first != second else None


@hypothesis(Group.CHOICES, rank=30)
def near_tie(pair: Pair) -> Cause | None:
    scores = pair.beside(pair.reference.dump, "scores")
    if scores is None:
        return None
    widest = margins(_rows(pair.a), _rows(pair.b), _rows(scores)).max(initial=0.0)
    if widest == 0:
        return Cause("tie", f"ties are broken differently: in {_flipped(pair)} the swapped entries have equal scores")
    # The scores' own disagreement is what can tip a choice.
    theirs = pair.beside(pair.other.dump, "scores")
    shared = min(scores.shape[-1], theirs.shape[-1]) if theirs is not None else 0
    if theirs is None or not widest <= 2 * np.abs(scores[..., :shared] - theirs[..., :shared]).max():
        return None
    return Cause(
        "tie", f"{_flipped(pair)} flip at a score margin of at most {widest:.2g}, within the scores' own difference"
    )


def _is_top(view: View, scores: np.ndarray, slack: float) -> bool:
    chosen, scores = members(_rows(view.values), scores.shape[-1]), _rows(scores)
    return bool(
        (np.where(chosen, scores, np.inf).min(axis=-1) >= np.where(chosen, -np.inf, scores).max(axis=-1) - slack).all()
    )


@hypothesis(Group.CHOICES, rank=40)
def ranked_without_bias(pair: Pair) -> Cause | None:
    for suspect, witness in pair.suspects:
        scores = pair.beside(suspect.dump, "scores")
        if scores is None:
            continue
        slack = 1e-6 * np.abs(scores).max()
        for name, vector in suspect.vectors(pair.key.name, scores.shape[-1]):
            if _is_top(suspect, scores - vector, slack) and not _is_top(witness, scores - vector, slack):
                return Cause("bias", f"{suspect.name} ranks the scores without {name}, and {witness.name} with it")
    return None


def describe_flips(pair: Pair) -> Cause:
    text, scores = f"unknown; the choice differs in {_flipped(pair)}", pair.beside(pair.reference.dump, "scores")
    if scores is not None and np.isfinite(
        widest := margins(_rows(pair.a), _rows(pair.b), _rows(scores)).max(initial=0.0)
    ):
        text += f", at score margins of up to {widest:.2g}, so these are no near ties"
    return Cause("unknown", text)
