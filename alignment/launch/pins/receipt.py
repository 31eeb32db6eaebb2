"""What the last `align pin` was asked for and what it did. It is also the only hand-off to later commands."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from alignment import locations
from alignment.errors import AlignError
from alignment.files import read_json_object, write_atomic
from alignment.validation import validate

VERSION = 1

Mode = Literal["released", "develop", "pinned"]
Stage = Literal["request", "clone", "checkout", "download", "digest", "build", "install"]


class Entry(BaseModel):
    """One component. Each fact is filled in when it has been seen, never copied from another."""

    repository: str
    branch: str | None = None
    requested_commit: str | None = None
    checked_out_commit: str | None = None
    wheel: str | None = None  # its address, or its file name if it was built here
    wheel_sha256: str | None = None
    pairing: Literal["proven", "unproven"] = "unproven"
    requires: list[str] = []
    distribution: str | None = None
    version: str | None = None
    installed_at: str | None = None
    record_sha256: str | None = None  # of the installed list of files, which any later install replaces


class Receipt(BaseModel):
    format: Literal["align-pin-receipt"] = "align-pin-receipt"
    version: int = VERSION
    started: str  # ISO 8601, UTC
    status: Literal["unfinished", "failed", "prepared"] = "unfinished"
    mode: Mode | None = None
    stage: Stage | None = "request"  # where it stopped
    error: str | None = None
    components: dict[str, Entry] = {}
    notes: list[str] = []

    @staticmethod
    def path() -> Path:
        return locations.environments() / "pin-receipt.json"

    def save(self, path: Path) -> None:
        write_atomic(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def load(cls) -> Receipt | None:
        path = cls.path()
        if not path.exists():
            return None
        data = read_json_object(path)
        if data.get("format") != "align-pin-receipt" or data.get("version") != VERSION:
            raise AlignError(f"{path}: not a receipt of format version {VERSION}")
        return validate(cls, data, path)
