"""Lining up two sets of named arrays, and accounting for those that cannot be compared."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from alignment.dump.dtypes import all_finite, is_float
from alignment.dump.model import LeftOut, Tensor
from alignment.dump.readers.arrays import renamed
from alignment.dump.readers.inputs import Input
from alignment.dump.readers.loose import Opaque, blocks_of
from alignment.dump.readers.options import ReadOptions, ignore_flag

_MOST_NAMED = 20


def pair_arrays(a: Input, b: Input, options: ReadOptions) -> None:
    for name in a.arrays.keys() & b.arrays.keys():
        one, other = a.arrays[name], b.arrays[name]
        if isinstance(one, Tensor) and isinstance(other, Tensor) and one.key != other.key:
            # Only a checkpoint knows that its arrays are weights.
            a.arrays[name], b.arrays[name] = renamed(one, name), renamed(other, name)
    a.left_out += _drop_opaque(a, b)
    if options.uint16 is None:
        a.left_out += _drop_uint16(a, b)
    if lone := next((name for name in (*a.arrays, *b.arrays) if name not in a.arrays or name not in b.arrays), None):
        a.notes.append(f"to leave out an array that only one side has, name it or its file, as in {ignore_flag(lone)}")


def read_as_bfloat16(side: Input) -> None:
    bits = {name: each for name, each in side.arrays.items() if isinstance(each, Tensor) and each.dtype == "uint16"}
    side.arrays |= {name: dataclasses.replace(tensor, dtype="bfloat16") for name, tensor in bits.items()}
    if bits:
        side.notes.append(f"{side.path}: read as bfloat16, as asked: {_some(list(bits))}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED))


def _drop_opaque(a: Input, b: Input) -> Iterator[LeftOut]:
    equal = []
    for side in (a, b):
        for entry in [entry for entry in side.arrays.values() if isinstance(entry, Opaque)]:
            one, other = a.arrays.pop(entry.name, None), b.arrays.pop(entry.name, None)
            if isinstance(one, Opaque) and isinstance(other, Opaque) and _same(one, other):
                equal.append(f"{entry.name} ({entry.what})")
                continue
            why = "It may differ between the sides" if one and other else "Only this side has it"
            yield LeftOut(
                f"{side.path}: {entry.name} cannot be compared as numbers: it is {entry.what}. {why}."
                f" To leave it out, pass {ignore_flag(entry.name)}",
                True,
            )
    if equal:
        yield LeftOut(f"not compared as numbers, but the same on both sides: {', '.join(equal)}", False)


def _same(one: Opaque, other: Opaque) -> bool:
    return bool(one.what == other.what and one.digest and other.digest and "" != one.digest() == other.digest())


def _drop_uint16(a: Input, b: Input) -> Iterator[LeftOut]:
    """Paddle saves bfloat16 as uint16. Where the answer depends on which it is, the user must say."""
    names = [
        name
        for name, one in a.arrays.items()
        if isinstance(one, Tensor) and isinstance(other := b.arrays.get(name), Tensor) and _ambiguous(one, other)
    ]
    for name in names:
        del a.arrays[name], b.arrays[name]
    if names:
        yield LeftOut(
            f"{_some(names)}: saved as uint16, which is also how Paddle saves bfloat16."
            " Say what it holds, with --uint16 bfloat16 or --uint16 integer",
            True,
        )


def _ambiguous(one: Tensor, other: Tensor) -> bool:
    if "uint16" not in (one.dtype, other.dtype) or one.shape != other.shape:
        return False
    if one.dtype != other.dtype:
        return is_float(one.dtype) or is_float(other.dtype)
    ours, theirs = (blocks_of(each.pieces[0].storage, each.size) for each in (one, other))  # type: ignore[arg-type]
    return not all((x == y).all() and all_finite(x, "bfloat16") for x, y in zip(ours, theirs, strict=True))
