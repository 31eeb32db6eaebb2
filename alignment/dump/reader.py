"""Opening a dump. Whatever is cut off, mixed up or damaged is refused here, before anything is compared."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from alignment.dump import layout
from alignment.dump.digest import ALGORITHMS, algorithm_of, digest_of
from alignment.dump.dtypes import DTYPES
from alignment.dump.keys import PHASE_OF_KIND, PHASES, Key
from alignment.dump.model import Dump, FileStorage, Piece, Tensor, parse_shape, parse_sizes
from alignment.dump.shards import assemble
from alignment.dump.sketch.stored import StoredSketch
from alignment.dump.tensorfile import read_header
from alignment.errors import AlignError
from alignment.files import read_json_object

MAX_RECORD_BYTES = 1 << 16
_VERIFY_BLOCK = 1 << 18
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Counts(NamedTuple):
    """Of a whole tensor."""

    summands: int = 1
    tokens: int = 0  # if its rows are packed


def is_dump(path: Path) -> bool:
    """Whether a dump was at least begun at `path`."""
    return path.is_dir() and any(path.glob("rank*.index.jsonl"))


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Records make no cycles, and searching them for some takes a third of the time of opening a dump."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def open_dump(path: Path, *, verify: bool = False) -> Dump:
    """Check manifests, indexes and file sizes, and rehash each file that was touched or copied since it was written.

    `verify` rehashes every file.
    """
    first = _manifest(path, 0)
    tensors: dict[Key, Tensor] = {}
    counts: dict[Key, _Counts] = {}
    order: dict[Key, tuple[float, ...]] = {}
    settings: dict[str, dict[str, Any]] = {}
    parameters: dict[str, dict[str, str]] = {}
    try:
        for rank in range(first["world_size"]):
            manifest = _manifest(path, rank) if rank else first
            if any(manifest[name] != first[name] for name in ("run", "world_size")) or manifest["rank"] != rank:
                raise AlignError(f"{path}: rank {rank}'s part comes from another run than rank 0's")
            settings.update({name: dict(values) for name, values in manifest["settings"].items()})
            for name, facts in manifest.get("parameters", {}).items():
                parameters.setdefault(name, {str(fact): str(value) for fact, value in facts.items()})
            stage, stages = manifest["stage"], manifest.get("virtual_stages", {})
            for position, (tensor, count) in enumerate(_rank_tensors(path, manifest, verify)):
                key, known = tensor.key, tensors.setdefault(tensor.key, tensor)
                if known is tensor:
                    counts[key], order[key] = count, _order(key, int(stages.get(key.name, stage)), position)
                elif (known.shape, known.dtype, counts[key]) == (tensor.shape, tensor.dtype, count):
                    known.pieces += tensor.pieces
                else:
                    raise AlignError(f"{path}: ranks {known.pieces[0].rank} and {rank} disagree on the form of {key}")
        if (path / layout.index_name(first["world_size"])).exists():
            raise AlignError(f"{path}: more ranks wrote to it than the {first['world_size']} that rank 0 names")
        info = dict(first["info"])
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise AlignError(f"{path}: malformed manifest or index ({type(error).__name__}: {error})") from None
    except OSError as error:
        raise AlignError(f"{error.filename or path}: {error.strerror}") from None
    if not tensors:
        raise AlignError(f"{path}: the dump holds no tensors")
    for key, tensor in tensors.items():
        if counts[key] != _Counts() or not _in_one_piece(tensor):
            assemble(tensor, counts[key].summands, path, counts[key].tokens)
    ordered = {key: tensors[key] for key in sorted(order, key=order.__getitem__)}
    saved = _saved(path, first["run"], verify) if info.get("has_saved_state") else {}
    return Dump(path, ordered, "dump", info, settings, parameters=parameters, saved=saved)


def _saved(directory: Path, run: str, verify: bool) -> dict[Key, Tensor]:
    path = directory / layout.SAVED
    if path.is_symlink() or _manifest(path, 0).get("run") != run:
        raise AlignError(f"{path}: is a link, or comes from another run than the dump around it")
    return open_dump(path, verify=verify).tensors


def check_digests(*tensors: Tensor) -> None:
    """Raise unless the stored bytes are the ones that were written."""
    large = []
    for tensor in tensors:
        if tensor.size > _VERIFY_BLOCK:
            large.append(tensor)
        else:
            _check_pieces(tensor)
    if large:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(_check_pieces, large))


def _check_pieces(tensor: Tensor) -> None:
    for piece in (*tensor.pieces, *(copy for _, copy in tensor.copies)):
        storage = piece.storage
        if piece.sketch:
            piece.sketch.read()
        if not isinstance(storage, FileStorage) or not piece.digest or algorithm_of(piece.digest) not in ALGORITHMS:
            continue
        size = math.prod(piece.shape)
        blocks = (storage.read(start, min(start + _VERIFY_BLOCK, size)) for start in range(0, size, _VERIFY_BLOCK))
        if digest_of(blocks, tensor.dtype, piece.shape, algorithm_of(piece.digest)) != piece.digest:
            raise AlignError(f"{storage.path}: corrupted: {tensor.key} does not match its digest")


def _in_one_piece(tensor: Tensor) -> bool:
    piece, *more = tensor.pieces
    return not more and (piece.shape, piece.offset, piece.summand) == (tensor.shape, (0,) * len(tensor.shape), 0)


def _order(key: Key, stage: int, position: int) -> tuple[float, ...]:
    """The order of one process that runs every forward before any backward, whatever the schedule really was."""
    micro = math.inf if key.micro is None else key.micro
    return key.step, PHASES.index(key.phase), micro, -stage if key.phase == "backward" else stage, position


def _manifest(directory: Path, rank: int) -> dict[str, Any]:
    path = _inside(directory, layout.manifest_name(rank))
    if not path.exists():
        if not is_dump(directory):
            raise AlignError(f"{directory}: not a dump" if directory.exists() else f"{directory}: no such directory")
        raise AlignError(f"{directory}: incomplete dump: rank {rank} did not finish ({path.name} is missing)")
    manifest = read_json_object(path)
    if manifest.get("format") != layout.FORMAT:
        raise AlignError(f"{path}: not the manifest of a dump")
    if manifest.get("version") not in layout.READABLE_VERSIONS:
        known = f"{layout.READABLE_VERSIONS[0]} to {layout.VERSION}"
        raise AlignError(f"{path}: format version {manifest.get('version')}; this release reads {known}")
    if not _is_text(json.dumps(manifest, ensure_ascii=False)):
        raise AlignError(f"{path}: holds an escape that is not a Unicode character")
    return manifest


def _is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which no report could then print."""
    return type(value) is str and (value.isascii() or not _SURROGATE.search(value))


def _inside(directory: Path, name: str) -> Path:
    path = directory / name
    if path.name != name or path.is_symlink() or (path.exists() and not path.is_file()):
        raise AlignError(f"{directory}: {name!r} points outside the dump, or is not a plain file")
    return path


def _records(path: Path, manifest: dict[str, Any]) -> Iterator[dict[str, Any]]:
    state = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
        if state.hexdigest() != manifest["index_sha256"]:
            raise AlignError(f"{path}: truncated or corrupted: it does not match its manifest")
        file.seek(0)
        while line := file.readline(MAX_RECORD_BYTES + 1):
            if len(line) > MAX_RECORD_BYTES:
                raise AlignError(f"{path}: a record is longer than the limit of {MAX_RECORD_BYTES:,} bytes")
            yield json.loads(line.decode())


class _File(NamedTuple):
    path: Path
    size: int
    to_rehash: dict[tuple[object, ...], Tensor] | None  # one of those that share their bytes; None: the file is trusted


def _open_file(directory: Path, item: dict[str, Any], verify: bool) -> _File:
    path = _inside(directory, item["name"])
    stat = path.stat()
    if stat.st_size != item["bytes"]:
        raise AlignError(f"{path}: truncated or altered: {stat.st_size:,} bytes, not {item['bytes']:,}")
    if not verify and (stat.st_mtime_ns, stat.st_ctime_ns) == (item["mtime_ns"], item.get("ctime_ns")):
        return _File(path, stat.st_size, None)
    read_header(path)
    return _File(path, stat.st_size, {})


def _rank_tensors(directory: Path, manifest: dict[str, Any], verify: bool) -> list[tuple[Tensor, _Counts]]:
    files = [_open_file(directory, item, verify) for item in manifest["files"]]
    index = _inside(directory, layout.index_name(manifest["rank"]))
    tensors = [_parse_record(record, files, manifest["rank"]) for record in _records(index, manifest)]
    suspects = [tensor for file in files for tensor in (file.to_rehash or {}).values()]
    for tensor in suspects:
        if verify and tensor.has_values and algorithm_of(tensor.digest or "") not in ALGORITHMS:
            raise AlignError(f"{index}: cannot verify {tensor.key}: its digest is of an unknown algorithm")
    check_digests(*suspects)
    return tensors


def _parse_record(record: dict[str, Any], files: list[_File], rank: int) -> tuple[Tensor, _Counts]:
    """The tensor has one piece."""
    key = Key(record["step"], record["micro"], record["kind"], record["name"])
    parse_sizes([key.step] if key.micro is None else [key.step, key.micro])
    texts = (key.name, record["native"], record["digest"], record.get("owner", ""))
    if key.kind not in PHASE_OF_KIND or record["dtype"] not in DTYPES or not all(map(_is_text, texts)):
        raise ValueError(f"bad record for {key!r}")
    shape, element = parse_shape(record["shape"]), DTYPES[record["dtype"]].storage
    piece = Piece(shape, (0,) * len(shape), None, record["digest"], record["finite"] is True, rank)
    tensor, counts = Tensor(key, record["dtype"], shape, [piece], record["native"], owner=record.get("owner")), [1]
    if place := record.get("place"):
        tensor.shape, piece.offset = parse_shape(place["whole"]), parse_sizes(place["offset"])
        piece.summand, *counts = parse_sizes([place["summand"], place["summands"], place.get("tokens", 0)])
    if axes := record.get("sequence_axes"):
        tensor.sequence_axes = tuple(axis for axis in parse_sizes(axes) if axis < len(tensor.shape))
    if "file" in record or "sketch" in record:
        stored = record if "file" in record else record["sketch"]
        number, position = parse_sizes([stored["file"], stored["at"]])
        file = files[number]
        if stored is record:
            piece.storage, size = FileStorage(file.path, position, element), math.prod(shape) * element.itemsize
        else:
            piece.sketch = StoredSketch.parse(stored, file.path, position)
            size = piece.sketch.size * piece.sketch.storage.dtype.itemsize
        if position + size > file.size:
            raise AlignError(f"{file.path}: the index places {key} outside the file")
        if file.to_rehash is not None:
            file.to_rehash.setdefault((position, tensor.dtype, shape, stored["digest"]), tensor)
    return tensor, _Counts(*counts)
