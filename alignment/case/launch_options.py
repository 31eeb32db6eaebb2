"""The `launch` section of a case: where and how its workers start. docs/launch.md describes each key."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from alignment.validation import Strict

Runtime = Literal["docker", "apptainer"]
PLATFORM_SUFFIXES = (".yaml", ".yml")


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


def anchor_launch_paths(section: Any, base: Path) -> None:
    """Make the relative paths of a `launch` section absolute, in place and before it is validated."""

    def anchored(value: Any, suffixes: str | tuple[str, ...] = "") -> Any:
        is_path = isinstance(value, str) and value.endswith(suffixes) and "://" not in value
        return str(base / Path(value).expanduser()) if is_path else value

    if not isinstance(section, dict):
        return
    path_keys = {"hooks": "", "tuning_dir": "", "mounts": "", "platform": PLATFORM_SUFFIXES, "container": ".sif"}
    for key in path_keys.keys() & section.keys():
        value, suffixes = section[key], path_keys[key]
        if isinstance(value, dict):
            section[key] = {name: anchored(item, suffixes) for name, item in value.items()}
        elif isinstance(value, list):
            section[key] = [anchored(item, suffixes) for item in value]
        else:
            section[key] = anchored(value, suffixes)
