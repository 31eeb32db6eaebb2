"""Running one fault, and what its result says about it."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.blind import seeding
from benchmarks.blind.catalogue import Fault, Setup

PLACES = 3
PATCH = """import runpy


def patch(model):
    runpy.run_path({script!r})["seed"]({module!r}, {edits!r}, {folder!r})
"""


@dataclass(frozen=True)
class Outcome:
    status: int
    result: dict[str, Any]
    seeded: dict[str, Any] | None = None  # the file and lines, once the edit has been made

    @property
    def findings(self) -> list[dict[str, Any]]:
        return self.result.get("findings") or []

    @property
    def found(self) -> bool:
        return self.status == 1 and bool(self.findings) and self.seeded is not None

    def finding_with_line(self, side: str) -> int | None:
        """The number, from 1, of the first finding that has a seeded line among its first places on that side."""
        if not self.found or self.seeded is None:
            return None
        file, lines = self.seeded["file"], self.seeded["lines"]
        for number, finding in enumerate(self.findings, 1):
            places = ((finding.get("source") or {}).get(side) or [])[:PLACES]
            if any(f"/{place.get('file')}".endswith(f"/{file}") and place.get("line") in lines for place in places):
                return number
        return None


def run_clean(setup: Setup, folder: Path) -> Outcome:
    return Outcome(*_align(setup, _emptied(folder)))


def run_seeded(fault: Fault, folder: Path) -> Outcome:
    library, patch = _emptied(folder) / "site-packages", folder / "patch.py"
    patch.write_text(PATCH.format(script=seeding.__file__, module=fault.module, edits=fault.edits, folder=str(library)))
    status, result = _align(fault.setup, folder, f"sides.{fault.side}.patch={patch}")
    record = library / seeding.RECORD
    return Outcome(status, result, json.loads(record.read_text()) if record.exists() else None)


def _emptied(folder: Path) -> Path:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    return folder


def _align(setup: Setup, folder: Path, *more: str) -> tuple[int, dict[str, Any]]:
    """No baseline: most of these settings have none, and neither has a new port."""
    command = [sys.executable, "-m", "alignment", "run", setup.case, "--json", "--no-baseline"]
    command += ["--out", str(folder / "run")]
    for setting in (f"train.steps={setup.steps}", *setup.settings, *more):
        command += ["--set", setting]
    with (folder / "progress.log").open("w") as log:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, text=True, check=False)
    try:
        return done.returncode, json.loads(done.stdout)
    except json.JSONDecodeError:
        return done.returncode, {"error": f"align printed no JSON; see {log.name}"}
