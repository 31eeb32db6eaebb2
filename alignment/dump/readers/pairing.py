"""Opening two inputs so that they can be compared. Whatever is left out on the way is said in the notes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path

from alignment.dump.keys import Key
from alignment.dump.model import Dump
from alignment.dump.readers.anchor_pairs import pair_anchors
from alignment.dump.readers.arrays import as_loose_array
from alignment.dump.readers.formats import Content, Source, sources_at
from alignment.dump.readers.options import ReadOptions
from alignment.dump.readers.series import GRAD_NORM, LOSS
from alignment.errors import AlignError


def open_pair(a: Path, b: Path, options: ReadOptions | None = None) -> tuple[Dump, Dump]:
    """Notes about the pair are added to the first dump's."""
    options = options or ReadOptions()
    found = sources_at(a), sources_at(b)
    chosen = _choose(*found)
    first = chosen[0].read(options)
    second = chosen[1].read(dataclasses.replace(options, order_a=options.order_b))
    notes = first.info["notes"]
    for source, sources in zip(chosen, found, strict=True):
        others = [other.format.name for other in sources if other != source]
        if others and source.format.content is not Content.RUN:
            notes.append(
                f"{source.path} was read as {source.format.name}; also there, not compared: {', '.join(others)}"
            )
    contents = {source.format.content for source in chosen}
    if contents == {Content.ARRAYS} and first.format != second.format:
        for dump in (first, second):  # only a checkpoint knows that its arrays are weights
            dump.tensors = {tensor.key: tensor for tensor in map(as_loose_array, dump.tensors.values())}
    if Content.LOSSES in contents:
        _narrow_to_losses(first, second)
    if options.steps or contents & {Content.LOSSES, Content.ANCHORS}:
        _match_steps(first, second, options, anchors=Content.ANCHORS in contents)
    if Content.ANCHORS in contents:
        pair_anchors(first, second, options)
    return first, second


def _choose(first: list[Source], second: list[Source]) -> tuple[Source, Source]:
    for a, b in itertools.product(first, second):
        contents = {a.format.content, b.format.content}
        if len(contents) == 1 or contents == {Content.RUN, Content.LOSSES}:
            return a, b
    one, other = (f"{s.path} ({s.format.name}) holds {s.format.content.value}" for s in (first[0], second[0]))
    raise AlignError(f"nothing in common to compare: {one}, and {other}")


def _keep(dump: Dump, wanted: Callable[[Key], bool]) -> None:
    dump.tensors = {key: tensor for key, tensor in dump.tensors.items() if wanted(key)}


def _narrow_to_losses(a: Dump, b: Dump) -> None:
    """A loss file holds a step's loss, and perhaps its gradient norm."""
    held = [{key.name for key in dump.tensors if key.micro is None} & {LOSS, GRAD_NORM} for dump in (a, b)]
    common = held[0] & held[1]
    for dump, names in zip((a, b), held, strict=True):
        if LOSS not in names:
            raise AlignError(f"{dump.path}: holds no step's loss to compare with a loss file")
        before = len(dump.tensors)
        _keep(dump, lambda key: key.micro is None and key.name in common and key.kind in ("loss", "optimizer"))
        if left_out := before - len(dump.tensors):
            a.info["notes"].append(
                f"only {' and '.join(sorted(common, reverse=True))} could be compared:"
                f" the other side cannot match {left_out:,} more entries of {dump.path}"
            )
        if dump.info["evidence"] == "digests":  # a dump keeps the values of these whatever else it drops
            dump.info["evidence"] = "numbers"


def _match_steps(a: Dump, b: Dump, options: ReadOptions, *, anchors: bool) -> None:
    """Both sides need the same steps. Past those that are required, the longer is cut to the shorter."""
    shorter, longer = sorted((a, b), key=lambda dump: dump.steps[-1])
    end, last = shorter.steps[-1], longer.steps[-1]
    if end < last and not options.steps:
        hint = (
            "; if only one side prints its MTP loss, say so with --order-a or --order-b"
            if anchors and not last % end
            else ""
        )
        raise AlignError(
            f"{shorter.path}: truncated? It ends at step {end}, and {longer.path} at step {last};"
            f" pass --steps {end} if that many are enough{hint}"
        )
    if end < last:
        _keep(longer, lambda key: key.step <= end)
        a.info["notes"].append(f"{longer.path} goes on to step {last}; steps after {end} were not compared")
    if odd := set(a.steps) ^ set(b.steps):
        lacking = b if min(odd) in a.steps else a
        raise AlignError(f"{lacking.path}: step {min(odd)} is missing; log every step on both sides")
