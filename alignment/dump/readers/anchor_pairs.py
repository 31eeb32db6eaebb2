"""Lining up two anchor logs: their ranks, their losses, and what their hashes prove together."""

from __future__ import annotations

import dataclasses

import numpy as np

from alignment.dump.model import Dump, LeftOut
from alignment.dump.readers.anchors import FINAL, PER_TOKEN, Anchors, is_finite, name_of
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.steps import match_steps
from alignment.errors import AlignError

STEPS_WITH_ROWS = 2_000  # a later step whose lines are the same on both sides is only counted


def pair_anchors(a: Anchors, b: Anchors, options: ReadOptions) -> tuple[Dump, Dump]:
    end = min(a.steps, b.steps)
    same = _same_steps(a, b, end)
    same[:STEPS_WITH_ROWS] = same[-1] = False
    steps = (np.flatnonzero(~same) + 1).tolist()
    first, second = (side.dump(dict.fromkeys([*steps, side.steps])) for side in (a, b))
    match_steps(first, second, options, anchors=True)
    _pair_names(first, second, options)
    if same.any():
        first.info["identical_without_rows"] = int(same.sum()) * len(first.tensors) // len(steps)
    return first, second


def _same_steps(a: Anchors, b: Anchors, end: int) -> np.ndarray:
    """For each step, whether every record is finite, and is the same on both sides where both print it."""
    same = np.full(end, end > STEPS_WITH_ROWS and [kind for _, kind in a.streams] == [kind for _, kind in b.streams])
    if not same.any():
        return same
    for ours, theirs in zip(a.streams.values(), b.streams.values(), strict=True):
        for loss in {*a.order, *b.order}:
            found = [
                records[side.order.index(loss) : end * side.per_step : len(side.order)]
                for side, records in ((a, ours), (b, theirs))
                if loss in side.order
            ]
            good = [one == other and is_finite(one) for one, other in zip(found[0], found[-1], strict=True)]
            same &= np.reshape(good, (end, -1)).all(axis=1)
    return same


def _pair_names(a: Dump, b: Dump, options: ReadOptions) -> None:
    notes, ranks_a, ranks_b = a.info["notes"], a.info["ranks"], b.info["ranks"]
    if len(ranks_a) != len(ranks_b):
        raise AlignError(f"{a.path} has anchors of ranks {ranks_a}, but {b.path} of ranks {ranks_b}; is a log missing?")
    if ranks_a != ranks_b:
        notes.append(f"ranks {ranks_a} of {a.path} were paired, in order, with ranks {ranks_b} of {b.path}")
    common = [loss for loss in options.order_a if loss in options.order_b]
    if alone := sorted(set(options.order_a) ^ set(options.order_b)):
        notes.append(f"only one side prints the loss {' and '.join(alone)}, which was not compared")
        a.left_out.append(LeftOut(f"the anchors of {' and '.join(alone)}, which the other order does not name", False))
    for dump in (a, b):
        _rename(dump, common, ranks_a)
    _settle_by_hash(a, b)
    if _swapped_in_twos(a, b):
        notes.append(
            "the hashes match once neighbours are swapped, as when one side prints its MTP loss first:"
            " give Megatron's log the order mtp,main and Paddle's main,mtp, with --order-a and --order-b"
        )


def _rename(dump: Dump, losses: list[str], ranks: list[int]) -> None:
    """Keep `losses` only, under the names that they have on `ranks`."""
    names = {
        name_of(kind, loss, own): name_of(kind, loss, rank)
        for own, rank in zip(dump.info["ranks"], ranks, strict=True)
        for kind in (PER_TOKEN, FINAL)
        for loss in losses
    }
    if spoilt := next(
        (key for key, tensor in dump.tensors.items() if key.name not in names and not tensor.finite), None
    ):
        dump.left_out.append(
            LeftOut(f"{dump.path}: {spoilt} is NaN or Inf, and the other side does not print it", True)
        )
    keys = {key: key._replace(name=names[key.name]) for key in dump.tensors if key.name in names}
    dump.tensors = {new: dataclasses.replace(dump.tensors[old], key=new) for old, new in keys.items()}


def _settle_by_hash(a: Dump, b: Dump) -> None:
    """Two rounded values have equal bits if their hashes are equal. Values that differ still fail."""
    for key in a.tensors.keys() & b.tensors.keys():
        one, other = a.tensors[key], b.tensors[key]
        if one.has_values and one.digest == other.digest and (one.resolution or other.resolution):
            if one.read() == other.read():
                one.resolution = other.resolution = 0.0
            else:
                one.pieces[0].digest = other.pieces[0].digest = None
    for dump in (a, b):
        dump.info["evidence"] = "rounded" if any(tensor.resolution for tensor in dump.tensors.values()) else "digests"


def _swapped_in_twos(a: Dump, b: Dump) -> bool:
    """Whether the first two records of a rank are swapped between the sides."""
    starts = []
    for dump in (a, b):
        first = next(iter(dump.tensors))
        rank = first.name.rpartition(".")[2]
        stream = [key for key in dump.tensors if key.kind == first.kind and key.name.endswith(f".{rank}")]
        starts.append([dump.tensors[key].digest for key in sorted(stream)[:2]])
    return starts[0] != starts[1] and starts[0] == starts[1][::-1]
