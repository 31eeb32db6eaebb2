"""Opening inputs as dumps. All that two inputs both hold is compared, and the rest is listed as left out."""

from __future__ import annotations

from pathlib import Path

from alignment.dump.keys import PHASES
from alignment.dump.model import Dump, LeftOut, Tensor
from alignment.dump.readers.accounting import (
    ANCHORS,
    ARRAYS,
    LAYERS,
    LOSSES,
    RUN,
    contents,
    leave_out_unknown,
    leave_out_unshared,
    refuse_shared_files,
    shared_contents,
)
from alignment.dump.readers.anchor_pairs import pair_anchors
from alignment.dump.readers.anchors import Anchors
from alignment.dump.readers.array_pairs import pair_arrays, read_as_bfloat16
from alignment.dump.readers.history import History, history_of, history_of_dump, name_in
from alignment.dump.readers.history_pairs import pair_histories, set_aside_printed
from alignment.dump.readers.history_tensors import tensors_of
from alignment.dump.readers.inputs import Input, read_input
from alignment.dump.readers.loose import Opaque
from alignment.dump.readers.options import PRINTED, ReadOptions, ignore_flag
from alignment.dump.readers.steps import match_steps, require_steps
from alignment.dump.readers.terms import is_loss
from alignment.errors import AlignError

_EVIDENCE = ("tensors", "digests", "numbers", "rounded")  # the strongest first


def open_any(path: Path, options: ReadOptions | None = None) -> Dump:
    options = options or ReadOptions()
    side = _read(path, options)
    parts = [_whole(side, content, options) for content in contents(side) if content in (RUN, LAYERS, ANCHORS)]
    if side.series and not side.run:
        history = history_of(path, side.series, options)
        parts.append(_history_dump(history, None))
    if side.arrays:
        parts.append(_array_dump(side, options, alone=not parts))
    opaque = [f"{entry.name} ({entry.what})" for entry in side.arrays.values() if isinstance(entry, Opaque)]
    side.left_out += [LeftOut(f"{path}: not read: {name}", True) for name in (*opaque, *side.unknown)]
    return _joined(side, parts, options)


def open_pair(a: Path, b: Path, options: ReadOptions | None = None) -> tuple[Dump, Dump]:
    """Notes about the pair are added to the first dump's."""
    options = options or ReadOptions()
    one, other = _read(a, options), _read(b, options)
    shared = shared_contents(one, other)
    pairs = [_pair_whole(one, other, content, options) for content in (RUN, LAYERS, ANCHORS) if content in shared]
    if ARRAYS in shared:
        pair_arrays(one, other, options)
        pairs.append(
            (_array_dump(one, options, alone=len(shared) == 1), _array_dump(other, options, alone=len(shared) == 1))
        )
    if LOSSES in shared:
        pairs += _pair_losses(one, other, options, ANCHORS in shared, any(first.tensors for first, _ in pairs))
    for side, rest in ((one, other), (other, one)):
        leave_out_unshared(side, rest, shared)
    leave_out_unknown(one, other)
    refuse_shared_files(one, other)
    first, second = (_joined(side, [pair[n] for pair in pairs], options) for n, side in enumerate((one, other)))
    if not (first.tensors or second.tensors):
        reasons = [part.text for dump in (first, second) for part in dump.left_out]
        raise AlignError("\n".join([f"nothing is left to compare in {a} and {b}", *reasons[:8]]))
    return first, second


def _read(path: Path, options: ReadOptions) -> Input:
    side = read_input(path, options)
    if options.uint16 == "bfloat16":
        read_as_bfloat16(side)
    return side


def _whole(side: Input, content: str, options: ReadOptions) -> Dump:
    if content == ANCHORS:
        return Anchors(side.path, side.anchors, options.order_a, options).dump()
    dump = side.run or side.layers
    assert dump is not None
    require_steps(dump, options.steps)
    return dump


def _pair_whole(a: Input, b: Input, content: str, options: ReadOptions) -> tuple[Dump, Dump]:
    if content == ANCHORS:
        ours = Anchors(a.path, a.anchors, options.order_a, options)
        return pair_anchors(ours, Anchors(b.path, b.anchors, options.order_b, options), options)
    first, second = _whole(a, content, options), _whole(b, content, options)
    if options.steps:
        match_steps(first, second, options, anchors=False)
    return first, second


def _array_dump(side: Input, options: ReadOptions, *, alone: bool) -> Dump:
    tensors = {entry.key: entry for entry in side.arrays.values() if isinstance(entry, Tensor)}
    dump = Dump(side.path, tensors, side.array_format, {"evidence": "tensors", "notes": []})
    if alone and tensors and not options.ignore:  # otherwise --steps is about the logs beside them
        require_steps(dump, options.steps)
    return dump


def _history_dump(history: History, other: History | None) -> Dump:
    rounded = any(column.resolution.any() for column in history.columns.values())
    info = {"evidence": "rounded" if rounded else "numbers", "notes": history.notes}
    name = ", ".join(sorted(history.formats))
    return Dump(history.path, tensors_of(history, other), name, info, left_out=history.left_out)


def _pair_losses(a: Input, b: Input, options: ReadOptions, hashed: bool, more: bool) -> list[tuple[Dump, Dump]]:
    """`hashed` says that anchors are compared as well, and `more` that anything is."""
    try:
        one, other = (
            history_of_dump(_whole(side, RUN, options)) if side.run else history_of(side.path, side.series, options)
            for side in (a, b)
        )
        pair_histories(one, other, options, anchors=hashed)
    except AlignError as error:
        if not more:
            raise
        # The rest may still show a difference.
        files = dict.fromkeys(name_in(side.path, series.path) for side in (a, b) for series in side.series)
        mixed = any(series.path in side.anchors for side in (a, b) for series in side.series)
        logs = {
            name_in(s.path, each.path) for s in (a, b) for each in s.series if mixed and each.format.endswith("log")
        }
        flags = map(ignore_flag, [PRINTED] * mixed + [name for name in files if name not in logs])
        a.left_out.append(LeftOut(f"{error}. To compare only the rest, pass {' '.join(flags)}", True))
        return []
    if not more and not any(map(is_loss, (*one.columns, *other.columns))):
        one.left_out.append(LeftOut(f"{a.path} and {b.path} have no loss left to compare", True))
    set_aside_printed(one, other, other_evidence=more)
    first, second = _history_dump(one, other), _history_dump(other, one)
    for side, dump, history in ((a, first, one), (b, second, other)):
        if side.run:
            dump.path, dump.settings, dump.info = side.run.path, side.run.settings, side.run.info | dump.info
            text = f"only {' and '.join(history.columns)} could be compared"
            first.info["notes"].append(f"{text}: the other side cannot match the rest of {side.run.path}")
            dump.left_out.append(
                LeftOut(f"{side.run.path}: everything except its {' and '.join(history.columns)}", False)
            )
    return [(first, second)]


def _joined(side: Input, parts: list[Dump], options: ReadOptions) -> Dump:
    dump = parts[0] if parts else Dump(side.path, {}, info={"evidence": "tensors", "notes": []})
    if len(parts) > 1:
        tensors = [item for part in parts for item in part.tensors.items()]
        dump.tensors = dict(sorted(tensors, key=lambda item: (item[0].step, PHASES.index(item[0].phase))))
        if len(dump.tensors) < len(tensors):
            raise AlignError(f"{side.path}: its formats use the same names; name the files to compare")
        dump.format = dump.format if side.run else ", ".join(part.format for part in parts)
        used = [part.info["evidence"] for part in parts if part.tensors]
        dump.info["evidence"] = max(used, key=_EVIDENCE.index, default="tensors")
        dump.info["notes"] = [note for part in parts for note in part.info["notes"]]
        dump.left_out = [each for part in parts for each in part.left_out]
    if dump.format == "anchor log" and any(tensor.resolution for tensor in dump.tensors.values()):
        dump.info["evidence"] = "rounded"
    dump.info["notes"] += side.notes
    dump.files = ([side.run.path] if side.run and (side.files or side.run.path != side.path) else []) + side.files
    dump.left_out += side.left_out
    for file, crash in side.crashes.items():
        text = f"{file}: a crash follows its last record ({crash!r})"
        advice = f"; if the steps before it are enough, pass --steps {max(dump.steps, default=1)}"
        dump.left_out.append(LeftOut(text if options.steps else text + advice, not options.steps))
    return dump
