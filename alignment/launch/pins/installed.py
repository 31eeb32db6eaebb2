"""A distribution as it lies on disk in any environment, read without importing it."""

from __future__ import annotations

import base64
import csv
import functools
import hashlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from alignment.files import parse_json


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@dataclass(frozen=True)
class Installed:
    site: Path
    distribution: Distribution

    @classmethod
    def find(cls, name: str, site: Path) -> Installed | None:
        found = Distribution.discover(name=name, path=[str(site)])
        return next((cls(site, item) for item in found if item.read_text("RECORD")), None)

    @classmethod
    def holding(cls, name: str, package: Path) -> Installed | None:
        """The install of `name` that put the folder `package` there. A source tree has none."""
        for site in package.parents[:2]:  # two levels, for megatron/core
            installed = cls.find(name, site)
            if installed and any(installed._record(package)):
                return installed
        return None

    @property
    def record_sha256(self) -> str:
        return hashlib.sha256((self.distribution.read_text("RECORD") or "").encode()).hexdigest()

    @property
    def origin(self) -> dict[str, Any] | None:
        """The file or repository that it was installed from; nothing for a release from an index."""
        text = self.distribution.read_text("direct_url.json")
        return parse_json(text, self.site / "direct_url.json") if text else None

    def changed_files(self, package: Path) -> list[str]:
        """The code under `package` that differs from what was installed."""
        return [
            file
            for file, digest, size in self._record(package)
            if digest and file.endswith((".py", ".so")) and not _is_intact(f"{self.site}/{file}", digest, size)
        ]

    def _record(self, package: Path) -> Iterator[list[str]]:
        prefix = f"{package.relative_to(self.site)}/"
        rows = csv.reader((self.distribution.read_text("RECORD") or "").splitlines())
        return (row for row in rows if len(row) == 3 and row[0].startswith(prefix))


def read_ahead(packages: Mapping[str, Mapping[str, Any]]) -> None:
    """Hash the packages that a dump lists now, so that checking them later takes only a look at each file's state."""
    for name, facts in packages.items():
        if installed := Installed.holding(name, folder := Path(facts["location"])):
            installed.changed_files(folder)


def _is_intact(path: str, digest: str, size: str) -> bool:
    """Python by digest, compiled libraries by size: they are gigabytes, and this runs for every result."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (thousands, and Path takes four times as long)
        if path.endswith(".so"):
            return size in ("", str(stat.st_size))
        # Two writes within one tick of the file system's clock would leave the same state, so a new file is not cached.
        check = _has_digest if time.time() - stat.st_ctime > 2 else _has_digest.__wrapped__
        return check(path, digest, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    except (OSError, ValueError):
        return False


@functools.cache
def _has_digest(path: str, digest: str, state: tuple[int, ...]) -> bool:
    """A file is read once for each `state` that it is in."""
    algorithm, _, expected = digest.partition("=")
    found = hashlib.new(algorithm, Path(path).read_bytes())
    return expected.rstrip("=") in (base64.urlsafe_b64encode(found.digest()).decode().rstrip("="), found.hexdigest())
