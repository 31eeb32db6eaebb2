"""Faults of parallel layouts: a sum over ranks that never took place."""

from __future__ import annotations

import numpy as np

from alignment.compare.explain.boxes import WINDOW, extent, read_box
from alignment.compare.explain.evidence import Cause, Evidence
from alignment.compare.explain.pair import GAIN, Pair, norm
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
        for verb, combined in (("add up", np.sum(copies, axis=0)), ("average", np.mean(copies, axis=0))):
            if norm(combined - truth) <= bound:
                text = f"never reduced over ranks: {unequal}, and {verb} to {witness_side}'s value"
                return Cause("reduction", text, side)
        wrong = [str(piece.rank) for piece, copy in zip(group, copies, strict=True) if not norm(copy - truth) <= bound]
        if len(wrong) < len(group):
            return Cause("copies", f"{unequal}: all agree with {witness_side} except rank {', '.join(wrong)}", side)
        return Cause("copies", unequal, side)
    return None


def one_ranks_share(pair: Pair) -> Cause | None:
    """One side's whole tensor is what a single rank of the other contributes to a sum."""
    for suspect, witness in pair.suspects:
        summands = sorted({piece.summand for piece in witness.tensor.pieces})
        for summand in summands if len(summands) > 1 else ():
            pieces = [piece for piece in witness.tensor.pieces if piece.summand == summand]
            share = read_box(Tensor(pair.key, witness.tensor.dtype, witness.tensor.shape, pieces), pair.box)
            if share is not None and share.any() and pair.fits(share, suspect.values):
                text = f"{suspect.name} has only the share that rank {pieces[0].rank} holds on {witness.name}"
                return Cause("reduction", f"never reduced over ranks: {text}")
    return None
