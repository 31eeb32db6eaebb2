"""Differences that lie in one part of a tensor, while the rest agrees."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from alignment.compare.explain.boxes import read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, norm, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.dump.model import Tensor

FEW = 4
LISTED = 5


def ranges(indices: np.ndarray) -> str:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    texts = [f"{run[0]}" if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs[:LISTED]]
    return ", ".join(texts) + (", ..." if len(runs) > LISTED else "")


def wrong_elements(pair: Pair) -> np.ndarray:
    """The elements that differ by more than noise, or by more than half as much as the worst one."""
    gap = np.abs(pair.a - pair.b)
    return np.asarray(gap > min(pair.noise * np.abs(pair.a).max(), gap.max() / 2))


def along(mask: np.ndarray, *axes: int) -> np.ndarray:
    """Whether anything is set at each index of `axes`, in a shape that broadcasts."""
    return np.asarray(mask.any(axis=tuple(axis for axis in range(mask.ndim) if axis not in axes), keepdims=True))


def only_within(pair: Pair, region: np.ndarray) -> bool:
    """Whether the rest is a real part of the tensor, and agrees far better than the region does."""
    region = np.broadcast_to(region, pair.a.shape)
    rest_a, rest_b = pair.a[~region], pair.b[~region]
    if not rest_a.any() or not pair.close(rest_b, rest_a):
        return False
    if np.abs(rest_a - rest_b).max() * pair.gain > np.abs(pair.a - pair.b).max():
        return False
    inside = norm((pair.a - pair.b)[region]) / max(norm(pair.a[region]), norm(pair.b[region]))
    return norm(rest_a - rest_b) / norm(rest_a) * 2 * pair.gain <= inside


def _confined(pair: Pair, kind: str, where: str, region: np.ndarray) -> Cause | None:
    if not only_within(pair, region):
        return None
    region = np.broadcast_to(region, pair.a.shape)
    a, b, text = pair.a[region], pair.b[region], f"confined to {where}"
    for view, values in zip(pair.views, (a, b), strict=True):
        if not values.any():
            return Cause(kind, f"{text}, where {view.name} is zero")
    if np.count_nonzero(a) > 2 and pair.fits((factor := float(slope(b, a))) * a, b):
        factor = pair.shorten(factor, lambda value: value * a, b)
        return pair.relation(kind, lambda this, _: f"{text}, where {pair.multiple(this, factor)}")
    return Cause(kind, text)


def _per_token(pair: Pair, mask: np.ndarray) -> np.ndarray:
    return mask.reshape(mask.shape + (1,) * (pair.a.ndim - 2))


@hypothesis(Group.PARTS, rank=10)
def elements(pair: Pair) -> Cause | None:
    wrong = wrong_elements(pair)
    count = int(wrong.sum())
    if count > min(FEW, max(1, wrong.size // 16)) or not only_within(pair, wrong):
        return None
    first = tuple(np.argwhere(wrong)[0])
    place = [int(i) + axis.start for i, axis in zip(first, pair.box, strict=True)]
    where = f"one element, {place}" if count == 1 else f"{count} elements, the first {place}"
    return Cause("elements", f"confined to {where}: {pair.each(number(pair.a[first]), number(pair.b[first]))}")


@hypothesis(Group.PARTS, rank=20)
def padding(pair: Pair) -> Cause | None:
    mask = pair.batch("attention_mask")
    return None if mask is None else _confined(pair, "padding", "padding", _per_token(pair, mask == 0))


@hypothesis(Group.PARTS, rank=30)
def ignored_labels(pair: Pair) -> Cause | None:
    labels = pair.batch("labels")
    if labels is None or not _fills(pair, region := _per_token(pair, labels < 0)):
        return None
    return _confined(pair, "mask", "tokens whose label is ignored", region)


def _fills(pair: Pair, region: np.ndarray, share: float = 0.5) -> bool:
    """Whether most of a region differs. If only a little of it does, the match with the region may be chance."""
    region = np.broadcast_to(region, pair.a.shape)
    axes = (0, 1) if 1 in pair.sequence_axes else (0,)
    return bool(
        along(wrong_elements(pair) & region, *axes).sum()
        > share * along(region & ((pair.a != 0) | (pair.b != 0)), *axes).sum()
    )


@hypothesis(Group.PARTS, rank=40)
def routed_tokens(pair: Pair) -> Cause | None:
    """The tokens that differ are those for which a module nearby chose one entry."""
    parent = pair.key.name.rpartition(".")[0]
    if pair.sequence_axes != (1,) or not parent:
        return None
    for key, tensor in pair.reference.dump.tensors.items():
        nearby = (
            key.kind == "choice" and key[:2] == pair.key[:2] and key.name.rpartition(".")[0] in (parent, pair.key.name)
        )
        scores = pair.reference.dump.tensors.get(key._replace(kind="scores")) if nearby else None
        # Scores with a second sequence axis choose among tokens, not experts.
        if (
            scores is None
            or len(scores.sequence_axes) > 1
            or len(tensor.shape) != 3
            or (choice := read_box(tensor, pair.box[:2])) is None
        ):
            continue
        wrong = along(wrong_elements(pair), 0, 1).reshape(choice.shape[:2])
        # An expert is suspect if nearly all its tokens differ; one that shares tokens with it has others that agree.
        experts = [
            expert for expert in np.unique(choice[wrong]) if wrong[(choice == expert).any(axis=-1)].mean() > 0.95
        ]
        region = _per_token(pair, np.isin(choice, experts).any(axis=-1))
        if experts and region.sum() > 2 * FEW:
            return _confined(pair, "experts", f"the tokens routed to expert {ranges(np.array(experts, int))}", region)
    return None


def _holders(pair: Pair, tensor: Tensor) -> list[int]:
    """The ranks that hold the worst element, one for each shard. Only these can hold the whole difference."""
    worst = np.unravel_index(np.abs(pair.a - pair.b).argmax(), pair.a.shape)
    index = [axis.start + int(i) for axis, i in zip(pair.box, worst, strict=True)]
    first = {(piece.offset, piece.shape): piece.rank for piece in reversed(tensor.pieces)}
    holds = (rank for box, rank in first.items() if all(0 <= i - at < n for i, at, n in zip(index, *box, strict=True)))
    return sorted(set(holds))


@hypothesis(Group.PARTS, rank=50)
def one_rank(pair: Pair) -> Cause | None:
    wrong = wrong_elements(pair)
    for view in reversed(pair.views):
        for rank in _holders(pair, view.tensor):
            held, where = pair.held_by(view, rank), f"the shard that rank {rank} holds on {view.name}"
            spans = all(along(wrong, axis).sum() > along(held, axis).sum() / 2 for axis in range(held.ndim))
            if spans and held.any() and (cause := _confined(pair, "ranks", where, held)):
                # If the other side is at fault, this side's layout is a coincidence.
                other = next(each.name for each in pair.views if each is not view)
                part = _confined(pair, "ranks", _box_of(pair, held), held) or cause
                return replace(cause, by_side={**cause.by_side, other: part.by_side.get(other, part.text)})
    return None


def _box_of(pair: Pair, region: np.ndarray) -> str:
    spans = {axis: along(region, axis).reshape(-1) for axis in range(region.ndim)}
    return " and ".join(
        f"{pair.unit(axis)}s {ranges(np.flatnonzero(span) + pair.box[axis].start)}"
        for axis, span in spans.items()
        if not span.all()
    )


@hypothesis(Group.PARTS, rank=60)
def along_one_axis(pair: Pair) -> Cause | None:
    wrong, live = wrong_elements(pair), (pair.a != 0) | (pair.b != 0)
    shares = {axis: along(wrong, axis).sum() / along(live, axis).sum() for axis in range(wrong.ndim)}
    for axis in sorted(shares, key=shares.__getitem__):
        region = along(wrong, axis)
        indices, unit = np.flatnonzero(region) + pair.box[axis].start, pair.unit(axis)
        kind = {"position": "tokens", "sequence": "tokens", "element": "elements"}.get(unit, "channels")
        where = f"{unit}{'s' * (len(indices) > 1)} {ranges(indices)}"
        if shares[axis] <= 0.5 and (cause := _confined(pair, kind, where, region)):
            return cause
    return None


@hypothesis(Group.PARTS, rank=70)
def some_tokens(pair: Pair) -> Cause | None:
    if 1 not in pair.sequence_axes:
        return None
    region, live = along(wrong_elements(pair), 0, 1), along((pair.a != 0) | (pair.b != 0), 0, 1).sum()
    return _confined(pair, "tokens", f"{region.sum()} of {live} tokens", region) if region.sum() <= live / 4 else None


def numbered_siblings(pair: Pair, named: int = 0) -> str:
    """For parameters such as `experts.3.up.weight`: the numbers that differ.

    Empty if all of them differ, or at most `named`.
    """
    match = re.fullmatch(r"(.*\.\d+\..*?(\w+))\.\d+(\..*)", pair.key.name)
    if not match or pair.evidence.module.startswith(f"{match[1]}."):  # the others are then no part of the evidence
        return ""
    pattern = re.compile(rf"{re.escape(match[1])}\.(\d+)\..*")

    def numbers(names: list[str]) -> set[int]:
        return {int(found[1]) for name in names if (found := pattern.fullmatch(name))}

    present = numbers([key.name for key in pair.reference.dump.tensors if key[:3] == pair.key[:3]])
    differing = numbers([row.key.name for row in pair.evidence.rows if row.key[:3] == pair.key[:3]])
    if len(differing) <= named or not differing < present:
        return ""
    return f"{match[2]} {ranges(np.array(sorted(differing)))} of {len(present)}"
