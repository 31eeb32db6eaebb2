"""Top-k choices that differ."""

from __future__ import annotations

import numpy as np

from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.margins import differing_rows, margins, members
from alignment.compare.explain.pair import VARIED, Pair, View
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.explain.related import label, neighbours


def _flipped(pair: Pair) -> str:
    rows = differing_rows(pair.a, pair.b)
    return f"{rows.sum():,} of {rows.size:,} rows"


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


@hypothesis(Group.CHOICES, rank=20)
def borrowed(pair: Pair) -> Cause | None:
    sources = {
        view.name: next(
            (key for key, values in neighbours(pair, view) if not differing_rows(values, view.values).any()), None
        )
        for view in pair.views
        if len(np.unique(np.sort(_rows(view.values)), axis=0)) >= VARIED
    }
    used = {side: label(pair.key, key) for side, key in sources.items() if key}
    if len(set(sources.values())) == 1 < len(sources):
        return None
    if len(used) == 2:
        return pair.relation(
            "source", lambda this, that: f"{this.name} uses {used[this.name]}, and {that.name} {used[that.name]}"
        )
    # A module may well pass on its child's choice, so that alone says nothing against a side.
    alone = [side for side, key in sources.items() if key and not key.name.startswith(f"{pair.key.name}.")]
    return Cause("source", f"only {alone[0]} uses {used[alone[0]]}") if alone else None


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
            if (
                _is_top(suspect, scores - vector, slack)
                and _is_top(witness, scores, slack)
                and not _is_top(suspect, scores, slack)
            ):
                text = f"{suspect.name} ranks the scores without {name}, and {witness.name} with it"
                mirrored = f"{witness.name} ranks the scores with {name}, and {suspect.name} without it"
                return Cause("bias", text, by_side={witness.name: mirrored})
    return None


def describe_flips(pair: Pair) -> Cause:
    text, scores = f"unknown; the choice differs in {_flipped(pair)}", pair.beside(pair.reference.dump, "scores")
    if scores is not None and np.isfinite(
        widest := margins(_rows(pair.a), _rows(pair.b), _rows(scores)).max(initial=0.0)
    ):
        text += f", at score margins of up to {widest:.2g}, so these are no near ties"
    return Cause("unknown", text)
