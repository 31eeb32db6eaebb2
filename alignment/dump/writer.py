"""One rank's part of a dump, streamed to disk. Equal tensors are stored once."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from alignment.dump import layout
from alignment.dump.digest import digest_of
from alignment.dump.dtypes import DTYPES, all_finite, decode
from alignment.dump.keys import SUMMARY_KINDS, Key
from alignment.dump.model import Shape
from alignment.dump.sketch.arrays import NUMPY, Arrays
from alignment.dump.sketch.compute import is_sketched, needs_float64, sketch_of
from alignment.dump.sketch.stored import describe
from alignment.dump.spool import Spool
from alignment.dump.tensorfile import TensorFileWriter
from alignment.errors import AlignError
from alignment.files import write_atomic

FILE_BYTES = 1 << 30
REMEMBERED = 1 << 15  # how many of the latest distinct tensors a new one may share its bytes with

Fields = dict[str, Any]  # of a record in the index


@dataclass(frozen=True)
class Place:
    """Where a rank's piece lies in the logical tensor."""

    whole: Shape
    offset: Shape
    summand: int = 0
    summands: int = 1
    tokens: int = 0  # of packed rows: how many the whole has, whose rows end where their documents do


@dataclass(frozen=True)
class Label:
    key: Key
    dtype: str
    native: str = ""
    place: Place | None = None  # None: the rank holds the whole tensor
    sequence_axes: Shape = ()
    owner: str | None = None


class DumpWriter:
    """The manifest is written by `finish` and by nothing else, so a dump that was cut off has none.

    `run` must be equal on all ranks of one run. `stage` is the rank's pipeline stage, which orders its tensors.
    A rank with several virtual stages keeps `virtual_stage` current, and a name belongs to the first that records it.
    """

    def __init__(
        self,
        directory: Path,
        *,
        rank: int = 0,
        world_size: int = 1,
        stage: int = 0,
        run: str = "",
        digests_only: bool = False,
        sketch: bool = False,
    ) -> None:
        if sketch and digests_only:
            raise AlignError("keep either sketches or digests only; a sketch comes with its tensor's digest")
        self.directory, self.rank, self.digests_only, self.sketch = directory, rank, digests_only, sketch
        self._identity = {"rank": rank, "world_size": world_size, "stage": stage, "run": run}
        self.virtual_stage = stage
        self._stages: dict[str, int] = {}
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._index = (directory / layout.index_name(rank)).open("xb")
        except FileExistsError:
            raise AlignError(f"{directory}: already holds a dump or is a file; choose a new directory") from None
        except OSError as error:
            raise AlignError(f"{directory}: cannot write: {error.strerror}") from None
        self._index_hash = hashlib.sha256()
        self._count = 0
        self._files: list[TensorFileWriter] = []
        self._stored: OrderedDict[Hashable, Fields] = OrderedDict()
        self._failure: BaseException | None = None
        self._lock = threading.Lock()  # a backward pass may run on several threads
        self._spool = Spool()

    def add(self, label: Label, raw: np.ndarray, arrays: Arrays = NUMPY) -> None:
        """Record stored elements. The caller may change `raw` as soon as this returns. `arrays` computes sketches."""
        raw, dtype = _stored(raw, label), label.dtype
        digest = digest_of([raw], dtype, raw.shape)
        if self.digests_only and label.key.kind not in SUMMARY_KINDS:
            self.add_digest(label, raw.shape, digest, all_finite(raw, dtype))
        elif self.sketch and is_sketched(label.key.kind, dtype, raw.shape):
            self.add_sketch(label, raw.shape, digest, lambda: decode(raw, dtype), arrays)
        else:
            self._add_once(
                label,
                raw.shape,
                digest,
                None,
                lambda: {"finite": all_finite(raw, dtype), **self._store(label, raw, dtype)},
            )

    def add_sketch(self, label: Label, shape: Shape, digest: str, values: Callable[[], Any], arrays: Arrays) -> None:
        """`values` gives the tensor, and is not called if an equal one has been sketched in the same place."""
        key, place = label.key, label.place or Place(shape, (0,) * len(shape))
        how = place.whole, place.offset, needs_float64(key.kind, label.dtype), key.phase == "backward"

        def store() -> Fields:
            piece = values()
            sketch = sketch_of(piece, *how, arrays)
            if sketch is None:
                return {"finite": bool(arrays.module.isfinite(arrays.cast(arrays.put(piece), "float64")).all())}
            stored = self._store(label, sketch.projections, sketch.projections.dtype.name)
            return {"finite": True, "sketch": describe(sketch) | stored}

        self._add_once(label, shape, digest, how, store)

    def add_digest(self, label: Label, shape: Shape, digest: str, finite: bool) -> None:
        with self._writing():
            self._write_record(label, shape, {"digest": digest, "finite": finite})

    def finish(
        self,
        info: dict[str, Any],
        settings: dict[str, dict[str, Any]] | None = None,
        *,
        parameters: dict[str, dict[str, str]] | None = None,
        into: Path | None = None,
    ) -> None:
        """With `into`, the manifest waits in that folder for whoever knows that the whole run has ended well."""
        try:
            with self._writing():
                self._index.close()
                if self._files:
                    self._files[-1].close()
        finally:
            self.abandon()
        manifest = {
            "format": layout.FORMAT,
            "version": layout.VERSION,
            **self._identity,
            "records": self._count,
            "index_sha256": self._index_hash.hexdigest(),
            "files": [seal(file.path) for file in self._files],
            "info": info,
            "settings": settings or {},
            "parameters": parameters or {},
        }
        if others := {name: stage for name, stage in self._stages.items() if stage != manifest["stage"]}:
            manifest["virtual_stages"] = others
        text = json.dumps(manifest, indent=1, default=str, ensure_ascii=False)
        # A path in the provenance may not be UTF-8.
        write_atomic((into or self.directory) / layout.manifest_name(self.rank), text.encode(errors="replace"))

    def abandon(self) -> None:
        """Close the files for good. Unless `finish` came first, the dump stays incomplete."""
        with self._lock:
            self._failure = self._failure or AlignError(f"{self.directory}: the dump is closed, and takes nothing more")
            for close in (self._spool.stop, self._index.close):
                with contextlib.suppress(OSError):
                    close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """After one failure every later call fails too, so a trainer that swallows it cannot finish the dump."""
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                yield
            except OSError as error:
                self._failure = AlignError(f"{self.directory}: cannot write: {error.strerror}")
                raise self._failure from None
            except BaseException as error:
                self._failure = error
                raise

    def _add_once(self, label: Label, shape: Shape, digest: str, how: Hashable, store: Callable[[], Fields]) -> None:
        with self._writing():
            fields = self._stored[digest, how] = self._stored.get((digest, how)) or store()
            self._stored.move_to_end((digest, how))
            if len(self._stored) > REMEMBERED:
                self._stored.popitem(last=False)
            self._write_record(label, shape, {"digest": digest, **fields})

    def _store(self, label: Label, raw: np.ndarray, dtype: str) -> Fields:
        name = "/".join(str(part) for part in (self._count, *label.key) if part is not None)
        return {"at": self._file_for(name).append(name, raw, dtype), "file": len(self._files) - 1}

    def _write_record(self, label: Label, shape: Shape, content: Fields) -> None:
        record = {**label.key._asdict(), "native": label.native, "dtype": label.dtype, "shape": shape, **content}
        optional = {
            "place": label.place
            and {name: each for name, each in vars(label.place).items() if each or name != "tokens"},
            "sequence_axes": label.sequence_axes,
            "owner": label.owner,
        }
        record.update({name: value for name, value in optional.items() if value})
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        self._index.write(line)
        self._index_hash.update(line)
        self._stages.setdefault(label.key.name, self.virtual_stage)
        self._count += 1

    def _file_for(self, name: str) -> TensorFileWriter:
        if self._files:
            current = self._files[-1]
            if current.data_bytes < FILE_BYTES and current.has_room_for(name):
                return current
            current.close()
        path = self.directory / layout.tensor_file_name(self.rank, len(self._files))
        self._files.append(TensorFileWriter(path, self._spool))
        return self._files[-1]


def _stored(raw: np.ndarray, label: Label) -> np.ndarray:
    """`raw` as it will lie in the file. Only byte order and the sign of a bit pattern may differ, never a value."""
    if label.dtype not in DTYPES:
        raise AlignError(f"{label.key}: tensors of dtype {label.dtype} cannot be captured")
    storage = DTYPES[label.dtype].storage
    if raw.dtype.itemsize != storage.itemsize or raw.dtype.kind not in ("f" if storage.kind == "f" else "iub"):
        raise AlignError(f"{label.key}: elements of {raw.dtype} are not how {label.dtype} is stored")
    return np.asarray(raw, storage, order="C")


def seal(path: Path) -> dict[str, Any]:
    """What a reader needs to see that nothing has touched the file since."""
    stat = path.stat()
    with contextlib.suppress(OSError):  # backdated, so that even a write in the same tick of the clock shows
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns - 2_000_000_000))
    stat = path.stat()
    return {"name": path.name, "bytes": stat.st_size, "mtime_ns": stat.st_mtime_ns, "ctime_ns": stat.st_ctime_ns}
