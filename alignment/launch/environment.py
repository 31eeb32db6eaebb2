"""An environment built in layers, which remembers who set each variable."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from alignment.errors import AlignError
from alignment.launch.agents.redact import Redactor

SHELL = "shell"


@dataclass(frozen=True)
class Setting:
    value: str | None  # None: removed
    layer: str
    replaced: Setting | None = None


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def announced(output: str) -> dict[str, str]:
    """The variables that a hook hands on, as lines of `env.NAME=value`."""
    return dict(re.findall(r"^env\.([A-Za-z_][A-Za-z0-9_]*)=(.*?)\r?$", output, re.MULTILINE))


class Environment:
    def __init__(self, inherited: Mapping[str, str], relevant: Sequence[str]) -> None:
        """`relevant` has patterns for the inherited variables that are worth showing."""
        self.settings = {name: Setting(value, SHELL) for name, value in inherited.items()}
        self._relevant = relevant

    def apply(self, layer: str, variables: Mapping[str, str | None]) -> None:
        """A value of None removes every variable that its name matches as a pattern."""
        for key, value in variables.items():
            if value is not None and ("\0" in key + value or "=" in key or not key):
                raise AlignError(f"{layer}: the variable {key!r} cannot be put in an environment")
            for name in [key] if value is not None else [name for name in self.values() if fnmatchcase(name, key)]:
                self.settings[name] = Setting(value, layer, self.settings.get(name))

    def suggest(self, layer: str, variables: Mapping[str, str | None]) -> None:
        """Apply only what the shell has not set. What it has set becomes worth showing."""
        self._relevant = [*self._relevant, *variables]
        self.apply(layer, {name: value for name, value in variables.items() if name not in self.settings})

    def values(self) -> dict[str, str]:
        return {name: setting.value for name, setting in self.settings.items() if setting.value is not None}

    def redactor(self, *further: Mapping[str, str]) -> Redactor:
        return Redactor(os.environ, self.values(), *further)

    def relevant(self) -> dict[str, Setting]:
        """What a layer set or removed, and what was inherited and can change a result."""
        settings = sorted(self.settings.items())
        return {name: setting for name, setting in settings if setting.layer != SHELL or matches(name, self._relevant)}

    def recorded(self, run_dir: Path) -> dict[str, str]:
        redact = self.redactor()
        values = {name: setting.value for name, setting in self.relevant().items() if setting.value is not None}
        return {name: redact.variable(name, value.replace(str(run_dir), "$RUN_DIR")) for name, value in values.items()}
