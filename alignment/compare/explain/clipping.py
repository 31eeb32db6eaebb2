"""The optimizer's scalars: the gradient norm, the clip factor and the learning rate."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from alignment.compare.explain.boxes import WINDOW, read_box
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View, number, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.shares import value_of
from alignment.dump.model import Tensor, slabs

MAX_GRADIENT_ELEMENTS = 1 << 27  # beyond this, reading every gradient again takes too long


def _is(pair: Pair, name: str) -> bool:
    return pair.key.kind == "optimizer" and pair.key.name == f"optimizer.{name}" and pair.a.size == 1


@hypothesis(Group.VALUES, rank=40)
def learning_rate(pair: Pair) -> Cause | None:
    if not _is(pair, "lr"):
        return None
    text = f"learning rate: {pair.each(number(pair.a.item()), number(pair.b.item()))}"
    for ahead, behind in pair.suspects:
        if _is_ahead(pair, _schedule(pair, ahead), _schedule(pair, behind)):
            mirrored = {behind.name: f"{text}; {behind.name}'s schedule is one step behind"}
            return Cause("schedule", f"{text}; {ahead.name}'s schedule is one step ahead", by_side=mirrored)
    return Cause("schedule", text)


def _schedule(pair: Pair, view: View) -> np.ndarray:
    """The rates from this step on."""
    rates = (value_of(view.dump.tensors.get(pair.key._replace(step=step))) for step in itertools.count(pair.key.step))
    return np.array(list(itertools.takewhile(lambda rate: rate is not None, rates)))


def _is_ahead(pair: Pair, ahead: np.ndarray, behind: np.ndarray) -> bool:
    """In every step. In the first steps of a warm-up, twice the rate looks the same."""
    steps = min(len(ahead), len(behind))
    if steps < 2 or pair.close(slope(ahead[:steps], behind[:steps]) * behind[:steps], ahead[:steps]):
        return False
    return pair.fits(behind[1:steps], ahead[: steps - 1])


def _clip_factors(pair: Pair, view: View) -> Iterator[tuple[str, float]]:
    yield "1 (no clipping)", 1.0
    key = pair.key._replace(name="optimizer.grad_norm")
    recorded = (value_of(dump.tensors.get(key) or dump.unpaired.get(key)) for dump in (view.given, view.dump))
    if not (size := next(filter(None, recorded), 0.0) or next(_norm_formulas(pair, view), ("", 0.0))[1]) > 0:
        return
    for limit in (view.setting("optimizer", "clip_grad"), float(f"{view.values.item() * size:.2g}")):
        if limit:
            yield f"{number(limit)} / (norm + 1e-06)", limit / (size + 1e-6)
            yield f"{number(limit)} / norm", limit / size


@hypothesis(Group.VALUES, rank=50)
def clip_formula(pair: Pair) -> Cause | None:
    cause = pair.contrast_numbers("clipping", "clip factor", _clip_factors) if _is(pair, "clip_factor") else None
    if cause and "/ norm" in cause.text and "/ (norm" in cause.text:
        side = pair.reference if f"/ norm on {pair.reference.name}," in cause.text else pair.other
        return cause.plus(f"; {side.name} clips by c / max(norm, c)")
    return cause


def _squares(tensor: Tensor) -> float:
    parts = (read_box(tensor, box) for box in slabs(tensor.shape, WINDOW))
    return sum(math.nan if part is None else float(np.square(part).sum()) for part in parts)


def _squares_by_rank(tensor: Tensor) -> Iterator[tuple[int, float]]:
    """For a gradient that ranks hold in parts, or that one rank holds alone. A copied one belongs to no rank."""
    if not any(piece.summand for piece in tensor.pieces) and (len(tensor.pieces) > 1 or not tensor.copies):
        yield from ((piece.rank, _squares(tensor.part(piece))) for piece in tensor.pieces)


def _groups(name: str, axes: int) -> list[str]:
    parts = name.split(".")
    names = {f"*.{part}.*" for part in parts[:-1] if not part.isdigit()}
    names |= {".".join(parts[:n]) + ".*" for n in range(1, len(parts))}
    return ["one-axis parameters"] * (axes == 1) + sorted(names)


def _norm_formulas(pair: Pair, view: View) -> Iterator[tuple[str, float]]:
    grads = [tensor for key, tensor in view.given.tensors.items() if key.kind == "grad" and key.step == pair.key.step]
    if not grads or sum(tensor.size for tensor in grads) > MAX_GRADIENT_ELEMENTS:
        return
    total, groups, held = 0.0, defaultdict[str, float](float), defaultdict[str, float](float)
    copied = {"weight": 0.0, "weight outside the experts": 0.0}  # experts have groups of ranks of their own
    has_ranks = any(piece.rank for tensor in view.dump.tensors.values() for piece in tensor.pieces)
    for tensor in grads:
        square, names = _squares(tensor), _groups(tensor.key.name, len(tensor.shape))
        total += square
        own = view.dump.tensors.get(tensor.key, tensor)
        again = sum(_squares(own.part(piece)) for piece, _ in own.copies)
        copied["weight"] += again
        copied["weight outside the experts"] += again * ("*.experts.*" not in names)
        for name in names:
            groups[name] += square
        for rank, part in _squares_by_rank(own) if has_ranks else ():
            for which in ("what", *(f"the part of {name} that" for name in names if name.startswith("*"))):
                held[f"{which} rank {rank} holds"] += part
    yield "over all gradients", math.sqrt(total)
    yield "squared", total
    for again, which in {again: which for which, again in reversed(copied.items())}.items():
        if again > 1e4 * pair.roundoff * total:
            yield f"with each replicated {which} counted on every rank that holds it", math.sqrt(total + again)
    for name, square in (groups | held).items():
        # A group too small to show in the norm would match any small difference.
        if square / total > 1e4 * pair.roundoff and square < total:
            yield f"without {name}", math.sqrt(total - square)
            yield f"with {name} counted twice", math.sqrt(total + square)


@hypothesis(Group.VALUES, rank=60)
def gradient_norm(pair: Pair) -> Cause | None:
    return pair.contrast_numbers("clipping", "gradient norm", _norm_formulas) if _is(pair, "grad_norm") else None
