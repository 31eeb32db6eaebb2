"""A packed run against a padded one. Each document is a row in both dumps, and only one of them has its padding."""

from __future__ import annotations

from dataclasses import replace

from alignment.dump.keys import Key
from alignment.dump.model import Dump, LeftOut, Shape, Tensor

LOOKS_AHEAD = "looks_ahead"  # in a dump's `info`: by module, how many later tokens it is given with each token
_WHOLE = (("batch", "labels"), ("batch", "attention_mask"))  # they show a token that only one side has


def without_padding(a: Dump, b: Dump) -> tuple[Dump, Dump]:
    """The two with only the tokens that both have. Call it once they have the same names."""
    ours, theirs = {}, {}
    for key, first in a.tensors.items():
        second = b.tensors.get(key)
        if second and (first.lengths or second.lengths) and _fit(first, second):
            ahead = 0 if first.lengths and second.lengths else _looks_ahead(a if first.lengths else b, key.name)
            if ahead or first.shape != second.shape or _lengths(first) != _lengths(second):
                ours[key], theirs[key] = _common(first, second, ahead)
    if not ours:
        return a, b
    left_out = LeftOut("padding that only one side has, since the other packs its rows", False)
    return _with(replace(a, left_out=[*a.left_out, left_out]), ours), _with(b, theirs)


def _with(dump: Dump, tensors: dict[Key, Tensor]) -> Dump:
    info = {name: value for name, value in dump.info.items() if name != LOOKS_AHEAD}  # it has been applied
    found = {key for key, cut in tensors.items() if key.phase == "backward" and _any_beyond(dump.tensors[key], cut)}
    return replace(dump, tensors=dump.tensors | tensors, info=info, padding_gradients=dump.padding_gradients | found)


def _any_beyond(tensor: Tensor, cut: Tensor) -> bool:
    rest = [slice(0, size) for size in tensor.shape[2:]]
    ends = enumerate(zip(cut.lengths, _lengths(tensor), strict=True))
    boxes = ((slice(row, row + 1), slice(start, stop), *rest) for row, (start, stop) in ends if start < stop)
    return tensor.has_values and any(tensor.read(box).any() for box in boxes)


def _fit(a: Tensor, b: Tensor) -> bool:
    free = {1, *a.sequence_axes, *b.sequence_axes, *[len(a.shape) - 1] * _are_positions(a, b)}
    unequal = {axis for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=False)) if m != n}
    return len(a.shape) == len(b.shape) and unequal <= free - {0}


def _are_positions(a: Tensor, b: Tensor) -> bool:
    """A top-k of positions has no more slots than the trainer's row has tokens."""
    return a.key.kind == "choice" and len(a.shape) == 3 and any(0 < x.shape[1] <= x.shape[-1] for x in (a, b))


def _lengths(tensor: Tensor) -> Shape:
    return tensor.lengths or (tensor.shape[1],) * tensor.shape[0]


def _looks_ahead(dump: Dump, name: str) -> int:
    """At a document's last tokens, such a module is given padding."""
    modules = dump.info.get(LOOKS_AHEAD)
    for module, count in modules.items() if isinstance(modules, dict) else ():
        if f"{name}.".startswith(f"{module}.") and isinstance(count, int):
            return count
    return 0


def _common(a: Tensor, b: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
    if a.key[2:] in _WHOLE:
        shape = tuple(map(max, a.shape, b.shape))
        return _cut(a, shape, _lengths(a)), _cut(b, shape, _lengths(b))
    shape = tuple(map(min, a.shape, b.shape))
    if a.key.kind == "choice":
        shape = (*shape[:-1], max(a.shape[-1], b.shape[-1]))
    lengths = tuple(max(0, min(pair) - ahead) for pair in zip(_lengths(a), _lengths(b), strict=True))
    return _cut(a, shape, lengths), _cut(b, shape, lengths)


def _cut(tensor: Tensor, shape: Shape, lengths: Shape) -> Tensor:
    pieces = tensor.cropped(shape).pieces
    if tensor.key.kind == "choice" and (empty := shape[-1] - tensor.shape[-1]):  # empty slots come first
        pieces = [replace(each, offset=(*each.offset[:-1], each.offset[-1] + empty)) for each in pieces]
    return replace(tensor, shape=shape, pieces=pieces, lengths=lengths)
