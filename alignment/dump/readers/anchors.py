"""Logs with `per_token_loss:` and `final_loss:` lines, which hash a microbatch's losses as float32.

The lines carry no step, so a record's place follows from counting, and one lost line would shift all that follow.

    per_token_loss: rank=0 shape=[1, 512] md5=0f343b0931126a20f133d67c2b018a3b
    final_loss: rank=0 val=11.93121337890625 md5=5d41402abc4b2a76b9719d911017c592

They become `per_token_loss.rank0` and `final_loss.rank0`, and for MTP `per_token_loss.mtp.rank0` and so on. If only one
side prints MTP's loss, the main loss alone is compared. The numbers that the log prints for each step are compared too.
Equally many ranks with other numbers are paired in order. A rank whose lines are in two files counts once if they are
equal; if they are not, the user has to name one run's logs.

Under either gate, the exit status is 0 if every hash is equal. It is 1 for a `final_loss` beyond the limit, other
shapes, a NaN or Inf, or the hash of NaN. It is 2 for a cut line, an empty shape, a rank with fewer lines than another,
an unfinished step, or different numbers of ranks. With `final_loss` within the limit, equal per-token hashes are
`rounding`. Unequal ones give 2, or 1 under `--gate bitwise`.
"""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Iterable, Iterator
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
_MD5_OF_NOTHING = hashlib.md5(usedforsecurity=False).digest()
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Record(NamedTuple):
    md5: bytes
    shape: Shape = ()
    printed: str = ""  # final_loss only


Streams = dict[tuple[int, str], list[Record]]  # by rank and kind


def name_of(kind: str, loss: str, rank: int) -> str:
    return f"{kind}.rank{rank}" if loss == MAIN else f"{kind}.{loss}.rank{rank}"


class Anchors:
    """The anchors of one side, checked to make whole steps."""

    def __init__(self, path: Path, files: dict[Path, Streams], order: tuple[str, ...], options: ReadOptions) -> None:
        self.path, self.order, self._files = path, order, list(files)
        self.notes: list[str] = []
        self.streams = _merge_files(files, self.notes)
        self.per_step = options.microbatches * len(order)
        self.steps = _whole_steps(path, self.streams, self.per_step, options.steps, self.notes)
        if self.steps < (options.steps or 0):
            raise AlignError(f"{path}: {options.steps} steps are required, but it ends at step {self.steps}")
        if all(kind == PER_TOKEN for _, kind in self.streams):
            self.notes.append(f"{path} has no {FINAL} lines, so a loss that is NaN at only some tokens would go unseen")

    def dump(self, steps: Iterable[int] | None = None) -> Dump:
        tensors = {}
        for step in range(1, self.steps + 1) if steps is None else steps:
            for place in range(self.per_step):
                micro, turn = divmod(place, len(self.order))
                for (rank, kind), records in self.streams.items():
                    key = Key(step, micro, "loss" if kind == FINAL else "output", name_of(kind, self.order[turn], rank))
                    record = records[(step - 1) * self.per_step + place]
                    tensors[key] = (_final if kind == FINAL else _per_token)(key, record)
        info = {"evidence": "digests", "notes": self.notes, "ranks": sorted({rank for rank, _ in self.streams})}
        return Dump(self.path, tensors, "anchor log", info, files=self._files)


def take_records(line: str, streams: Streams) -> tuple[str, bool]:
    """Add the anchors of a line to `streams`. Returns the rest of the line, and whether it had any."""
    rest, found = line, False
    while "rank=" in rest and (match := _RECORD.search(rest)):
        token_rank, sizes, final_rank, printed, md5 = match.groups()
        if (digest := bytes.fromhex(md5)) == _MD5_OF_NOTHING and not token_rank:
            raise BadRecord("an anchor has the hash of an empty tensor, which proves nothing")
        if token_rank:
            streams[int(token_rank), PER_TOKEN].append(Record(digest, _shape(sizes, digest == _MD5_OF_NOTHING), ""))
        else:
            streams[int(final_rank), FINAL].append(Record(digest, (), printed))
        rest, found = rest[: match.start()] + " " + rest[match.end() :], True
    if "rank=" in rest and _START.search(rest):
        raise BadRecord(f"an anchor is truncated or garbled: {line.strip()[-120:]!r}")
    return rest, found


@functools.lru_cache(maxsize=4096)
def _shape(sizes: str, hashed_nothing: bool) -> Shape:
    shape = tuple(map(int, re.findall(r"\d+", sizes)))
    if hashed_nothing or not (shape and all(shape)):
        raise BadRecord(f"{PER_TOKEN} of {list(shape)} has an empty shape or the hash of nothing, so it proves nothing")
    return shape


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
    """How many steps every rank finished. An unfinished step is allowed only after the required steps."""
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


def is_finite(record: Record) -> bool:
    if record.md5 in _nonfinite_hashes(math.prod(record.shape)):
        return False
    return abs(float(record.printed or 0)) <= _LARGEST_FLOAT32


def has_nan(streams: Streams) -> bool:
    return not all(is_finite(record) for stream in streams.values() for record in stream)


def _md5(values: np.ndarray) -> bytes:
    return hashlib.md5(values.tobytes(), usedforsecurity=False).digest()


@functools.lru_cache(maxsize=256)
def _nonfinite_hashes(size: int) -> frozenset[bytes]:
    if not 0 < size <= _MAX_TOKENS_TO_HASH:
        return frozenset()
    return frozenset(_md5(np.full(size, bits, "<u4")) for bits in _NONFINITE_BITS)


def _per_token(key: Key, record: Record) -> Tensor:
    shape = record.shape
    # A hash shows NaN only where every token has it. The final_loss beside it shows the rest.
    finite = record.md5 not in _nonfinite_hashes(math.prod(shape))
    piece = Piece(shape, (0,) * len(shape), None, f"md5:{record.md5.hex()}", finite)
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
    tensor.pieces[0].digest, tensor.pieces[0].finite = f"md5:{record.md5.hex()}", bool(np.isfinite(value))
    return tensor
