"""What to capture from a command, and how its ranks answer. Every Python process of the command imports this."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

VARIABLE = "ALIGN_CAPTURE"
FAILURE_SUFFIX = ".failure"


@dataclasses.dataclass(frozen=True)
class CaptureOptions:
    out: str
    run: str = ""
    side: str = ""
    steps: tuple[int, ...] | None = None  # those whose tensors are kept. None: all
    last_step: int | None = None  # nothing is recorded after it. Losses are kept at every step up to it
    ranks: tuple[int, ...] | None = None  # None: all
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    digests_only: bool = False
    lift: bool = False
    isolate: str | None = None
    te_off: bool = False
    pad_multiple: int | None = None
    names: tuple[str, ...] = ()  # files, or the names of bundled maps
    sketch: bool = False

    @property
    def pending(self) -> Path:
        """Where ranks leave their manifests, or why they have none. Only the command's caller completes the dump."""
        return Path(self.out, "pending")

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> CaptureOptions:
        return cls(**json.loads(text, object_hook=_with_tuples))


def _with_tuples(fields: dict[str, object]) -> dict[str, object]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
