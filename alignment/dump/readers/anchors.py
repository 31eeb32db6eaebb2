"""Logs with `per_token_loss:` and `final_loss:` lines, which hash a microbatch's losses as float32.

The lines carry no step, so a record's place follows from counting, and one lost line would shift all that follow.
"""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alignment.dump.keys import Key
from alignment.dump.model import Dump, Piece, Shape, Tensor
from alignment.dump.readers.options import MAIN, ReadOptions
from alignment.dump.readers.series import BadRecord, last_digit
from alignment.dump.readers.text import NUMBER
from alignment.errors import AlignError

PER_TOKEN, FINAL = "per_token_loss", "final_loss"

_START = re.compile(rf"({PER_TOKEN}|{FINAL}):\s*rank=")
_RECORD = re.compile(
    rf"(?:{PER_TOKEN}:\s*rank=(\d{{1,9}})\s+shape=\[((?:\s*\d{{1,12}}\s*(?:,|(?=\]))){{0,8}})\s*\]"
    rf"|{FINAL}:\s*rank=(\d{{1,9}})\s+val=({NUMBER}))\s+md5=([0-9a-fA-F]{{32}})",
    re.ASCII,
)
# NaN as x86 and ARM, x86 for 0/0, and CUDA write it; then the infinities.
_NONFINITE_BITS = (0x7FC00000, 0xFFC00000, 0x7FFFFFFF, 0x7F800000, 0xFF800000)
_MAX_TOKENS_TO_HASH = 1 << 22
_MAX_NEIGHBOURS = 64
_MD5_OF_NOTHING = hashlib.md5(usedforsecurity=False).hexdigest()


class Record(NamedTuple):
    md5: str
    shape: Shape = ()
    printed: str = ""  # final_loss only


Streams = dict[tuple[int, str], list[Record]]  # by rank and kind


def name_of(kind: str, loss: str, rank: int) -> str:
    return f"{kind}.rank{rank}" if loss == MAIN else f"{kind}.{loss}.rank{rank}"


def read(path: Path, files: dict[Path, Streams], options: ReadOptions) -> Dump:
    notes: list[str] = []
    streams = _merge_files(files, notes)
    order = options.order_a
    per_step = options.microbatches * len(order)
    steps = _whole_steps(path, streams, per_step, options.steps, notes)
    tensors = {}
    for index in range(steps * per_step):
        step, micro = divmod(index // len(order), options.microbatches)
        for (rank, kind), records in streams.items():
            key = Key(
                step + 1, micro, "loss" if kind == FINAL else "output", name_of(kind, order[index % len(order)], rank)
            )
            tensors[key] = (_final if kind == FINAL else _per_token)(key, records[index])
    if all(kind == PER_TOKEN for _, kind in streams):
        notes.append(f"{path} has no {FINAL} lines, so a loss that is NaN at only some tokens would go unseen")
    ranks = sorted({rank for rank, _ in streams})
    info = {"evidence": "digests", "notes": notes, "ranks": ranks}
    return Dump(path, tensors, "anchor log", info, files=list(files))


def take_records(line: str, streams: Streams) -> tuple[str, bool]:
    """Add the anchors of a line to `streams`. Returns the rest of the line, and whether it had any."""
    records = _RECORD.findall(line)
    if len(records) != len(_START.findall(line)):
        raise BadRecord(f"an anchor is truncated or garbled: {line.strip()[-120:]!r}")
    for token_rank, sizes, final_rank, printed, md5 in records:
        shape = tuple(map(int, re.findall(r"\d+", sizes)))
        if token_rank and not (shape and all(shape)):
            raise BadRecord(f"{PER_TOKEN} has the empty shape {list(shape)}, so its hash proves nothing")
        if md5.lower() == _MD5_OF_NOTHING:
            raise BadRecord("an anchor has the hash of an empty tensor, which proves nothing")
        stream = (int(token_rank), PER_TOKEN) if token_rank else (int(final_rank), FINAL)
        streams[stream].append(Record(md5.lower(), shape, printed))
    return _RECORD.sub("", line), bool(records)


def _merge_files(files: dict[Path, Streams], notes: list[str]) -> Streams:
    """Launchers copy a rank's output into a second log. Counting it twice would invent steps."""
    streams: Streams = {}
    source: dict[tuple[int, str], Path] = {}
    for file, found in files.items():
        for stream, records in found.items():
            first = source.setdefault(stream, file)
            if streams.setdefault(stream, records) != records:
                raise AlignError(f"{first} and {file} hold different anchors of rank {stream[0]}; name one run's logs")
            if first != file and (note := f"{file} repeats anchors of {first}; they count once") not in notes:
                notes.append(note)
    return {stream: streams[stream] for stream in sorted(streams, key=lambda s: (s[0], s[1] == FINAL))}


def _whole_steps(path: Path, streams: Streams, per_step: int, required: int | None, notes: list[str]) -> int:
    """How many steps every rank finished. A ragged end is allowed only past the steps that are required."""
    ranks, kinds = (sorted(set(values)) for values in zip(*streams, strict=True))
    counts = {
        f"rank {rank} has {(n := len(streams.get((rank, kind), ())))} {kind}": n for rank in ranks for kind in kinds
    }
    fewest, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    steps = counts[fewest] // per_step
    if counts[most] == steps * per_step:
        return steps
    if required and steps >= required:
        notes.append(f"{path} ends inside step {steps + 1}, which is left out")
        return steps
    if counts[fewest] != counts[most]:
        raise AlignError(f"{path}: truncated, or lines were lost: {fewest} lines, but {most}")
    raise AlignError(
        f"{path}: truncated inside step {steps + 1}: {most} lines, and a step has {per_step}"
        " (--microbatches times the losses in the order)"
    )


def has_nan(streams: Streams) -> bool:
    records = (record for stream in streams.values() for record in stream)
    return any(
        r.md5 in _nonfinite_hashes(math.prod(r.shape)) or not math.isfinite(float(r.printed or 0)) for r in records
    )


def _md5(values: np.ndarray) -> str:
    return hashlib.md5(values.tobytes(), usedforsecurity=False).hexdigest()


@functools.lru_cache(maxsize=256)
def _nonfinite_hashes(size: int) -> frozenset[str]:
    if not 0 < size <= _MAX_TOKENS_TO_HASH:
        return frozenset()
    return frozenset(_md5(np.full(size, bits, "<u4")) for bits in _NONFINITE_BITS)


def _per_token(key: Key, record: Record) -> Tensor:
    shape = record.shape
    # A hash shows NaN only where every token has it. The final_loss beside it shows the rest.
    finite = record.md5 not in _nonfinite_hashes(math.prod(shape))
    piece = Piece(shape, (0,) * len(shape), None, f"md5:{record.md5}", finite)
    return Tensor(key, "float32", shape, [piece], key.name, sequence_axes=(1,) if len(shape) == 2 else ())


def _candidates(value: np.float32, resolution: float) -> Iterator[np.float32]:
    """The float32 numbers that would print like `value`, nearest first."""
    yield value
    below = above = value
    for _ in range(_MAX_NEIGHBOURS):
        below, above = np.nextafter(below, np.float32("-inf")), np.nextafter(above, np.float32("inf"))
        if float(above) - float(below) > 4 * resolution:
            return
        yield from (below, above)


def _final(key: Key, record: Record) -> Tensor:
    """The hash tells which float32 was printed. Where it fits none, the value counts as rounded."""
    with np.errstate(over="ignore"):
        value = np.float32("nan" if record.md5 in _nonfinite_hashes(1) else record.printed)
        resolution = last_digit(record.printed) if np.isfinite(value) else 0.0
        exact = next((each for each in _candidates(value, resolution) if _md5(np.asarray(each)) == record.md5), None)
    if exact is not None:
        value, resolution = exact, 0.0
    tensor = Tensor.of(key, np.asarray(value), native=key.name, resolution=resolution)
    tensor.pieces[0].digest, tensor.pieces[0].finite = f"md5:{record.md5}", bool(np.isfinite(value))
    return tensor
