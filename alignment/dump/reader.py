"""Opening a dump. Whatever is cut off, mixed up or damaged is refused here, before anything is compared."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignment.dump import layout
from alignment.dump.digest import ALGORITHMS, algorithm_of, digest_of
from alignment.dump.dtypes import DTYPES
from alignment.dump.keys import PHASE_OF_KIND, PHASES, Key
from alignment.dump.model import Dump, FileStorage, Piece, Shape, Tensor
from alignment.dump.shards import assemble
from alignment.dump.tensorfile import read_header
from alignment.errors import AlignError
from alignment.files import read_json_object

MAX_RECORD_BYTES = 1 << 16
_VERIFY_BLOCK = 1 << 18


def is_dump(path: Path) -> bool:
    """Whether a dump was at least begun at `path`."""
    return path.is_dir() and any(path.glob("rank*.index.jsonl"))


def open_dump(path: Path, *, verify: bool = False) -> Dump:
    """Check manifests, indexes and file sizes, and rehash each file that was touched or copied since it was written.

    `verify` rehashes every file.
    """
    first = _manifest(path, 0)
    tensors: dict[Key, Tensor] = {}
    summands: dict[Key, int] = {}
    order: dict[Key, tuple[float, ...]] = {}
    settings: dict[str, dict[str, Any]] = {}
    try:
        for rank in range(first["world_size"]):
            manifest = _manifest(path, rank) if rank else first
            if any(manifest[name] != first[name] for name in ("run", "world_size")) or manifest["rank"] != rank:
                raise AlignError(f"{path}: rank {rank}'s part comes from another run than rank 0's")
            settings.update({name: dict(values) for name, values in manifest["settings"].items()})
            for position, (tensor, count) in enumerate(_rank_tensors(path, manifest, verify)):
                key, known = tensor.key, tensors.setdefault(tensor.key, tensor)
                if known is tensor:
                    summands[key], order[key] = count, _order(key, int(manifest["stage"]), position)
                elif (known.shape, known.dtype, summands[key]) == (tensor.shape, tensor.dtype, count):
                    known.pieces += tensor.pieces
                else:
                    raise AlignError(f"{path}: ranks {known.pieces[0].rank} and {rank} disagree on the form of {key}")
        info = dict(first["info"])
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise AlignError(f"{path}: malformed manifest or index ({type(error).__name__}: {error})") from None
    except OSError as error:
        raise AlignError(f"{error.filename or path}: {error.strerror}") from None
    if not tensors:
        raise AlignError(f"{path}: the dump holds no tensors")
    for key, tensor in tensors.items():
        piece = tensor.pieces[0]
        if len(tensor.pieces) > 1 or summands[key] != 1 or piece.shape != tensor.shape or any(piece.offset):
            assemble(tensor, summands[key], path)
    return Dump(path, {key: tensors[key] for key in sorted(order, key=order.__getitem__)}, "dump", info, settings)


def check_digests(tensor: Tensor) -> None:
    """Raise unless the stored bytes are the ones that were written."""
    for piece in (*tensor.pieces, *(copy for _, copy in tensor.copies)):
        storage = piece.storage
        if not isinstance(storage, FileStorage) or not piece.digest or algorithm_of(piece.digest) not in ALGORITHMS:
            continue
        size = math.prod(piece.shape)
        blocks = (storage.read(start, min(start + _VERIFY_BLOCK, size)) for start in range(0, size, _VERIFY_BLOCK))
        if digest_of(blocks, tensor.dtype, piece.shape, algorithm_of(piece.digest)) != piece.digest:
            raise AlignError(f"{storage.path}: corrupted: {tensor.key} does not match its digest")


def _order(key: Key, stage: int, position: int) -> tuple[float, ...]:
    """The order of one process that runs every forward before any backward, whatever the schedule really was."""
    micro = math.inf if key.micro is None else key.micro
    return key.step, PHASES.index(key.phase), micro, -stage if key.phase == "backward" else stage, position


def _manifest(directory: Path, rank: int) -> dict[str, Any]:
    path = directory / layout.manifest_name(rank)
    if not path.exists():
        if not is_dump(directory):
            raise AlignError(f"{directory}: not a dump" if directory.exists() else f"{directory}: no such directory")
        raise AlignError(f"{directory}: incomplete dump: rank {rank} did not finish ({path.name} is missing)")
    manifest = read_json_object(path)
    if manifest.get("format") != layout.FORMAT:
        raise AlignError(f"{path}: not the manifest of a dump")
    if manifest.get("version") != layout.VERSION:
        raise AlignError(f"{path}: format version {manifest.get('version')}; this release reads {layout.VERSION}")
    return manifest


def _inside(directory: Path, name: str) -> Path:
    path = directory / name
    if path.resolve().parent != directory.resolve() or (path.exists() and not path.is_file()):
        raise AlignError(f"{directory}: {name!r} points outside the dump, or is not a plain file")
    return path


def _sizes(values: list[Any]) -> Shape:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError(f"{values!r:.80} is not a list of sizes")
    return tuple(values)


def _records(path: Path, manifest: dict[str, Any]) -> Iterator[dict[str, Any]]:
    state = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
        if state.hexdigest() != manifest["index_sha256"]:
            raise AlignError(f"{path}: truncated or corrupted: it does not match its manifest")
        file.seek(0)
        while line := file.readline(MAX_RECORD_BYTES):
            yield json.loads(line)


def _rank_tensors(directory: Path, manifest: dict[str, Any], verify: bool) -> Iterator[tuple[Tensor, int]]:
    """Each record as a tensor of one piece, with the number of summands that the whole has."""
    files = []
    for item in manifest["files"]:
        path = _inside(directory, item["name"])
        stat = path.stat()
        if stat.st_size != item["bytes"]:
            raise AlignError(f"{path}: truncated or altered: {stat.st_size:,} bytes, not {item['bytes']:,}")
        suspect = verify or stat.st_mtime_ns != item["mtime_ns"]
        if suspect:
            read_header(path)
        files.append((path, stat.st_size, suspect))
    rank = manifest["rank"]
    for record in _records(_inside(directory, layout.index_name(rank)), manifest):
        key = Key(record["step"], record["micro"], record["kind"], record["name"])
        _sizes([key.step, key.micro or 0])
        texts = (key.name, record["native"], record["digest"], record.get("owner", ""))
        if key.kind not in PHASE_OF_KIND or record["dtype"] not in DTYPES or not all(type(t) is str for t in texts):
            raise ValueError(f"bad record for {key}")
        shape, element = _sizes(record["shape"]), DTYPES[record["dtype"]].storage
        storage, suspect = None, False
        if "file" in record:
            number, position = _sizes([record["file"], record["at"]])
            path, file_bytes, suspect = files[number]
            if position + math.prod(shape) * element.itemsize > file_bytes:
                raise AlignError(f"{path}: the index places {key} outside the file")
            storage = FileStorage(path, position, element)
        piece = Piece(shape, (0,) * len(shape), storage, record["digest"], record["finite"] is True, rank)
        whole, summands = shape, 1
        if place := record.get("place"):
            whole, piece.offset = _sizes(place["whole"]), _sizes(place["offset"])
            piece.summand, summands = _sizes([place["summand"], place["summands"]])
        axes = tuple(axis for axis in _sizes(record.get("sequence_axes", ())) if axis < len(whole))
        tensor = Tensor(key, record["dtype"], whole, [piece], record["native"], axes, record.get("owner"))
        if suspect:
            check_digests(tensor)
        yield tensor, summands
