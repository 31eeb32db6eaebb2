"""The `launch` section of a case: where and how its workers start. docs/launch.md describes each key."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from alignment.validation import Strict

Runtime = Literal["docker", "apptainer"]
Executor = Literal["fork", "process"]
PLATFORM_SUFFIXES = (".yaml", ".yml")
# The keys that hold paths, and how a value ends when it is one.
_PATH_SUFFIXES = {
    "hooks": ("",),
    "tuning_dir": ("",),
    "mounts": ("",),
    "platform": PLATFORM_SUFFIXES,
    "container": (".sif",),
}


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is not a variable's name")
    return name


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


VariableName = Annotated[str, AfterValidator(_variable_name)]
Value = Annotated[str | None, BeforeValidator(_as_text)]  # None removes the variable


class LaunchOptions(Strict):
    platform: str = "auto"
    env: dict[VariableName, Value] = {}
    hooks: str | None = None
    tuning: Literal[0, 1, 2, 3] | None = None
    tuning_dir: str | None = None
    container: str | dict[str, str] = {}  # one image, or an image for each side that is to have one
    runtime: Runtime | None = None  # None: by the look of the image's name
    runtime_args: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    passthrough: tuple[str, ...] = ()
    executor: Executor = "fork"  # a side that cannot be forked starts as under `process`


def anchored(key: str, value: Any, base: Path) -> Any:
    """The value of a launch key, made absolute if it is a path and not a name or a URL."""
    if isinstance(value, dict):
        return {name: anchored(key, item, base) for name, item in value.items()}
    if isinstance(value, list):
        return [anchored(key, item, base) for item in value]
    is_path = isinstance(value, str) and value and value.endswith(_PATH_SUFFIXES[key]) and "://" not in value
    return str(base / Path(value).expanduser()) if is_path else value


def anchor_launch_paths(section: Any, base: Path) -> None:
    """In place, and before the section is validated."""
    if isinstance(section, dict):
        section.update({key: anchored(key, section[key], base) for key in _PATH_SUFFIXES if key in section})
