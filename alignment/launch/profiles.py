"""Platforms, and the variables common to all of them, read from YAML."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from alignment.case.launch_options import PLATFORM_SUFFIXES, Runtime, Value
from alignment.errors import AlignError, did_you_mean
from alignment.validation import Strict, validate
from alignment.yamlio import read_yaml_mapping

T = TypeVar("T")
# From the widest to the narrowest. `paddle` is the framework, and so covers all of its backends.
Scope = Literal["all", "torch", "paddle", "megatron", "transformers", "paddleformers", "paddlefleet", "megatron_tp"]
Variables = dict[Scope, dict[str, Value]]

_BUNDLED = Path(__file__).with_name("platforms")
_ROOT_GROUP = 0


class Platform(Strict):
    name: str
    detect: tuple[str, ...] = ()  # device files, of which one exists on a machine of this kind
    defaults: Variables = {}  # these give way to the caller's shell
    env: Variables = {}
    determinism: Variables = {}
    argument_defaults: dict[Scope, dict[str, Any]] = {}
    devices: tuple[str, ...] = ()  # patterns for the device files that Docker must be told to pass in
    runtime_args: dict[Runtime, tuple[str, ...]] = {}
    hipblaslt: bool = False

    def detected(self) -> bool:
        return any(Path(path).exists() for path in self.detect)

    def container_arguments(self, runtime: Runtime) -> list[str]:
        """Docker drops the user's groups, and looks a group's name up in the image. So groups go by their numbers."""
        files = self._device_files() if runtime == "docker" else []
        groups = sorted({file.stat().st_gid for file in files} - {_ROOT_GROUP})
        added = [*(f"--device={file}" for file in files), *(f"--group-add={group}" for group in groups)]
        return [*self.runtime_args.get(runtime, ()), *added]

    def _device_files(self) -> list[Path]:
        found = [Path(path) for pattern in self.devices for path in sorted(glob.glob(pattern))]  # noqa: PTH207
        files = [file for path in found for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
        return [file for file in files if file.exists() and not file.is_dir()]

    def forbidden(self) -> list[str]:
        """The device files that are there, and that this user may not open."""
        return [path for path in self.detect if Path(path).exists() and not os.access(path, os.R_OK | os.W_OK)]

    def may_have_devices(self) -> bool:
        return self.detected() if self.detect else self.name != "cpu"


class Common(Strict):
    defaults: Variables
    backend: Variables
    determinism: Variables
    accuracy: Variables
    passthrough: tuple[str, ...]
    search_paths: tuple[str, ...]


@functools.cache
def common() -> Common:
    path = Path(__file__).with_name("variables.yaml")
    return validate(Common, read_yaml_mapping(path), path)


def in_scope(table: dict[Scope, dict[str, T]], scopes: Sequence[Scope]) -> dict[str, T]:
    return {name: value for scope in scopes for name, value in table.get(scope, {}).items()}


def bundled_platforms() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.yaml"))


def load_platform(choice: str) -> Platform:
    """`auto`, the name of a bundled platform, or a YAML file, which may extend a bundled one."""
    if choice == "auto":
        # A vendor's machine may show CUDA's device files too, so cuda is asked last.
        platforms = map(load_platform, reversed(bundled_platforms()))
        return next((platform for platform in platforms if platform.detected()), None) or load_platform("cpu")
    return _read_platform(Path(choice)) if choice.endswith(PLATFORM_SUFFIXES) else _bundled_platform(choice)


@functools.cache
def _bundled_platform(name: str) -> Platform:
    return _read_platform(_bundled_file(name, "no platform"))


def _read_platform(path: Path) -> Platform:
    profile = read_yaml_mapping(path)
    if "extends" in profile:
        parent = _bundled_file(str(profile.pop("extends")), f"{path}: extends: no bundled platform")
        profile = _merged(read_yaml_mapping(parent), profile)
    return validate(Platform, {"name": path.stem, **profile}, path)


def _bundled_file(name: str, problem: str) -> Path:
    known = bundled_platforms()
    if name not in known:
        raise AlignError(f"{problem} named {name!r}{did_you_mean(name, known)}\nplatforms: {', '.join(known)}")
    return _BUNDLED / f"{name}.yaml"


def _merged(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merged(base.get(key), value) for key, value in over.items()}
    return over
