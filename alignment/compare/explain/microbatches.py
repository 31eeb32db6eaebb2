"""How often each microbatch counts in a step's gradient.

A dump has no gradient of a single microbatch, but a linear layer's follows from its input and its output's gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from alignment.compare.explain.boxes import read_box, whole
from alignment.compare.explain.counts import microbatches
from alignment.compare.explain.evidence import Cause
from alignment.compare.explain.pair import Pair, View, norm, slope
from alignment.compare.explain.registry import Group, hypothesis
from alignment.compare.shares import LOSS, PER_TOKEN, value_of
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Slab, Tensor

Counts = tuple[float, ...]  # one for each microbatch

_MOST_LAYERS, _CORNER = 6, 64  # of each rank's part of a gradient, one corner of this many rows and columns is read
_ELEMENTS_A_COUNT = 8  # with fewer, some counts would fit whatever went wrong
_FRACTIONS = (1, 2, 3, 4, 8)  # a count is a multiple of one over one of these
_LISTED = 8


@hypothesis(Group.VALUES, rank=135)
def microbatch_counts(pair: Pair) -> Cause | None:
    """One side's gradients have each microbatch once, and the other side's have not."""
    numbers = microbatches(pair.reference.dump, pair.key.step)
    if pair.key.kind != "grad" or len(numbers) < 2 or not (layers := _linear_layers(pair, numbers[0])):
        return None
    for suspect, witness in pair.suspects:
        found = {each for key in layers for each in _counts_by_rank(pair, key, numbers, suspect, witness)}
        by_rank = {rank: counts for rank, counts in found if counts}
        if not found or len(by_rank) < len(found) or all(len(set(counts)) == 1 for counts in by_rank.values()):
            continue
        shown = f"; shown on {layers[0].name}" + f" and {len(layers) - 1} more" * (len(layers) > 1)
        if len(distinct := set(by_rank.values())) == 1:
            text = f"on {suspect.name}, in the step's gradient {_describe(distinct.pop(), numbers)}"
            return Cause("accumulation", text + shown, suspect.name)
        parts = [f"in rank {rank}'s part {_describe(by_rank[rank], numbers)}" for rank in sorted(by_rank)[:2]]
        text = f"on {suspect.name}, the ranks have summed different microbatches: {', and '.join(parts)}"
        return Cause("reduction", text + shown, suspect.name)
    return None


def _linear_layers(pair: Pair, micro: int) -> list[Key]:
    """A few of the finding's gradients, from its first to its last."""
    dump, found = pair.reference.dump, []
    for key in (row.key for row in pair.evidence.rows if row.key[:3] == pair.key[:3] and not row.problem):
        taps = _taps(dump, key, micro)
        widths = sorted(tap.shape[-1] for tap in taps if tap and tap.shape)
        if all(key in view.dump.tensors for view in pair.views) and widths == sorted(dump.tensors[key].shape):
            found += [key] * (len(widths) == 2)
    chosen = np.linspace(0, len(found) - 1, min(len(found), _MOST_LAYERS)).round().astype(int)
    return [found[index] for index in chosen]


def _taps(dump: Dump, key: Key, micro: int) -> list[Tensor | None]:
    module = key.name.rpartition(".")[0]
    return [dump.tensors.get(Key(key.step, micro, kind, module)) for kind in ("output_grad", "input")]


def _counts_by_rank(
    pair: Pair, key: Key, numbers: Sequence[int], suspect: View, witness: View
) -> Iterator[tuple[int, Counts | None]]:
    """None where no counts fit. A part that cannot tell, because the witness's is no plain sum, gives nothing."""
    tensor = suspect.dump.tensors[key]
    for rank, box in _corners(tensor):
        actual, sound = read_box(tensor, box), read_box(witness.dump.tensors[key], box)
        if actual is None or sound is None or not sound.any() or sound.size < _ELEMENTS_A_COUNT * len(numbers):
            continue
        for terms in _terms(witness.given, key, numbers, box):
            terms = terms * slope(sound, terms.sum(axis=0))
            if pair.close(terms.sum(axis=0), sound):
                yield rank, _fit(pair, terms, actual, norm(actual - sound))


def _corners(tensor: Tensor) -> Iterator[tuple[int, Slab]]:
    """Each rank's largest piece. A sum over ranks has no parts."""
    is_sum = any(piece.summand for piece in tensor.pieces)
    pieces = sorted(tensor.pieces, key=lambda piece: np.prod(piece.shape))
    boxes = {0: whole(tensor.shape)} if is_sum else {piece.rank: piece.box for piece in pieces}
    for rank, box in itertools.islice(boxes.items(), _LISTED):
        yield rank, tuple(slice(axis.start, min(axis.stop, axis.start + _CORNER)) for axis in box)


def _terms(dump: Dump, key: Key, numbers: Sequence[int], box: Slab) -> Iterator[np.ndarray]:
    """Each microbatch's gradient in the box, up to a common factor; once for each way to store the weight."""
    for order in (1, -1):
        terms = []
        for micro in numbers:
            taps = _taps(dump, key, micro)[::order]
            fits = tuple(tap.shape[-1] for tap in taps if tap) == dump.tensors[key].shape
            rows, columns = (_channels(tap if fits else None, axis) for tap, axis in zip(taps, box, strict=True))
            if rows is None or columns is None or len(rows) != len(columns):
                break
            terms.append(rows.T @ columns * _token_weight(dump, key.step, micro))
        else:
            yield np.stack(terms)


def _channels(tap: Tensor | None, axis: slice) -> np.ndarray | None:
    values = read_box(tap, (*whole(tap.shape[:-1]), axis)) if tap else None
    return None if values is None or not np.isfinite(values).all() else values.reshape(-1, values.shape[-1])


def _token_weight(dump: Dump, step: int, micro: int) -> float:
    """Activation gradients are recorded as if each counted token's loss had the weight 1."""
    share = value_of(dump.tensors.get(Key(step, micro, "output_grad", LOSS)))
    tokens = read_box(dump.tensors.get(Key(step, micro, "output_grad", LOSS + PER_TOKEN)))
    return share / float(tokens.sum()) if share and tokens is not None and tokens.sum() else 1.0


def _fit(pair: Pair, terms: np.ndarray, actual: np.ndarray, gap: float) -> Counts | None:
    exact, _, rank, _ = np.linalg.lstsq(terms.reshape(len(terms), -1).T, actual.reshape(-1))
    for fraction in _FRACTIONS if rank == len(terms) else ():
        counts = np.round(exact * fraction) / fraction + 0.0  # no -0
        predicted = np.tensordot(counts, terms, axes=1)
        if pair.close(predicted, actual) and ((counts == 1).all() or norm(predicted - actual) * pair.gain <= gap):
            return tuple(counts.tolist())
    return None


def _describe(counts: Counts, numbers: Sequence[int]) -> str:
    if set(counts) == {1}:
        return "each microbatch counts once"
    if set(counts) != {0, 1}:
        return f"the microbatches count {_listed([f'{count:.6g}' for count in counts])} times"
    lost = [str(number) for number, count in zip(numbers, counts, strict=True) if not count]
    return f"microbatch {lost[0]} is missing" if len(lost) == 1 else f"microbatches {_listed(lost)} are missing"


def _listed(words: Sequence[str]) -> str:
    *first, last = words if len(words) <= _LISTED else [*words[: _LISTED - 2], "...", words[-1]]
    return f"{', '.join(first)} and {last}"
