"""Faults of parallel layouts: a sum over ranks that never took place."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from alignment.compare.explain.boxes import WINDOW, extent, read_box
from alignment.compare.explain.confined import along, ranges, wrong_elements
from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.explain.pair import GAIN, Pair, norm
from alignment.compare.explain.registry import Group, hypothesis
from alignment.dump.dtypes import roundoff
from alignment.dump.model import Piece, Tensor, slabs


def _listed(pieces: list[Piece]) -> str:
    *ranks, last = (str(piece.rank) for piece in pieces)
    return f"ranks {', '.join(ranks)} and {last}"


def unequal_copies(evidence: Evidence, a: Tensor, b: Tensor) -> Cause:
    """Ranks hold different values of what should be one tensor."""
    for side, tensor, witness_side, witness in (
        (evidence.sides[1], b, evidence.sides[0], a),
        (evidence.sides[0], a, evidence.sides[1], b),
    ):
        noise = max(evidence.rows[0].limit, 8 * roundoff(tensor.dtype))
        for piece in tensor.pieces:
            group = [piece, *(copy for original, copy in tensor.copies if original is piece)]
            if len(group) > 1 and (cause := _judge_copies(group, tensor, witness, noise, (side, witness_side))):
                return cause
    return Cause("copies", evidence.rows[0].detail or "ranks hold different copies")


def _judge_copies(
    group: list[Piece], tensor: Tensor, witness: Tensor, noise: float, sides: tuple[str, str]
) -> Cause | None:
    side, witness_side = sides
    unequal = f"the copies on {side}'s {_listed(group)} differ"
    for box in slabs(group[0].shape, WINDOW):
        copies = [values for piece in group if (values := read_box(tensor.part(piece), box)) is not None]
        if len(copies) < len(group):
            return Cause("copies", unequal, side) if len({piece.digest for piece in group}) > 1 else None
        spread = max(norm(copy - copies[0]) for copy in copies)
        if spread == 0:
            continue
        starts = [axis.start + offset for axis, offset in zip(box, group[0].offset, strict=True)]
        truth = read_box(witness, tuple(slice(i, i + n) for i, n in zip(starts, extent(box), strict=True)))
        if truth is None or truth.shape != copies[0].shape:
            return Cause("copies", unequal, side)
        bound = min(noise * norm(truth), spread / GAIN)
        ways = {"add up": np.sum(copies, axis=0), "average": np.mean(copies, axis=0)}
        if tensor.key.name == "optimizer.grad_norm":
            ways["their squares add up"] = np.sqrt(np.square(copies).sum(axis=0))
        for verb, combined in ways.items():
            if norm(combined - truth) <= bound:
                whose = f"{'the square of ' * ('squares' in verb)}{witness_side}'s value"
                text = f"never reduced over ranks: {unequal}, and {verb} to {whose}"
                return Cause("reduction", text, side)
        wrong = [str(piece.rank) for piece, copy in zip(group, copies, strict=True) if not norm(copy - truth) <= bound]
        if len(wrong) < len(group):
            return Cause("copies", f"{unequal}: all agree with {witness_side} except rank {', '.join(wrong)}", side)
        return Cause("copies", unequal, side)
    return None


def _is_sum(tensor: Tensor) -> bool:
    return any(piece.summand for piece in tensor.pieces)


def _shares(tensor: Tensor) -> dict[int, Tensor]:
    """By rank, the summands of a tensor that is a sum over ranks."""
    groups: dict[int, list[Piece]] = {}
    for piece in tensor.pieces:
        groups.setdefault(piece.summand, []).append(piece)
    return {pieces[0].rank: replace(tensor, pieces=pieces) for pieces in groups.values()} if len(groups) > 1 else {}


@hypothesis(Group.VALUES, rank=140)
def one_ranks_share(pair: Pair) -> Cause | None:
    """One side's whole tensor is what a single rank of the other contributes to a sum."""
    for suspect, witness in pair.suspects:
        for rank, tensor in _shares(witness.tensor).items():
            share = read_box(tensor, pair.box)
            if share is not None and share.any() and pair.fits(share, suspect.values):
                text = f"{suspect.name} has only the share that rank {rank} holds on {witness.name}"
                mirrored = f"{witness.name} adds up its ranks, and {suspect.name} has only the share of rank {rank}"
                return Cause("reduction", f"never reduced over ranks: {text}", by_side={witness.name: mirrored})
    return None


@hypothesis(Group.VALUES, rank=150)
def own_shares(pair: Pair) -> Cause | None:
    """In the channels that differ, each rank passed on its own part of an earlier sum instead of the total."""
    if pair.a.ndim < 2:
        return None
    channels = np.flatnonzero(along(wrong_elements(pair), pair.a.ndim - 1))
    for suspect, witness in pair.suspects:
        for key, tensor in reversed(suspect.dump.tensors.items()):
            if key[:2] != pair.key[:2] or key.phase != pair.key.phase or key == pair.key or not _is_sum(tensor):
                continue
            total = read_box(tensor, pair.box[:-1])
            expected = witness.values[..., channels]
            if total is None or total.size != expected.size or not pair.close(total.reshape(expected.shape), expected):
                continue
            predicted = witness.values.copy()
            for rank, share in _shares(tensor).items():
                held = pair.held_by(suspect, rank)[..., channels]
                values = np.reshape(read_box(share, pair.box[:-1]), held.shape)  # type: ignore[arg-type]
                predicted[..., channels] = np.where(held, values, predicted[..., channels])
            if pair.fits(predicted, suspect.values):
                text = f"in channels {ranges(channels)}, each rank of {suspect.name} has only its own share"
                return Cause("reduction", f"never reduced over ranks: {text} of {key.name}'s {key.kind}", suspect.name)
    return None
