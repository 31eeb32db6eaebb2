"""Each token's loss, recomputed from the recorded logits and labels."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from alignment.compare.explain.boxes import WINDOW, read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.shares import PER_TOKEN
from alignment.dump.model import Tensor, slabs

OFFSETS = (0, 1, -1, 2, -2)
MAX_LOGITS = 1 << 27  # beyond this, reading them again takes too long


def _logits(pair: Pair, view: View, largest_label: float) -> Tensor | None:
    """The last output before the loss that has a channel for each label."""
    found = None
    for key, tensor in view.given.tensors.items():
        if key == pair.key:
            break
        if key[:3] == pair.key[:3] and tensor.shape[:-1] == pair.a.shape and tensor.shape[-1] > largest_label:
            found = tensor
    return found if found and found.has_values and found.size <= MAX_LOGITS else None


def _moved(labels: np.ndarray, offset: int) -> np.ndarray:
    """At position t, the label of t + offset."""
    padded = np.pad(labels, ((0, 0), (abs(offset), abs(offset))), constant_values=-1)
    return padded[:, abs(offset) + offset :][:, : labels.shape[1]].astype(np.intp)


def _losses(pair: Pair, view: View) -> tuple[dict[int, np.ndarray], np.ndarray] | None:
    """The losses for each offset of the labels, and those against a uniform target."""
    labels = read_box(view.given.tensors.get(pair.key._replace(kind="batch", name="labels")))
    if labels is None or labels.shape != pair.a.shape or not (logits := _logits(pair, view, labels.max())):
        return None
    targets = {offset: _moved(labels, offset) for offset in OFFSETS}
    losses, uniform = {offset: np.zeros(labels.shape) for offset in OFFSETS}, np.zeros(labels.shape)
    for box in slabs(labels.shape, max(1, WINDOW // logits.shape[-1])):
        if (values := read_box(logits, box)) is None:
            return None
        values = values - values.max(axis=-1, keepdims=True)
        values = np.log(np.exp(values).sum(axis=-1, keepdims=True)) - values
        uniform[box] = values.mean(axis=-1) * (labels[box] >= 0)
        for offset, target in targets.items():
            picked = np.take_along_axis(values, np.maximum(target[box], 0)[..., None], axis=-1)[..., 0]
            losses[offset][box] = picked * (target[box] >= 0)
    counted = view.values != 0  # a trainer may mask more tokens than the labels do
    return {offset: each * counted for offset, each in losses.items()}, uniform * counted


def _is_token_losses(pair: Pair) -> bool:
    return pair.key.kind == "output" and pair.key.name.endswith(PER_TOKEN) and pair.a.ndim == 2


@hypothesis(Group.VALUES, rank=104)
def label_position(pair: Pair) -> Cause | None:
    def formulas(view: View) -> Iterator[tuple[str, np.ndarray]]:
        if found := _losses(pair, view):
            yield from ((f"label t{offset:+d}" if offset else "label t", each) for offset, each in found[0].items())

    return (
        pair.contrast("shift", "shifted labels, for the loss at position t", formulas)
        if _is_token_losses(pair)
        else None
    )


@hypothesis(Group.VALUES, rank=106)
def label_smoothing(pair: Pair) -> Cause | None:
    def formulas(view: View) -> Iterator[tuple[str, np.ndarray]]:
        if not (found := _losses(pair, view)):
            return
        plain, towards = found[0][0], found[1] - found[0][0]
        yield "none", plain
        share = float(f"{slope(view.values - plain, towards):.2g}")
        if 0 < share < 1:
            yield number(share), plain + share * towards

    return pair.contrast("smoothing", "label smoothing", formulas) if _is_token_losses(pair) else None
