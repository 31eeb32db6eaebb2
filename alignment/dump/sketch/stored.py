"""A sketch in a dump: its projections lie in a tensor file, and the rest is in its record.

A sketch is of the piece in its place in the whole, with zeros elsewhere. It has one part, or two where masks or
outliers are set apart: first the rest, then those. A piece with a NaN or an Inf, or whose norm overflows, has only its
digest. The record's `sketch` has:

- `file`, `at`, `dtype`, `digest`: of the projections, an array `[part, 16, 32]` in float32 or float64.
- `norms`: the L2 norm of each part. `arithmetic`: the dtype in which they were computed.
- `cut`, with two parts: the `threshold` between them; the number of `elements` above it; `least`, the share of the
  second part's norm that its smallest group has; and `clear`, whether the magnitudes have a gap there.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.dump.digest import ALGORITHMS, algorithm_of, digest_of
from alignment.dump.dtypes import DTYPES
from alignment.dump.model import FileStorage
from alignment.dump.sketch.compute import ARITHMETIC_ERROR, SHAPE, Sketch
from alignment.dump.sketch.outliers import Cut
from alignment.errors import AlignError


def describe(sketch: Sketch) -> dict[str, Any]:
    """The record's `sketch` field, without the location of the projections."""
    dtype, cut = sketch.projections.dtype.name, {"cut": sketch.cut._asdict()} if sketch.cut else {}
    digest = digest_of([sketch.projections], dtype, sketch.projections.shape)
    return {"dtype": dtype, "digest": digest, "norms": sketch.norms, "arithmetic": sketch.arithmetic, **cut}


@dataclass(frozen=True, slots=True)
class StoredSketch:
    storage: FileStorage
    digest: str
    norms: tuple[float, ...]
    arithmetic: str
    cut: Cut | None

    @classmethod
    def parse(cls, fields: dict[str, Any], path: Path, position: int) -> StoredSketch:
        """ValueError, KeyError or TypeError unless `fields` are what `describe` gives."""
        cut = Cut(*(fields["cut"][name] for name in Cut._fields)) if "cut" in fields else None
        norms, numbers = tuple(fields["norms"]), cut[:3] if cut else ()
        if (
            len(norms) != (2 if cut else 1)
            or not all(math.isfinite(number) and number >= 0 for number in (*norms, *numbers))
            or not {fields["dtype"], fields["arithmetic"]} <= ARITHMETIC_ERROR.keys()
            or algorithm_of(fields["digest"]) not in ALGORITHMS
        ):
            raise ValueError(f"bad sketch {fields!r:.80}")
        storage = FileStorage(path, position, DTYPES[fields["dtype"]].storage)
        return cls(storage, fields["digest"], norms, fields["arithmetic"], cut)

    @property
    def size(self) -> int:
        return len(self.norms) * math.prod(SHAPE)

    def read(self) -> Sketch:
        """It is so short that every reading checks its digest."""
        values = self.storage.read(0, self.size).reshape(-1, *SHAPE)
        if digest_of([values], values.dtype.name, values.shape, algorithm_of(self.digest)) != self.digest:
            raise AlignError(f"{self.storage.path}: corrupted: a sketch does not match its digest")
        return Sketch(values, self.norms, self.arithmetic, self.cut)
