"""What a side would really get: its variables with their layers, its interpreter, devices and packages."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import alignment
from alignment import locations
from alignment.case.schema import Case
from alignment.errors import AlignError
from alignment.launch.agents.probe import installs
from alignment.launch.choices import LaunchChoices
from alignment.launch.environment import SHELL, Setting
from alignment.launch.prepare import resolve_side
from alignment.launch.side import PreparedSide

# What a side never imports is not its problem, even when the path that both sides inherit holds a copy.
_FOREIGN: dict[str | None, tuple[str, ...]] = {
    "torch": ("paddle", "paddleformers", "paddlefleet"),
    "paddle": ("torch", "megatron.core", "mcore_bridge", "swift"),
}


class Variable(BaseModel):
    value: str | None  # None: removed
    layer: str
    overrides: str | None = None  # the layer whose other value it replaced


class Package(BaseModel):
    version: str | None  # None for a copy that no install accounts for
    location: str


class SideHealth(BaseModel):
    backend: str
    platform: str = ""
    device: str = ""
    devices: list[str] = []
    python: str = ""
    python_version: str = ""
    container: str | None = None
    variables: dict[str, Variable] = {}
    packages: dict[str, Package] = {}
    notes: list[str] = []
    problems: list[str] = []


class Health(BaseModel):
    format: str = "align-doctor"
    version: int = 1
    align: Package
    python: str
    sides: dict[str, SideHealth]
    problems: list[str]  # the harness's own, then each side's


def examine(case: Case, choices: LaunchChoices) -> Health:
    """Hooks run, as they would before training, in a run directory that is then deleted."""
    with tempfile.TemporaryDirectory(prefix="align-doctor-") as folder:
        sides = {name: _examine_side(case, name, Path(folder), choices) for name in case.sides}
    return Health(
        align=Package(version=alignment.__version__, location=str(locations.PACKAGE)),
        python=sys.executable,
        sides=sides,
        problems=[*_stale_harness(), *(problem for side in sides.values() for problem in side.problems)],
    )


def _examine_side(case: Case, name: str, run_dir: Path, choices: LaunchChoices) -> SideHealth:
    health = SideHealth(backend=case.sides[name].backend or "command")
    try:
        side = resolve_side(case, name, case.sides[name].parallel.world_size, run_dir, choices)
        health.platform, health.device, health.notes = side.platform, side.device, side.notes
        health.container = side.recorded.get("ALIGN_CONTAINER")
        health.variables = _variables(side)
        if side.framework or case.sides[name].python:
            _examine_interpreter(side, health)
    except AlignError as error:
        health.problems.append(str(error))
    return health


def _variables(side: PreparedSide) -> dict[str, Variable]:
    def overridden(setting: Setting) -> str | None:
        return setting.replaced.layer if setting.replaced and setting.replaced.value != setting.value else None

    shown = side.recorded
    return {
        name: Variable(value=shown.get(name), layer=setting.layer, overrides=overridden(setting))
        for name, setting in side.environment.relevant().items()
    }


def _examine_interpreter(side: PreparedSide, health: SideHealth) -> None:
    answer = side.probe("packages")
    health.python, health.python_version = side.python, answer["python"]
    for module, found in answer["packages"].items():
        if not found["location"] or module in _FOREIGN.get(side.framework, ()):
            continue
        location = Path(found["location"])
        versions = [item["version"] for item in found["installs"] if location.is_relative_to(item["location"])]
        version = alignment.__version__ if location == locations.PACKAGE else next(iter(versions), None)
        health.packages[module] = Package(version=version, location=str(location))
        if (intended := _intended(side, module, found["installs"])) and not location.is_relative_to(intended):
            remedy = _remedy(side, location, intended, answer["path"])
            health.problems.append(
                f"side {side.name}: {module} comes from {location}, which shadows {intended}. {remedy}"
            )
    if side.framework and side.device == "cuda":
        health.devices = side.probe("devices", side.framework, "0")["names"]


def _path_entries(setting: Setting | None) -> list[Path]:
    path = setting.value if setting else None
    return [Path(entry).resolve() for entry in (path or "").split(os.pathsep) if entry]


def _intended(side: PreparedSide, module: str, found: list[dict[str, Any]]) -> Path | None:
    """The copy that a case, hook or flag put on the path on purpose; else the one that was installed."""
    if module == "alignment":
        return locations.PACKAGE
    setting = inherited = side.environment.settings.get("PYTHONPATH")
    while inherited and inherited.layer != SHELL:
        inherited = inherited.replaced
    declared = [entry for entry in _path_entries(setting) if entry not in _path_entries(inherited)]
    if setting and setting.layer != SHELL and not setting.layer.startswith("hook"):
        declared = _path_entries(setting)  # a hook may merely have kept the shell's entries; a case names each one
    copies = (entry.joinpath(*module.split(".")) for entry in declared)
    if copy := next((copy for copy in copies if (copy / "__init__.py").is_file()), None):
        return copy.resolve()
    own_first = sorted(found, key=lambda item: not item["own"])
    return Path(own_first[0]["location"]) if own_first else None


def _remedy(side: PreparedSide, stale: Path, intended: Path, search_path: list[str]) -> str:
    holders = [entry for entry in search_path if stale.is_relative_to(Path(entry).resolve())]
    entry = max(holders, key=len, default=str(stale.parent))
    if Path(entry).resolve() in _path_entries(side.environment.settings.get("PYTHONPATH")):
        return (
            f"Take {entry} off PYTHONPATH; or, if that is the copy you mean, "
            f"say so with --set sides.{side.name}.env.PYTHONPATH={entry}"
        )
    place = f"the image {side.container.image}" if side.container else f"the search path of {side.python}"
    return f"Uninstall or delete that copy, or take {entry} out of {place}, so that {intended} is found first"


def _stale_harness() -> Iterator[str]:
    installed = [Path(item["location"]) for item in installs("alignment", ("accuracy-alignment",)) if item["own"]]
    running = locations.PACKAGE
    on_path = _path_entries(Setting(os.environ.get("PYTHONPATH"), SHELL))
    if installed and not running.is_relative_to(installed[0]) and running.parent in on_path:
        yield f"align comes from {running}, which shadows {installed[0]}. Take {running.parent} off PYTHONPATH"
