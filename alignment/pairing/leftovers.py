"""Pairing parameters that their values cannot identify: by their weight, module, numbers or name, and last by order."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from alignment.dump.model import Shape, Tensor
from alignment.pairing.equality import is_readable, sample_agrees
from alignment.pairing.held import Claims, Entry, Part, Parts, Unit, units_of, without_ones
from alignment.pairing.reconcile import BY_NAME
from alignment.pairing.words import bias_names, leaf, likeness, numbers, parent

_MOST_PAIRS = 1 << 14  # beyond so many pairs of one shape, only those of equal numbers are weighed


def weights_of(entries: Sequence[Entry]) -> dict[Entry, Entry]:
    """The weight that each bias goes with."""
    by_name = {entry.name: entry for entry in entries}
    pairs = ((by_name.get(name), weight) for weight in entries for name in bias_names(weight.name))
    return {bias: weight for bias, weight in pairs if bias and len(bias.shape) == max(1, len(weight.shape) - 1)}


def follow_weights(weights: Mapping[Entry, Entry], source: Mapping[str, Tensor]) -> None:
    for bias, weight in weights.items():
        stacked = weight.units[0].plane is not None
        if bias.stands or (stacked and bias.shape[0] != weight.shape[0]):
            continue
        places = [_bias_parts(unit, bias, source) for unit in weight.units]
        if all(places):
            bias.unstack() if stacked else bias.join()
            for unit, parts in zip(bias.units, places, strict=True):
                unit.put(parts, BY_NAME if parts == unit.named else "with its weight")


def _bias_parts(weight: Unit, bias: Entry, source: Mapping[str, Tensor]) -> Parts:
    parts, length = [], bias.shape[-1]
    for part in weight.parts:
        name = next((name for name in bias_names(part.source) if name in source), None)
        if name is None:
            return ()
        shape = source[name].shape[part.plane is not None :]
        if part.ours is not None and weight.shape[-1 if len(weight.shape) == 1 else part.our_axis] == length:
            whole = source[part.source].shape
            if shape == (whole[-1] if len(whole) == 1 else whole[part.axis - 2],) and (
                len(weight.parts) > 1 or shape != (length,) or part.our_axis == 0
            ):
                parts.append(Part(name, part.plane, False, 1, part.ours, part.theirs))
                continue
        if len(weight.parts) > 1 or shape != bias.place.whole[weight.plane is not None :]:
            return ()
        parts.append(Part(name, part.plane))
    return tuple(parts)


def by_name(
    entries: Sequence[Entry], among: Sequence[Entry], source: Mapping[str, Tensor], rename: Callable[[str], str]
) -> None:
    """Pair an entry by its own name within the source's matching module, whatever its shape and values."""
    claims = Claims(units_of(entries))
    for entry in (entry for entry in among if not entry.parts):
        name = rename(entry.name)
        if name in source and not claims.rivals(entry.units[0], (Part(name),)):
            # Zeros have no orientation of their own.
            turned = entry.flat and source[name].shape == entry.place.whole[::-1] != entry.place.whole
            turned = turned and len(entry.shape) == 2
            entry.join()
            entry.units[0].put((Part(name, None, turned),), BY_NAME if name == entry.name else "with its module")
            claims.add(entry.units[0])


class _Score(NamedTuple):
    equal: bool
    same_numbers: bool
    same_role: bool
    depth: int
    words: float


def _form(shape: Shape) -> Shape:
    return tuple(sorted(without_ones(shape))) if len(shape) <= 2 else without_ones(shape)


def by_likeness(
    entries: Sequence[Entry], among: Sequence[Entry], source: Mapping[str, Tensor], rename: Callable[[str], str]
) -> None:
    """Pair the entries and the source tensors of one shape that are left."""
    claims = Claims(units_of(entries))
    ours, theirs = collections.defaultdict(list), collections.defaultdict(list)
    for entry in (entry for entry in entries if not (entry.parts or entry.stands)):
        ours[_form(entry.place.whole)].append(entry)
    for name in (name for name in source if name not in claims) if ours else ():
        theirs[_form(source[name].shape)].append(name)
    matrices = [unit.parts[0].transposed for unit in units_of(entries) if unit.parts and len(unit.shape) == 2]
    turned, wanted = 2 * sum(matrices) > len(matrices), set(among)
    for form, left in ours.items():
        # Where both have as many left, each has its like. Otherwise the source may hold another rank's.
        closed = len(left) == len(theirs[form])
        by_numbers = collections.defaultdict(list)
        for name in theirs[form]:
            by_numbers[numbers(name)].append(name)
        scored = []
        for entry in (entry for entry in left if entry in wanted):
            own = rename(entry.name)
            for name in theirs[form] if closed and len(left) ** 2 <= _MOST_PAIRS else by_numbers[numbers(own)]:
                if found := _orient(entry, name, source[name], turned=turned):
                    roles = ["bias" in leaf(each) or leaf(each) == "beta" for each in (own, name)]
                    score = _Score(found[1], numbers(own) == numbers(name), roles[0] == roles[1], *likeness(own, name))
                    sibling = score.same_role and parent(own) == parent(name) and len(own.split(".")) > 2
                    if closed or score.equal or score.words or (sibling and len(by_numbers[numbers(own)]) == 1):
                        scored.append((score, entry, found[0]))
        for score, entry, part in sorted(scored, key=lambda each: each[0], reverse=True):  # stable, so then by order
            if not entry.parts and part.source not in claims:
                entry.join()
                how = "by a similar name" if score.words else "by order" if len(left) > 1 else "by shape"
                entry.units[0].put((part,), how)
                claims.add(entry.units[0])


def _orient(entry: Entry, name: str, tensor: Tensor, *, turned: bool) -> tuple[Part, bool] | None:
    """The entry as that tensor, and whether their values are then equal."""
    place, options = entry.place, []
    for transposed in (turned, not turned) if len(entry.shape) == 2 else (False,):
        order = -1 if transposed else 1
        values = entry.read().T if transposed else entry.read()
        if place.whole[::order] == tensor.shape:
            offset = place.offset[::order]
        elif place.whole == entry.shape and without_ones(values.shape) == without_ones(tensor.shape):
            values, offset = values.reshape(tensor.shape), None
        else:
            continue
        equal = is_readable(tensor) and sample_agrees(values, entry.held.dtype, tensor, offset)
        options.append((Part(name, None, transposed), equal))
    return max(options, key=lambda option: option[1], default=None)
